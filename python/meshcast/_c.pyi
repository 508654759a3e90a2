"""The C module: op calls, buffers and callbacks. Its source is in pyapi/internal/cpython.

The tensors that it makes have the class that ``configure`` was given, which it cannot name.
"""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import disjoint_base

gopy: Any
"""The module that gopy generates from pyapi/internal/flat."""

@disjoint_base
class Token:
    """A dtype, a placement, or a handle that is released with the token."""

    def __init__(self, kind: int, word: int, /) -> None: ...
    @property
    def _word(self) -> int: ...
    def _take(self, other: Token, /) -> None:
        """Sets the token to another's handle, which that one then no longer owns."""

@disjoint_base
class TensorBase:
    """A handle on a tensor. The types of its operators are in ``_operators``."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> Token: ...
    @property
    def _handle(self) -> int: ...
    @property
    def _is_dist(self) -> bool: ...
    @property
    def _requires_grad(self) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __hash__(self) -> int: ...

def configure(
    tensor_class: type[TensorBase],
    dtypes: Sequence[Token],
    make_error: Callable[[int, str], BaseException],
    coerce: Callable[[object], object],
    site: Callable[[], tuple[bytes, int]],
    warn: Callable[[str], None],
    check_reflected: Callable[[object], None],
    /,
) -> None:
    """Gives the module what it needs from the package."""

def op(name: str, /) -> Callable[..., Any]:
    """Returns a function that runs the op on positional arguments."""

def tuple_op(name: str, /) -> Callable[..., tuple[Any, ...]]:
    """Is op for an op with several results."""

def in_place_op(name: str, /) -> Callable[..., Any]:
    """Is op for a function that writes the result to its first argument, and returns that."""

def adopt(handle: int, /) -> Any:
    """Returns a Tensor that owns the handle, or None for 0."""

def pack(*args: object) -> tuple[int, object]:
    """Returns the address of an mc_value for each argument, and what keeps those alive."""

def address(data: bytes, /) -> int:
    """Returns where the bytes are, with a NUL after them."""

def items(address: int, size: int, /) -> bytes:
    """Copies a list, a record or a string in a result, whose items each have that size."""

def free(address: int, /) -> None:
    """Is mc_free."""

def from_buffer(exporter: object, dtype: int, borrow: bool, /) -> Any:
    """Copies or shares aligned memory in native byte order."""

def make_capsule(tensor: TensorBase, code: int, versioned: bool, flags: int, /) -> object:
    """Returns a DLPack capsule on the tensor's memory, or None if a stride is negative."""

def lend_capsule(
    tensor: TensorBase,
    code: int,
    versioned: bool,
    flags: int,
    bits: int,
    unit: int,
    place: tuple[int, int],
    /,
) -> object:
    """Is make_capsule for a dense tensor on a unit of its device. It copies if the flags say so."""

def open_capsule(
    capsule: object, /
) -> tuple[
    object, int, tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], tuple[int, int]
]:
    """Uses up a DLPack capsule, and returns the owner, address, shape, strides, type and place."""

def view_capsule(owner: object, dtype: int, unit: int, /) -> Any:
    """Has a unit of the default device share the memory of an opened capsule."""

def callback(function: Callable[[tuple[Any, ...]], Sequence[TensorBase | None]], /) -> int:
    """Returns a handle through which Go can call the function."""

def take_raised() -> BaseException | None:
    """Returns and forgets a callback's exception, if Go caught it and carried on."""

def scope() -> int:
    """Returns this thread's scope."""

def set_scope(handle: int, /) -> None:
    """Makes the thread own and use another scope."""

def forked() -> bool:
    """Returns whether this process was forked after the import, and so cannot call Go."""

def call(function: object, /, *args: float) -> Any:
    """Calls a function of gopy's module, and raises its errors with their own types."""
