"""Pipelines of PyTorch's models. Go runs the schedule, and this cuts PyTorch's graph to match."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

import meshcast as mc

from .. import _api, _go
from .._errors import ArgumentValueError, wrong_type
from .._mesh import ProcessMesh
from .._tensor import Tensor as Value
from ..dist._batches import tensors_in
from ..dist._step import STEP, StageStart, Step
from ..nn import Parameter
from . import _node
from ._context import staged
from ._host import fits, plainly, to_plain
from ._plan import convert, finish_placing, stand_in
from ._tensor import Tensor, grad_of, now, read, set_grad, unobserved, value_of, wrapped, wrapper

_Call = Callable[[Any, Any, Any], Any]
_next_number = torch._C._autograd._get_sequence_nr

# Go may divide these by the whole batch's count, so it must find their gradients too.
_MEANS = (
    "mean",
    "cross_entropy",
    "kl_div",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "truediv", "true_divide", "divide", "multiply")
# These look at a tensor, and make no other.
_LOOKS = {"__get__", "__set__", "__len__", "size", "dim", "numel", "stride"}
_LOOKS |= {"register_hook", "retain_grad", "requires_grad_"}
_LOOKS |= {"is_contiguous", "is_floating_point"}


def _is_look(function: Any, name: str) -> bool:
    owner = getattr(function, "__self__", None)
    return name in _LOOKS and getattr(owner, "__name__", "") not in ("T", "mT", "H", "mH")


def _lifted(function: Any, name: str, args: Any) -> Any:
    """Returns the function to run as one node of meshcast's, or None."""
    if name in _MEANS or name.endswith("_loss"):
        return function
    bare = name.strip("_").removeprefix("i")
    if bare.removeprefix("r") not in _ARITHMETIC:
        return None
    if any(isinstance(each, torch.Tensor) and each.numel() != 1 for each in args):
        return None
    if not name.startswith("__i") and (name.endswith("__") or not name.endswith("_")):
        return function
    # The caller writes the result back. A plain tensor could not hold it.
    is_ours = type(args[0]) is Tensor and args[0].is_floating_point()
    return getattr(torch.Tensor, bare.replace("truediv", "div")) if is_ours else None


def _as_one_node(call: _Call, function: Any, args: Any, kwargs: Any) -> Any:
    items, layout = tree_flatten((args, kwargs))
    places = [i for i, each in enumerate(items) if isinstance(each, torch.Tensor)]
    others = [None if i in places else each for i, each in enumerate(items)]
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def on_values(*values: Value) -> list[Value]:
        given = list(others)
        for place, value in zip(places, values, strict=True):
            given[place] = wrapped(value)
        casts = torch.autocast("cpu", autocast[1], autocast[0])
        with torch.no_grad(), mc.enable_grad(), casts, torch._C.DisableTorchFunctionSubclass():
            return [value_of(call(function, *tree_unflatten(given, layout)))]

    tensors = [items[place] for place in places]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return _node.Meshcast.apply(on_values, None, *tensors)[0]
    return wrapped(on_values(*map(read, tensors))[0].detach())


def _leaf(value: Value, like: Tensor) -> Tensor:
    return wrapper(value, like._form.packed()).requires_grad_()


def _as_weight(given: Any) -> Any:
    """Tells the rehearsal of a gradient that only PyTorch knows of, as of a plain parameter's."""
    if not isinstance(given, torch.Tensor) or not given.requires_grad or not fits(given):
        return given
    if isinstance(value := read(given), Parameter) or value.device == "meta":
        return given
    return wrapped(Parameter._adopt(_go.parameter_new(value, False))).requires_grad_()


class Run:
    """One micro-batch. Where a tensor passes to a later stage, a new leaf takes its place."""

    def __init__(self, step: TorchStep) -> None:
        self.step, self.loss, self.is_forward = step, torch.empty(0), True
        # The number of the first node of each stage after the first.
        self.starts: list[int] = []
        self.stage = 0
        self._cuts: dict[tuple[int, int], tuple[Tensor, int, Tensor, Tensor]] = {}
        self._sent: dict[int, list[tuple[Tensor, Value]]] = collections.defaultdict(list)
        self._postponed: dict[int, list[Callable[[], object]]] = {}

    def enter(self, stage: int) -> None:
        if self.is_forward and stage > self.stage:
            self.stage = stage
            self.starts.append(_next_number())

    def call(self, call: _Call, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if _is_look(function, name):
            return call(function, args, kwargs)
        if name in ("detach", "item") or not torch.is_grad_enabled():
            args = self._here(args, moves=False)
        else:
            args, kwargs = self._here(args), {key: self._here(each) for key, each in kwargs.items()}
        # A Function's own backward would not know of a change to its forward.
        is_lifted = torch.is_grad_enabled() == self.step.has_backward and "out" not in kwargs
        if not is_lifted or (lifted := _lifted(function, name, args)) is None:
            return call(function, args, kwargs)
        result = _as_one_node(call, lifted, args, kwargs)
        return result if lifted is function else args[0].copy_(result)

    def _latest(self, given: Tensor) -> Tensor:
        """A write in place has gone to the tensor that last took this one's place."""
        while True:
            for (key, _), (output, _, _, copy) in self._cuts.items():
                if key != id(given) and output._store is given._store and copy._store.version:
                    raise ArgumentValueError(
                        f"{STEP}: a later stage has written in place to a tensor, and one that "
                        "shares its memory would not see that; write x = x + y for x += y"
                    )
            known = (self._cuts.get((id(given), stage)) for stage in range(self.stage, 0, -1))
            if (cut := next(filter(None, known), None)) is None:
                return given
            given = cut[3]

    def _here(self, given: Any, *, moves: bool = True) -> Any:
        if type(given) in (list, tuple):
            return type(given)(self._here(each, moves=moves) for each in given)
        if self.step.is_rehearsing:
            return _as_weight(given) if moves else given
        if type(given) is not Tensor:
            return given
        given = self._latest(given) if self._cuts else given
        if not moves or not given.requires_grad:
            return given
        if given.grad_fn is None or self.step.was_computed_before(given):
            return self.step.stand_in(given, self.stage)
        if not self.is_forward:
            return given
        source = bisect.bisect_right(self.starts, given.grad_fn._sequence_nr())
        if source >= self.stage:
            return given
        leaf = _leaf(_go.pipeline_fetch(self.step.handle, read(given)), given)
        self._cuts[id(given), self.stage] = given, source, leaf, leaf.clone()
        return self._here(given)

    def backward(self, task: _go.Task) -> None:
        self.stage, handle = task.stage, self.step.handle
        if task.kind == "weights":
            for find in self._postponed.pop(task.stage):
                find()
            return
        if task.splits:
            self._postponed[task.stage] = []
        outputs, grads = [], []
        for output, ticket in self._sent.pop(task.stage, ()):
            outputs.append(output)
            grads.append(wrapped(_go.pipeline_receive(handle, ticket, output.ndim == 0)))
        if task.stage == len(self.starts):
            outputs.append(self.loss)
            grads.append(torch.full_like(self.loss, task.factor))
            self.loss = torch.empty(0)
        if outputs:
            torch.autograd.backward(outputs, grads)
        for key in [key for key in self._cuts if key[1] == task.stage]:
            output, source, leaf, _ = self._cuts.pop(key)
            if (grad := grad_of(leaf)) is not None:
                self._sent[source].append((output, _go.pipeline_send(handle, read(grad), source)))

    def find_or_postpone(
        self, find: Callable[[list[Value], bool], Any], leaves: list[Value], nodes: list[Any]
    ) -> Sequence[Value | None]:
        """Finds a node's gradients, less those of matrices if the schedule has them later."""
        postponed = self._postponed.get(self.stage)
        owners = [getattr(node, "variable", None) for node in nodes]
        is_late = [
            id(each) in self.step.stand_ins and leaf.ndim > 1
            for each, leaf in zip(owners, leaves, strict=True)
        ]
        if postponed is None or not any(is_late) or all(is_late):
            found: Sequence[Value | None] = find(leaves, False)
            return found

        def find_the_rest() -> None:
            late = [i for i, each in enumerate(is_late) if each]
            for i, grad in zip(late, find([leaves[i] for i in late], False), strict=True):
                if grad is not None:
                    torch.autograd.backward(owners[i], wrapped(grad))

        postponed.append(find_the_rest)
        early = iter(
            find([leaf for leaf, late in zip(leaves, is_late, strict=True) if not late], True)
        )
        return [None if late else next(early) for late in is_late]


class _StageStart(StageStart):
    def __call__(self, module: object, args: tuple[Any, ...]) -> Any:
        if not isinstance(run := staged.get(), Run) or run.step.handle is not self._handle:
            return None
        # Other micro-batches draw meanwhile.
        state = run.step.first_draws and _random_state()
        super().__call__(module, args)
        _rewind(state)
        run.enter(self._stage)
        # A custom Function would take them unseen.
        with unobserved():
            return run._here(args, moves=torch.is_grad_enabled())


def _random_state() -> list[torch.Tensor]:
    with plainly():
        return [torch.default_generator.get_state()]


def _rewind(states: list[torch.Tensor]) -> None:
    for state in states:
        with plainly():
            torch.default_generator.set_state(state)


@contextlib.contextmanager
def _entered(settings: Sequence[Callable[[], Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting())
        yield


@contextlib.contextmanager
def _pushed(push: Callable[[Any], None], pop: Callable[[], Any], mode: Any) -> Iterator[None]:
    push(mode)
    try:
        yield
    finally:
        pop()


def _settings() -> list[Callable[[], Any]]:
    """Lists what gives another thread this one's modes."""
    found: list[Callable[[], Any]] = [
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled())
    ]
    for kind in "cpu", "cuda":
        if torch.is_autocast_enabled(kind):
            found.append(functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind)))
    stacks = [
        (torch.overrides._get_current_function_mode_stack(), torch.overrides),
        (dispatch_modes._get_current_dispatch_mode_stack(), dispatch_modes),
    ]
    for modes, owner in stacks:
        found += [functools.partial(_pushed, owner._push_mode, owner._pop_mode, m) for m in modes]
    return found


class TorchStep(Step):
    """Gradients add up on stand-ins for the leaves, which get them only once the step has ended."""

    hook = _StageStart

    def __init__(self, handle: _api.Handle, loss_fn: Callable[..., Any], batch: Any) -> None:
        super().__init__(handle, loss_fn, batch)
        self.settings, self.is_rehearsing = _settings(), False
        self.has_backward, self._began = torch.is_grad_enabled(), now()
        # PyTorch's generator before and after any rehearsal, whose draws each run repeats.
        self.first_draws: list[torch.Tensor] = []
        self._next_draws: list[torch.Tensor] = []
        self._runs: dict[int, Run] = {}
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_leaf: dict[tuple[int, int], Tensor] = {}
        self._pieces: list[list[Tensor]] = []

    @staticmethod
    def cut(model: Any, mesh: ProcessMesh | None, options: _go.PipelineOptions) -> _api.Handle:
        def listed(value: Callable[[Any], Value]) -> list[_go.PipelineModule]:
            return [
                _go.PipelineModule(name, [value(p) for p in module.parameters(False) if fits(p)])
                for name, module in model.named_modules(remove_duplicate=False)
            ]

        # It is tried on meta first, so that a bad cut changes nothing.
        layouts = {id(p): stand_in(p) for p in model.parameters() if fits(p)}
        _go.pipeline_new(listed(lambda p: layouts[id(p)]), mesh, options)
        plain = {id(p) for p in model.parameters() if type(p) is not Tensor}
        convert(model, {key: layout for key, layout in layouts.items() if key in plain})
        finish_placing(model)
        return _go.pipeline_new(listed(value_of), mesh, options)

    def value_of(self, given: Any) -> Value:
        return read(given) if isinstance(given, torch.Tensor) else super().value_of(given)

    def was_computed_before(self, given: Tensor) -> bool:
        """Such a tensor counts as a leaf, so that its own graph is passed through once."""
        return given._store.born < self._began and id(given._base) not in self.stand_ins

    def stand_in(self, leaf: Tensor, stage: int) -> Tensor:
        if id(leaf) in self.stand_ins:
            return leaf
        if (id(leaf), stage) not in self._by_leaf:
            here = _go.pipeline_fetch(self.handle, own := read(leaf))
            made = (
                leaf.detach().requires_grad_()
                if here.process_mesh == own.process_mesh
                else _leaf(here, leaf)
            )
            self._by_leaf[id(leaf), stage], self.stand_ins[id(made)] = made, (leaf, made)
        return self._by_leaf[id(leaf), stage]

    def loss_of(self, microbatch: int, pieces: Sequence[Any]) -> Value:
        run, self.is_rehearsing = Run(self), microbatch < 0
        with _entered(self.settings), mc.no_grad():
            given = zip(pieces, tensors_in(self.batch), strict=True)
            own = [
                wrapped(piece).requires_grad_(getattr(whole, "requires_grad", False))
                for piece, whole in given
            ]
            if self.is_rehearsing:
                self.first_draws = _random_state()
            else:
                _rewind(self.first_draws)
                self._runs[microbatch] = run
                self._pieces.append(own)
            staged.set(run)
            loss = super().loss_of(microbatch, own)
            if self.is_rehearsing:
                self._next_draws = _random_state()
            if not isinstance(loss, torch.Tensor):
                raise wrong_type(STEP, "the result of loss_fn", "a tensor", loss)
            with unobserved():
                if torch.is_grad_enabled() and not loss.requires_grad:
                    raise ArgumentValueError(f"{STEP}: the loss does not require a gradient")
                run.loss, run.is_forward = run._here(loss), False
            return read(run.loss)

    def _backward(self, _: object) -> tuple[()]:
        task = _go.pipeline_task(self.handle)
        outer = staged.set(run := self._runs[task.microbatch])
        try:
            with mc.no_grad():
                run.backward(task)
        finally:
            staged.reset(outer)
        return ()

    def run(self, backward: Callable[[object], tuple[()]] | None = None) -> Tensor:
        try:
            with mc.enable_grad() if torch.is_grad_enabled() else mc.no_grad():
                loss = wrapped(super().run(backward or self._backward))
            self._hand_over(list(self.stand_ins.values()))
            self._hand_over_to_batch()
        finally:
            _rewind(self._next_draws)
            for held in self._runs, self.stand_ins, self._by_leaf, self._pieces:
                held.clear()
        return loss

    def _hand_over(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        leaves, grads = [], []
        for leaf, made in pairs:
            if (grad := grad_of(made)) is not None:
                value, mesh = read(grad), value_of(leaf).process_mesh
                if mesh is not None and value.process_mesh not in (None, mesh):
                    grad = wrapped(mc.dist.reshard(value, mesh, value_of(leaf).placements or []))
                set_grad(made, None)
                leaves.append(leaf)
                grads.append(grad)
        if leaves:
            torch.autograd.backward(leaves, grads)

    def _hand_over_to_batch(self) -> None:
        for whole, *pieces in zip(tensors_in(self.batch), *self._pieces, strict=True):
            if grads := [each.grad for each in pieces if each.grad is not None]:
                grad = torch.cat(grads) if whole.ndim else torch.stack(grads).sum()
                whole.backward(grad if type(whole) is Tensor else to_plain(value_of(grad)))
