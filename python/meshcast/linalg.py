"""The linear algebra functions that meshcast has of the array API standard's extension."""

from ._generated.linalg import *  # noqa: F403
from ._generated.linalg import __all__ as _ops
from ._generated.main import matrix_transpose
from ._spellings import diagonal, tensordot

__all__ = ["diagonal", "matrix_transpose", "tensordot"]
__all__ += _ops
