"""The float types that arrays have."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def small_float(name: str) -> np.dtype[Any]:
    """One of ml_dtypes' types. Importing it takes most of a second, so that waits until here."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
