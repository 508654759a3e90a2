"""Sends every op of a call to meshcast, so that Go's capture sees those on plain tensors too."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import meshcast as mc

from .. import _api, _go, _replay
from .._tensor import Tensor as Value
from ._aten.elementwise import as_element
from ._context import capturing
from ._dispatch import REFUSALS, Op, handler_of, name_of
from ._draws import Draws
from ._fallback import fall_back
from ._forms import ask
from ._grads import Grads
from ._guards import Look
from ._host import OURS, fits, from_plain, plainly
from ._intercept import OPENED, intercept, is_read_by_a_constructor
from ._optim import Companion, companion_of
from ._storage import Form, Store
from ._tensor import Tensor, now, unobserved, value_of, wrapper, write

# On a plain tensor, these reach its memory without an op.
_READS = frozenset(
    getattr(torch.Tensor, name)
    for name in (
        *("tolist", "numpy", "__array__", "data_ptr", "__dlpack__", "__repr__", "__format__"),
        *("__deepcopy__", "__reduce_ex__"),
    )
)
_FILLS = {"zeros": 0, "empty": 0, "empty_strided": 0, "ones": 1}
_NOISE = ("bernoulli_", "normal_", "uniform_", "exponential_", "random_")
_NOISE_LIKE = ("rand_like", "randn_like", "randint_like")


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture = capturing.get()
        assert capture is not None
        with unobserved():
            return capture.run(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Calls(TorchFunctionMode):
    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture, kwargs = capturing.get(), kwargs or {}
        assert capture is not None
        if f in OPENED:
            with self:
                return OPENED[f](*args, **kwargs)
        if (f in _READS or is_read_by_a_constructor(f)) and type(args[0]) is not Tensor:
            # Nothing but the call's own constants is known not to change.
            capture.refuse(f"the call reads a value ({f.__name__})")
            with plainly():
                return f(*args, **kwargs)
        if f is torch.nn.functional.dropout and _is_plain(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return f(*args, **kwargs)
        return intercept(Tensor, f, types, args, kwargs)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is not Tensor or tensor._store.is_plain


class Capture:
    """One run of a compiled function, and what a replay must do beside Go's program."""

    def __init__(self, look: Look, arguments: list[torch.Tensor], *, is_step: bool) -> None:
        self._arguments = arguments
        self.look, self.is_step, self.began = look, is_step, now()
        self.refusal = ""
        self.ops = _Ops()
        self.grads = Grads(look.leaves() if is_step else [])
        self.draws = Draws([torch.default_generator, *look.generators.values()], self.refuse)
        # How each boolean came out.
        self.decisions: list[bool] = []
        self.companions: list[Companion] = []
        # The stores and the plain tensors that only a library holds, with their versions.
        self.hidden: list[tuple[Any, int]] = []
        self._stand_ins: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._met = {leaf._store for leaf in self.grads.leaves.values()}
        self._borrowed: set[Store] = set()
        self._options: object = None

    def refuse(self, reason: str) -> None:
        """The call goes on, and gives the eager result."""
        self.refusal = self.refusal or reason

    # Tensors

    def give(self, tensor: torch.Tensor, value: Value) -> Tensor:
        """Has a value stand for an argument or a plain tensor. A write goes on to that at once."""
        with unobserved():
            stand_in = wrapper(value, Form.of(tensor))

        def pass_on(store: Store) -> None:
            self.refuse("the call writes to an argument, or to a plain tensor that outlives it")
            write(tensor, store.value)

        stand_in._store.is_plain, stand_in._store.on_write = _is_plain(tensor), pass_on
        self._stand_ins[id(tensor)] = tensor, stand_in
        return stand_in

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor that the program reads in the place of one that the call uses."""
        if (known := self._stand_ins.get(id(tensor))) is not None:
            return known[1]
        if type(tensor) is Tensor and (
            tensor._store.born > self.began or tensor._store in self._met
        ):
            return tensor
        with unobserved():
            return self._meet(tensor)

    def _meet(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_step and tensor.requires_grad:
            self.refuse("the call uses a tensor that requires a gradient, but is no leaf it names")
        if (fed := self.grads.stand_in(tensor)) is not None:
            self._stand_ins[id(tensor)] = tensor, fed
            return fed
        if type(tensor) is not Tensor:
            if not fits(tensor) or tensor.is_meta:
                self.refuse(f"the call uses a tensor of {tensor.dtype} that meshcast cannot hold")
                return tensor
            if (shared := self.look.shared.get(id(tensor))) is not None:
                stand_in = self.give(tensor, shared)
                self._borrowed.add(stand_in._store)
                return stand_in
            named = (*self._arguments, *self.look.theirs.values())
            if any(_share_memory(tensor, each) for each in named):
                self.refuse("the call makes a tensor on the memory of a plain one")
            self.hidden.append((tensor, version_of(tensor)))
            return self.give(tensor, from_plain(tensor))
        self._met.add(tensor._store)
        if not (store := tensor._store).is_held and store.on_write is None:
            self.hidden.append((store, store.version))
            store.on_write = lambda _: self.refuse(
                "the call writes to a tensor that it does not name"
            )
        return tensor

    def result(self, tensor: torch.Tensor) -> Value:
        """Returns a value that no later write to a plain tensor can change."""
        own = self.stand_in(tensor)
        is_borrowed = type(own) is Tensor and own._store in self._borrowed
        return value_of(own).clone() if is_borrowed else value_of(own)

    def decide(self, condition: Value) -> bool:
        """Reads a boolean unseen, and adds an op that raises in a replay where it differs."""
        waiting, found = [condition], list[bool]()

        def read(_: object) -> tuple[()]:
            if waiting:
                found.append(bool(waiting.pop()))
            return ()

        _go.step_repeat(_api.callback(read))
        self.decisions += found
        self.grads.has_branched = True
        differs = (~condition if found[0] else condition).astype(mc.int64).reshape((1,))
        mc.take(differs, differs)
        return found[0]

    # Ops

    def run(self, op: Op, args: Any, kwargs: Any) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        name = name_of(op)
        if not given:
            return self._create(op, name, args, kwargs)
        if name == "lift_fresh" and type(args[0]) is not Tensor and fits(args[0]):
            return _as_plain(from_plain(args[0]), Form.of(args[0]))
        if torch.Tag.inplace_view in op.tags and self.stand_in(args[0]) is not args[0]:
            self.refuse("the call changes the shape of a tensor that outlives it")
            del self._stand_ins[id(args[0])]
            return op(*args, **kwargs)
        originals = {id(self.stand_in(each)): each for each in given}
        args, kwargs = tree_map_only(torch.Tensor, self.stand_in, (args, kwargs))
        are_plain = all(_is_plain(self.stand_in(each)) for each in given)
        if type(args[0]) is not Tensor and isinstance(args[0], torch.Tensor):
            results = fall_back(op, args, kwargs)
        elif are_plain and len(given) == 1 and name in (*_NOISE, *_NOISE_LIKE):
            results = self._noise(op, name, args, kwargs)
        else:
            if are_plain and name.startswith("bernoulli"):
                self.refuse("the call draws from the probabilities in a plain tensor")
            results = handler_of(op)(args, kwargs)

        stores = (getattr(self.stand_in(each), "_store", None) for each in given)
        may_alias = _may_only_move(op, name) and not self._borrowed.isdisjoint(stores)

        def returned(result: Tensor) -> torch.Tensor:
            if may_alias:
                write(result, value_of(result).clone())
            if not op.is_view and not op._schema.is_mutable:
                result._store.is_plain = are_plain
            return originals.get(id(result), result)

        return tree_map_only(Tensor, returned, results)

    def _create(self, op: Op, name: str, args: Any, kwargs: Any) -> Any:
        device = kwargs.get("device")
        makes_one = [str(each.type) for each in op._schema.returns] == ["Tensor"]
        if not name or not makes_one or (device is not None and device.type != "cpu"):
            return op(*args, **kwargs)
        form, _, is_ours, _ = ask(op, args, {**kwargs, "device": None})
        if not is_ours:
            return op(*args, **kwargs)

        def make() -> Value:
            with plainly():
                return from_plain(op(*args, **kwargs))

        if torch.Tag.nondeterministic_seeded in op.tags:
            return _as_plain(self.draws.tensor(make, kwargs.get("generator")), form)
        # A program can serve other lengths only if it makes these by ops.
        dtype = OURS[form.dtype]
        with contextlib.suppress(*REFUSALS):
            if name == "arange" and all(type(each) is int for each in args):
                return _as_plain(mc.arange(*args).astype(dtype), form)
            if name in _FILLS or name == "full":
                fill = as_element(args[1] if name == "full" else _FILLS[name], dtype)
                return _as_plain(mc.full(form.shape, fill, dtype=dtype), form)
        return _as_plain(make(), form)

    def _noise(self, op: Op, name: str, args: Any, kwargs: Any) -> Tensor:
        """An eager call would have PyTorch's own numbers here."""
        form, options = args[0]._form, args[1:]

        def make() -> Value:
            with plainly():
                return from_plain(op(form.empty(), *options, **kwargs))

        value = self.draws.tensor(make, kwargs.get("generator"))
        if name in _NOISE_LIKE:
            return wrapper(value, ask(op, args, kwargs).results)
        write(args[0], value)
        return args[0]

    # Optimizers and schedules

    def _options_now(self) -> object:
        with plainly():
            companions = filter(None, map(companion_of, self.look.optimizers.values()))
            epochs = [vars(each).get("last_epoch") for each in self.look.schedules.values()]
            return [each.options() for each in companions], epochs

    def _check_options(self) -> None:
        if self._options != self._options_now():
            self.refuse("the call changes an optimizer's options, but not by schedule.step()")

    def note_update(self, companion: Companion) -> None:
        self._check_options()
        self.companions.append(companion)

    def _before_any_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        companion = companion_of(optimizer)
        is_named = id(optimizer) in self.look.optimizers
        if capturing.get() is self and not (
            self.is_step and is_named and companion and companion.updates
        ):
            kind = type(optimizer).__name__
            self.refuse(f"{kind} is not an SGD, an Adam or an AdamW that a training step names")

    def _step_of(self, schedule: Any) -> Any:
        def step(*args: Any, **kwargs: Any) -> None:
            if capturing.get() is not self:
                return type(schedule).step(schedule, *args, **kwargs)
            if args or kwargs or not self.is_step:
                self.refuse("the call steps a schedule with an argument, or is no training step")
            self._check_options()
            del schedule.step
            try:
                _replay.repeat(lambda: _advance(schedule, args, kwargs))
            finally:
                schedule.step = step
            self._options = self._options_now()
            return None

        return step

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Captures a block."""
        with contextlib.ExitStack() as stack:
            self._options = self._options_now()
            stack.callback(register_optimizer_step_pre_hook(self._before_any_step).remove)
            for schedule in self.look.schedules.values():
                schedule.step = self._step_of(schedule)
                stack.callback(delattr, schedule, "step")
            stack.callback(self._let_go)
            stack.callback(capturing.reset, capturing.set(self))
            stack.enter_context(_Calls())
            stack.enter_context(self.ops)
            yield
        self._check_options()
        self.draws.finish()
        if self.grads.is_unknown:
            self.refuse("the call reads a gradient that a replay would not")
        if self.draws.made and not self.is_step:
            self.refuse("the call draws random numbers, and is no training step")

    def _let_go(self) -> None:
        for holder, _ in self.hidden:
            if isinstance(holder, Store):
                holder.on_write = None
        for _, stand_in in self._stand_ins.values():
            stand_in._store.on_write = None


def _may_only_move(op: Op, name: str) -> bool:
    """Such an op's value may be its operand's, which PyTorch can write to if it is borrowed."""
    computes = torch.Tag.pointwise in op.tags or name.endswith("mm")
    return not op.is_view and (name in ("clone", "positive") or not computes)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if type(second) is Tensor or not fits(second) or not first.numel():
        return False
    with plainly():
        return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _as_plain(value: Value, form: Form) -> Tensor:
    made = wrapper(value, form)
    made._store.is_plain = True
    return made


def version_of(holder: Any) -> int:
    if isinstance(holder, Store):
        return holder.version
    return 0 if holder.is_inference() else holder._version


def _advance(schedule: Any, args: Any, kwargs: Any) -> None:
    """Steps a schedule outside the capture, and has a step that fails put it back."""
    outer = capturing.set(None)
    try:
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            groups = schedule.optimizer.param_groups
            state = copy.deepcopy(schedule.state_dict())
            options = [{k: copy.copy(v) for k, v in g.items() if k != "params"} for g in groups]

            def restore() -> None:
                schedule.load_state_dict(state)
                for group, own in zip(groups, options, strict=True):
                    group.update(own)

            _replay.on_failure(restore)
            type(schedule).step(schedule, *args, **kwargs)
    finally:
        capturing.reset(outer)
