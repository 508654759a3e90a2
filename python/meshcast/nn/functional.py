"""The functions that layers are made of, usually imported as F."""

from .._generated.functional import *  # noqa: F403
from .._generated.functional import __all__ as _ops
from ._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    max_pool1d,
    max_pool2d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "max_pool1d",
    "max_pool2d",
]
__all__ += _ops
