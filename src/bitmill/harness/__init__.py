"""bitmill as a model of lm-evaluation-harness. It needs the `harness` extra.

python -m bitmill.harness run --model bitmill --model_args pretrained=MODEL --tasks hellaswag
"""

from bitmill.harness.adapter import BitmillLM

__all__ = ["BitmillLM"]
