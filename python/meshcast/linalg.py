"""The linear algebra functions that meshcast has of the array API standard's extension."""

from ._generated.linalg import *  # noqa: F403
from ._generated.linalg import __all__ as __all__
