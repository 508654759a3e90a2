"""Ops written in C."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from . import _go
from ._errors import ArgumentTypeError, ArgumentValueError, not_copied
from ._paths import encoded_path


def get_include() -> str:
    """Returns the folder that has meshcast.h, for the C compiler's ``-I``."""
    package = Path(__file__).resolve().parent
    installed = package / "include"
    return str(installed if installed.is_dir() else package.parent.parent / "pyapi" / "include")


class _LibraryOp:
    """Takes the op's tensors, and its attributes by keyword."""

    def __init__(self, loaded: _go.LibraryOp) -> None:
        self._op, self.__name__, self._count = loaded.op, loaded.name, len(loaded.inputs)
        parameter, attributes = (
            inspect.Parameter,
            zip(loaded.attributes, loaded.defaults, strict=True),
        )
        try:
            self.__signature__ = inspect.Signature(
                [parameter(each, parameter.POSITIONAL_OR_KEYWORD) for each in loaded.inputs]
                + [parameter(k, parameter.KEYWORD_ONLY, default=v) for k, v in attributes]
            )
        except ValueError as error:
            raise ArgumentValueError(f"load_op_library: in op {loaded.name!r}, {error}") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        values = list(bound.arguments.values())
        results = _go.op_apply(self._op, values[: self._count], values[self._count :])
        return results[0] if len(results) == 1 else results

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise not_copied(self, "pickled", "call load_op_library where it is needed")

    def __repr__(self) -> str:
        return f"<custom op {self.__name__}{self.__signature__}>"


def load_op_library(path: str | os.PathLike[str]) -> SimpleNamespace:
    """Loads a shared library of ops written in C, and returns them as attributes.

    The library defines ``mc_op_library_open`` from meshcast.h and links against nothing.
    It runs with the rights of this process, and stays loaded.
    """
    loaded = _go.op_library_load(encoded_path("load_op_library", path))
    return SimpleNamespace(**{each.name: _LibraryOp(each) for each in loaded})
