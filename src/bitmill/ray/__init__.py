"""Many machines, on Ray: a Ray Serve application and a Ray Data stage. It needs the `ray` extra."""

from bitmill.ray.batches import complete
from bitmill.ray.serving import create_app

__all__ = ["complete", "create_app"]
