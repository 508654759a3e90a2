"""The C module: op calls, buffers and callbacks. Its source is in pyapi/internal/cpython."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from ._types import DType, Operand, Tensor, TensorLike

gopy: Any
"""The module that gopy generates from pyapi/internal/api."""

class Token:
    """A dtype, a placement, or a handle that is released with the token."""

    def __init__(self, kind: int, word: int, /) -> None: ...
    @property
    def _word(self) -> int: ...

class TensorBase:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def _handle(self) -> int: ...
    @property
    def _is_dist(self) -> bool: ...
    @property
    def _requires_grad(self) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __hash__(self) -> int: ...
    def __neg__(self) -> Tensor: ...
    def __pos__(self) -> Tensor: ...
    def __abs__(self) -> Tensor: ...
    def __eq__(self, other: object, /) -> Tensor: ...  # type: ignore[override]
    def __ne__(self, other: object, /) -> Tensor: ...  # type: ignore[override]
    def __lt__(self, other: Operand, /) -> Tensor: ...  # type: ignore[misc]
    def __le__(self, other: Operand, /) -> Tensor: ...  # type: ignore[misc]
    def __gt__(self, other: Operand, /) -> Tensor: ...  # type: ignore[misc]
    def __ge__(self, other: Operand, /) -> Tensor: ...  # type: ignore[misc]
    def __add__(self, other: Operand, /) -> Tensor: ...
    def __radd__(self, other: Operand, /) -> Tensor: ...
    def __iadd__(self, other: Operand, /) -> Self: ...
    def __sub__(self, other: Operand, /) -> Tensor: ...
    def __rsub__(self, other: Operand, /) -> Tensor: ...
    def __isub__(self, other: Operand, /) -> Self: ...
    def __mul__(self, other: Operand, /) -> Tensor: ...
    def __rmul__(self, other: Operand, /) -> Tensor: ...
    def __imul__(self, other: Operand, /) -> Self: ...
    def __truediv__(self, other: Operand, /) -> Tensor: ...
    def __rtruediv__(self, other: Operand, /) -> Tensor: ...
    def __itruediv__(self, other: Operand, /) -> Self: ...
    def __pow__(self, other: Operand, /) -> Tensor: ...
    def __rpow__(self, other: Operand, /) -> Tensor: ...
    def __ipow__(self, other: Operand, /) -> Self: ...
    def __matmul__(self, other: TensorLike, /) -> Tensor: ...
    def __rmatmul__(self, other: TensorLike, /) -> Tensor: ...
    def __imatmul__(self, other: TensorLike, /) -> Self: ...

def configure(
    tensor_class: type[Tensor],
    dtypes: Sequence[DType],
    make_error: Callable[[int, str], BaseException],
    coerce: Callable[[object], object],
    site: Callable[[], tuple[bytes, int]],
    warn: Callable[[str], None],
    /,
) -> None:
    """Gives the module what it needs from the package."""

def op(name: str, /) -> Callable[..., Tensor]:
    """Returns a function that runs the op on positional arguments."""

def tuple_op(name: str, /) -> Callable[..., tuple[Tensor, ...]]:
    """Is op for an op with several results."""

def in_place_op(name: str, /) -> Callable[..., Any]:
    """Is op for a function that writes the result to its first argument, and returns that."""

def adopt(handle: int, /) -> Any:
    """Returns a Tensor that owns the handle, or None for 0."""

def pack(*args: object) -> tuple[dict[str, Any], object]:
    """Returns the arguments as gopy's module takes them, and what keeps their handles alive."""

def from_buffer(exporter: object, dtype: int, borrow: bool, /) -> Tensor:
    """Copies or shares aligned memory in native byte order."""

def callback(function: Callable[[tuple[Any, ...]], Sequence[Tensor | None]], /) -> int:
    """Returns a handle through which Go can call the function."""

def take_raised() -> BaseException | None:
    """Returns and forgets a callback's exception, if Go caught it and carried on."""

def scope() -> int:
    """Returns this thread's scope."""

def set_scope(handle: int, /) -> None:
    """Makes the thread own and use another scope."""

def forked() -> bool:
    """Returns whether this process was forked after the import, and so cannot call Go."""

def call(function: object, /, *args: float | str) -> Any:
    """Calls a function of gopy's module, and raises its errors with their own types."""
