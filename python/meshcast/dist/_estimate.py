"""What a call would cost on a cluster. Go runs it on meta, and this puts Python's state back."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from .. import _api, _go, _replay
from .._compile import Compiled
from .._errors import ArgumentTypeError, wrong_type
from .._files import PathLike
from .._paths import encoded_path
from .._tensor import Tensor
from .._trace import Collective
from ..nn import Module
from ._cluster import Cluster, described
from ._keeping import keeping, restorer


class Estimate:
    """What ``estimate`` returns. Times are seconds, and sizes are bytes of the fullest rank."""

    _text: str

    def __init__(self) -> None:
        raise ArgumentTypeError("Estimate: call dist.estimate to get one")

    @classmethod
    def _of(cls, text: str) -> Self:
        made = cls.__new__(cls)
        made._text = text
        return made

    @functools.cached_property
    def _figures(self) -> _go.EstimateFigures:
        return _go.estimate_describe(self._text)

    @property
    def cluster(self) -> Cluster:
        """The cluster that it is for."""
        return Cluster._parse(self._figures.cluster)

    @property
    def seconds(self) -> float:
        """The time of the call."""
        return self._figures.seconds

    @property
    def peak_bytes(self) -> int:
        """The most that a rank holds, with the parameters and the state."""
        return self._figures.peak_bytes

    @property
    def flops(self) -> float:
        """The work of all the ranks. What replicas repeat counts once."""
        return self._figures.flops

    @property
    def collectives(self) -> list[Collective]:
        """Those that a trace of the call would have."""
        return [
            Collective(each.kind, each.mesh_dim or None, *each[2:6])
            for each in self._figures.collectives
        ]

    @property
    def memory(self) -> dict[str, int]:
        """The peak's ``parameters``, ``gradients``, ``optimizer_state`` and ``activations``."""
        parts = "parameters", "gradients", "optimizer_state", "activations"
        return {part: getattr(self._figures, part) for part in parts}

    @property
    def seconds_by_module(self) -> dict[str, float]:
        """The time of each module's own kernels, forward and backward. The longest come first."""
        return dict(self._figures.by_module)

    @property
    def seconds_by_collective(self) -> dict[str, float]:
        """The time of each kind of collective on each mesh dim, hidden or not."""
        return dict(self._figures.by_collective)

    def summary(self) -> str:
        """Returns the time and the peak, and what they are made of."""
        return _go.plan_summary(_go.Planned("", self._text))

    def save(self, path: PathLike) -> None:
        """Writes a page if the path ends in ``.html``, and otherwise JSON."""
        _go.plan_save(_go.Planned("", self._text), encoded_path("save", path))

    def __repr__(self) -> str:
        return f"Estimate(seconds={self.seconds:.3g}, peak_bytes={self.peak_bytes})"


class Names:
    """Tells Go which module is running. With no model, an outermost one goes by its class."""

    def __init__(self, model: Any = None) -> None:
        self.is_closed = model is not None
        self.known: dict[int, tuple[str, object]] = {}
        self._calling: Module | None = None
        if model is not None:
            self._learn(model, "")

    def _learn(self, root: Any, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self.known.setdefault(id(module), (name, module))

    def enter(self, module: Any, first: Tensor | None) -> None:
        if id(module) not in self.known and not self.is_closed:
            self._learn(module, type(module).__name__)
        # What a module keeps from this call would stay on meta.
        _replay.on_failure(restorer(module))
        _go.estimate_enter(self.known.get(id(module), ("",))[0], first)

    def begins(self, module: Module) -> bool:
        """Reports whether this is the call that ``call`` makes."""
        is_own, self._calling = self._calling is module, None
        return is_own

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.enter(module, args[0] if args and isinstance(args[0], Tensor) else None)
        self._calling = module
        try:
            return Module.__call__(module, *args, **kwargs)
        finally:
            _go.estimate_leave()


@contextlib.contextmanager
def undone(names: Names) -> Iterator[None]:
    """Has schedules and users' optimizers take back what they do in a block."""
    steps: list[Callable[[], object]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [restore() for restore in reversed(steps)])
        stack.callback(_replay.undo.reset, _replay.undo.set(steps))
        stack.callback(_replay.dry_run.reset, _replay.dry_run.set(names))
        stack.enter_context(_replay.unwatched())
        yield


def dry_run(call: Callable[[], object], cluster: str, names: Names) -> str:
    """Returns the estimate of a call, as Go wrote it."""

    # Deferred work whose result has been dropped would never run.
    kept: list[object] = []

    def run(_: object) -> tuple[()]:
        kept.append(call())
        return ()

    with undone(names):
        return _go.estimate_run(_api.callback(run), cluster)


def as_it_repeats(step: Callable[..., Any], args: tuple[Any, ...]) -> object:
    """A compiled function is priced by its program, which a copy captures and then replays."""
    if isinstance(step, Compiled):
        (step := copy.copy(step))(*args)
        _go.estimate_restart()
    return step(*args)


def estimate(step: Callable[..., Any], *args: Any, cluster: Cluster | None = None) -> Estimate:
    """Says what ``step(*args)`` would cost on a cluster, by default this machine.

    It may train, or be compiled, and its tensors may be real or on meta. It runs on meta, and no
    tensor, optimizer or generator changes. A number that it reads is taken to be zero.
    """
    if not callable(step):
        raise wrong_type("estimate", "step", "callable", step)
    text = described("estimate", cluster)
    with keeping(step, args):
        return Estimate._of(dry_run(lambda: as_it_repeats(step, args), text, Names()))
