"""The methods that hand a tensor's global value to Python, NumPy and other libraries."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _api, _dlpack, _dtypes
from ._errors import ArgumentTypeError, ArgumentValueError
from ._generic import Tensor
from ._nested import require_memory_for_lists
from ._placed import Placed

# These need no values, and reading those might communicate.
_SHAPE_FUNCTIONS = (np.shape, np.ndim, np.size)


class Reading(Placed[Tensor]):
    """What is read is cut off from the graph."""

    __slots__ = ()

    def numpy(self) -> NDArray[Any]:
        """Returns the global value, read-only and without a copy where possible.

        NumPy has no bfloat16, so that arrives as float32.
        """
        if self.dtype is not _dtypes.bfloat16:
            return np.asarray(memoryview(self))
        # A device would compile the cast for each shape, and send twice the bytes.
        on_host = self if self.device in ("cpu", "meta") else self.to_device("cpu")
        return np.asarray(memoryview(on_host.astype(_dtypes.float32)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if copy is False and self.dtype is _dtypes.bfloat16:
            raise ArgumentValueError("__array__: NumPy has no bfloat16, so that needs a copy")
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ArgumentValueError(f"__array__: {self.dtype} needs a copy to become {dtype}")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        # Otherwise np.sum and its like would call our methods with NumPy's keywords.
        def plain(value: Any) -> Any:
            if not isinstance(value, Reading):
                return value
            return (
                np.broadcast_to(0, value.shape) if function in _SHAPE_FUNCTIONS else value.numpy()
            )

        keywords = {name: plain(value) for name, value in kwargs.items()}
        return np.empty(0).__array_function__(
            function, (np.ndarray,), tuple(map(plain, args)), keywords
        )

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return _dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.place_of(self)

    def tolist(self) -> Any:
        """Returns the global value as nested lists."""
        require_memory_for_lists("tolist", self.shape)
        return self.numpy().tolist()

    def item(self) -> Any:
        """Returns the only element as a Python number."""
        return self._only_element("item")

    def _only_element(self, op: str) -> Any:
        if self.size != 1:
            raise ArgumentValueError(
                f"{op}: the tensor must have one element, got shape {self.shape}"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self._only_element("bool"))

    def __int__(self) -> int:
        return int(self._only_element("int"))

    def __float__(self) -> float:
        return float(self._only_element("float"))

    def __complex__(self) -> complex:
        return complex(self._only_element("complex"))

    def __index__(self) -> int:
        if self.ndim or self.dtype._numpy.kind not in "iu":
            raise ArgumentTypeError(
                f"index: the tensor must be a 0-d integer, got {self.dtype.name} {self.shape}"
            )
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        if not _api.text("format", "spec", spec):
            return str(self)
        number = self._only_element("format")
        try:
            return format(number, spec)
        except (ValueError, OverflowError) as error:
            raise ArgumentValueError(f"format: spec does not suit {self.dtype}: {error}") from None
