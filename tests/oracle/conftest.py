"""These tests compare with PyTorch and transformers, from the `oracle` extra, and download models."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]
