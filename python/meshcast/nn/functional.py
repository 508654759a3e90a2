"""The functions that layers are made of, usually imported as F."""

from .._generated.functional import *  # noqa: F403
from .._generated.functional import __all__ as __all__
