"""The calling thread's settings: gradient mode, autocast, fusion and conversion policy."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, cast, get_args

from . import _api, _c, _go_core
from ._dtypes import DType, bfloat16, float16
from ._errors import ArgumentValueError, wrong_type

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Setting:
    """Changes one setting of this thread inside a ``with`` block or a decorated function."""

    # The functions of _go_core that read the setting and that change it.
    _access: ClassVar[tuple[Callable[[], Any], Callable[[Any], int]]]

    def __init__(self, value: bool | str) -> None:
        self._value = value
        self._previous: dict[int, list[bool | str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy is inside no block."""
        return {**vars(self), "_previous": {}}

    def __enter__(self) -> None:
        read, change = self._access
        previous = read()
        _c.set_scope(change(self._value))
        self._previous.setdefault(threading.get_ident(), []).append(previous)

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        # A generator may end its block on a thread that never entered it.
        if thread not in self._previous or _c.forked():
            return
        _, change = self._access
        _c.set_scope(change(self._previous[thread].pop()))
        if not self._previous[thread]:
            del self._previous[thread]

    def __call__(self, function: _Function) -> _Function:
        if not callable(function):
            raise wrong_type(type(self).__name__, "the decorated object", "callable", function)

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def step_through(*args: Any, **kwargs: Any) -> Any:
            # The setting holds while the generator runs, and not while its caller does.
            steps = function(*args, **kwargs)
            resume, sent = steps.send, None
            while True:
                try:
                    with self:
                        item = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = steps.send, (yield item)
                except BaseException as error:
                    resume, sent = steps.throw, error

        wrapper = step_through if inspect.isgeneratorfunction(function) else run
        return cast(_Function, functools.wraps(function)(wrapper))


class no_grad(Setting):
    """Stops this thread from recording ops for backward. Use it with ``with`` or as a decorator."""

    _access = _go_core.scope_grad, _go_core.scope_with_grad

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(Setting):
    """Has this thread record ops for backward again, inside ``no_grad`` or a backward callback."""

    _access = _go_core.scope_grad, _go_core.scope_with_grad

    def __init__(self) -> None:
        super().__init__(True)


def is_grad_enabled() -> bool:
    """Returns whether this thread records ops for backward."""
    return _go_core.scope_grad()


class autocast(Setting):
    """Has this thread run products in a 16-bit dtype, and sums, norms and losses in float32.

    Wrap the forward pass and the loss. Parameters and their gradients keep their dtypes.
    """

    _access = _go_core.scope_autocast, _go_core.scope_with_autocast

    def __init__(self, dtype: DType = bfloat16, enabled: bool = True) -> None:
        if dtype is not bfloat16 and dtype is not float16:
            raise wrong_type("autocast", "dtype", "mc.bfloat16 or mc.float16", dtype)
        super().__init__(dtype.name if _api.flag("autocast", "enabled", enabled) else "own")


def is_autocast_enabled() -> bool:
    """Returns whether this thread is inside ``autocast``."""
    return _go_core.scope_autocast() != "own"


class fusion(Setting):
    """Chooses whether this thread defers and fuses elementwise work. No result depends on it."""

    _access = _go_core.scope_fusion, _go_core.scope_with_fusion

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(_api.flag("fusion", "enabled", enabled))


class conversion_policy(Setting):
    """Chooses what this thread does when a dense tensor meets a distributed one.

    ``"auto"`` treats it as replicated, ``"warn"`` does so with a
    ``ConversionWarning``, and ``"error"`` raises ``ConversionError``.
    """

    _access = _go_core.scope_policy, _go_core.scope_with_policy

    def __init__(self, policy: Literal["auto", "warn", "error"]) -> None:
        op = "conversion_policy"
        if _api.text(op, "policy", policy) not in (known := get_args(_go_core.Policy)):
            raise ArgumentValueError(f"{op}: policy must be one of {known}, got {policy!r}")
        super().__init__(policy)
