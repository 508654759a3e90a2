"""Compiled functions of PyTorch's tensors. Go keeps the programs, and this chooses among them."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import meshcast as mc

from .. import _api, _compile, _go, _replay
from .._errors import OutOfRangeError
from .._guards import Uncapturable, global_random_state, is_generator
from .._parts import Rebuild
from .._tensor import Tensor as Value
from ._call import Call, with_a_cache
from ._capture import Capture, version_of
from ._context import capturing
from ._draws import Draw
from ._grads import Effects
from ._guards import Look, TorchGuards
from ._optim import Companion
from ._parts import Parts, Supply
from ._redirect import called_through
from ._tensor import set_grad, unobserved

# Go keeps fewer programs than this, each of which may serve many shapes.
_MAX_KINDS = 256
_MAX_BRANCHES = 8
_fresh = itertools.count()


class _Gone(Exception):
    """Go no longer has the program."""


class _Unmapped(Exception):
    """A capture with a cache's stand-ins has failed, and changed nothing."""


@dataclass
class _Branch:
    """One way that a kind of call has gone: a program, or the reason that it has none."""

    refusal: str = ""
    state: str = ""
    has_decisions: bool = False
    result: Rebuild = lambda _: None
    grads: Effects | None = None
    draws: list[Draw] = field(default_factory=list)
    companions: list[Companion] = field(default_factory=list)
    hidden: list[tuple[Any, int]] = field(default_factory=list)
    added: dict[int, Any] = field(default_factory=dict)

    def holds(self) -> bool:
        are_unchanged = all(version_of(holder) == version for holder, version in self.hidden)
        return are_unchanged and (self.grads is None or self.grads.hold())

    def finish(self, call: Call, values: Sequence[Value]) -> Any:
        supply = Supply(values, call.caches)
        result = self.result(supply)
        if self.grads is not None:
            self.grads.apply(supply)
        for draw in self.draws:
            draw.forget()
        for companion in self.companions:
            companion.finish_step()
        if call.decoding is not None:
            call.decoding.commit(self.added)
        return result


class Compiled(_compile.Compiled):
    """What ``compile`` returns. Call it as you would call the function or the module."""

    _guards: TorchGuards

    def _start(self, function: Callable[..., Any]) -> None:
        super()._start(function)
        self._guards = TorchGuards(function)
        self._kinds: dict[object, list[_Branch]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in super().__getstate__().items() if name != "_kinds"}

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads that of a model's forward, which this may have replaced."""
        function = self._guards.function
        return inspect.signature(getattr(function, "forward", function))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module's own ``generate``, with this in the place of the module's call."""
        model: Any = self._guards.function
        with called_through(model, self):
            return model.generate(*args, **kwargs)

    def _call(self, _: object, /, *args: Any, **kwargs: Any) -> Any:
        if capturing.get() is not None:
            with torch.set_grad_enabled(self._train and torch.is_grad_enabled()):
                return self._guards.function(*args, **kwargs)
        # A model that returned its keys and values as tensors could not be fused.
        cached = None if self._train else with_a_cache(self._guards.function, args, kwargs)
        for given in (kwargs,) if cached is None else (cached, kwargs):
            try:
                return self._choose(Call(self._guards, args, given, is_step=self._train))
            except Uncapturable as reason:
                refusal = str(reason)
        self._refuse_if_strict(refusal)
        self._refusal, self._refused_here = refusal, self._refused_here + 1
        tensors = torch.utils._pytree.tree_leaves((args, kwargs))
        tracks = self._train or any(getattr(each, "requires_grad", False) for each in tensors)
        with torch.set_grad_enabled(tracks and torch.is_grad_enabled()):
            return self._guards.function(*args, **kwargs)

    def _choose(self, call: Call) -> Any:
        """Raises Uncapturable, with nothing done, for a call that must run eagerly."""
        branches = self._kinds.get(call.key, [])
        for branch in branches[::-1]:
            if not branch.holds():
                continue
            if branch.refusal:
                raise Uncapturable(branch.refusal)
            try:
                result = self._replay(call, branch)
            except _Gone:
                branches.remove(branch)
            except OutOfRangeError:
                # If it was an index and not a decision, the capture raises it too.
                if not branch.has_decisions:
                    raise
            else:
                self._keep(call.key, branch)
                return result
        if sum(each.has_decisions for each in branches) >= _MAX_BRANCHES:
            raise Uncapturable(f"the booleans that it reads have gone over {_MAX_BRANCHES} ways")
        return _Run(self, call).run()

    def _keep(self, key: object, branch: _Branch) -> None:
        """The latest come last. A refusal is tried only after the programs."""
        others = [each for each in self._kinds.pop(key, []) if each is not branch]
        others = others[1 - 2 * _MAX_BRANCHES :]
        self._kinds[key] = [branch, *others] if branch.refusal else [*others, branch]
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]

    def _go_call(self, call: Call, state: Any, body: Any) -> Sequence[Value]:
        caches = [held.cache._cache for held in call.decoding.held] if call.decoding else []
        return _go.compiled_call(self._programs, _api.callback(body), state, call.inputs, caches)[0]

    def _replay(self, call: Call, branch: _Branch) -> Any:
        def gone(_: object) -> list[Value]:
            raise _Gone

        with self._undoing(call, is_random=bool(branch.draws)):
            for draw in branch.draws:
                draw.again()
            for leaf in branch.grads.freed if branch.grads else ():
                set_grad(leaf, None)
            values = self._go_call(call, _go.call_state_new(branch.state, self._train, False), gone)
            if branch.has_decisions and not self._train:
                # A device raises only when it is waited for.
                mc.sync()
        self._refusal = ""
        return branch.finish(call, values)

    @contextlib.contextmanager
    def _undoing(self, call: Call, *, is_random: bool) -> Any:
        """Puts back what PyTorch keeps if a block fails, unless its step stands."""
        sources = [torch.default_generator, *call.look.generators.values()] if is_random else []
        states, undo = [each.get_state() for each in sources], _replay.undo.get() or []
        stood, depth = self._counts()[2] if self._train else 0, len(undo)
        try:
            yield
        except BaseException:
            if not self._train or self._counts()[2] == stood:
                for source, state in zip(sources, states, strict=True):
                    source.set_state(state)
                undo = _replay.undo.get() or []
                while len(undo) > depth:
                    undo.pop()()
                if call.decoding is not None:
                    call.decoding.undo()
            raise


class _Run:
    """A call for which the function itself runs, under a capture."""

    def __init__(self, owner: Compiled, call: Call) -> None:
        self.owner, self.call, self.branch = owner, call, _Branch()
        self.before = owner._guards.look(call.given, detailed=True)
        self.capture = Capture(self.before, call.parts.theirs, is_step=owner._train)
        self.state = _go.call_state_new(f"new {next(_fresh)}", owner._train, owner._strict)
        self.key = call.key

    def run(self) -> Any:
        owner, call, branch = self.owner, self.call, self.branch
        eager_calls = _go.compiled_counts(owner._programs).eager_calls
        try:
            with owner._undoing(call, is_random=True):
                values = owner._go_call(call, self.state, self._body)
        except BaseException as error:
            self.capture.grads.undo()
            if not isinstance(error, _Unmapped):
                raise
            owner._keep(call.key, _Branch(refusal=str(error)))
            raise Uncapturable(str(error)) from None
        owner._refusal = self.capture.refusal
        if _go.compiled_counts(owner._programs).eager_calls > eager_calls:
            branch.refusal = owner.explain().removeprefix("ran eagerly, because ")
        if owner._train:
            branch.grads = self.capture.grads.effects(self.changes)
        result = branch.finish(call, values)
        if branch.refusal:
            owner._keep(call.key, _Branch(refusal=branch.refusal))
        else:
            owner._keep(self.key, branch)
        return result

    def _run_function(self, inputs: Sequence[Value]) -> Any:
        call, capture = self.call, self.capture
        count = len(call.parts.theirs)
        for tensor, value in zip(call.parts.theirs, inputs[:count], strict=True):
            capture.give(tensor, value)
        tracks = self.owner._train and torch.is_grad_enabled()
        with torch.set_grad_enabled(tracks), contextlib.ExitStack() as stack:
            if call.decoding is not None:
                stack.enter_context(call.decoding.capturing(list(inputs[count:])))
            try:
                with capture.running():
                    return self.owner._guards.function(*call.args, **call.kwargs)
            except Exception as error:
                if call.decoding is None:
                    raise
                is_ours = isinstance(error, Uncapturable)
                reason = f"the model cannot keep its cache in a KVCache ({error!r:.200})"
                raise _Unmapped(str(error) if is_ours else reason) from error

    def _body(self, inputs: Sequence[Value]) -> list[Value]:
        owner, call, capture, branch = self.owner, self.call, self.capture, self.branch
        drawn = global_random_state()
        returned = self._run_function(inputs)
        results = Parts("the result", call.caches)
        try:
            with unobserved():
                branch.result = results.take(returned)
            after = self._review(drawn != global_random_state())
        except Uncapturable as reason:
            capture.refuse(str(reason))
        if capture.refusal:
            branch.result, results.theirs = lambda _: returned, []
        values = list(map(capture.result, results.theirs))
        self.changes, grads = capture.grads.finish()
        branch.companions, branch.hidden = capture.companions, capture.hidden
        branch.draws = capture.draws.made
        branch.has_decisions = bool(capture.decisions)
        branch.added = call.decoding.added if call.decoding else {}
        if capture.refusal:
            owner._refuse_if_strict(capture.refusal)
            _replay.refuse(capture.refusal)
            _go.call_state_revise(self.state, "refused", "")
            return grads
        self.key = call.key_with(after)
        # Other shapes may share a program, unless this class has more to guard for it.
        number = next(_fresh) if owner._train or capture.hidden else -1
        marks = self.key[0], capture.decisions, results.text, number
        branch.state = hashlib.sha256(ascii(marks).encode()).hexdigest()
        owner._forget_with(branch.state, [tree.modules[0] for tree in after.trees.values()])
        _go.call_state_revise(self.state, branch.state, "program")
        return [*values, *grads]

    def _review(self, drew: bool) -> Look:
        """Finds what the call did to Python's state, which a replay will not do."""
        owner, before, guards = self.owner, self.before, self.owner._guards
        of_modules = {k: v for tree in before.trees.values() for k, v in tree.changes().items()}
        after = guards.look(self.call.given, detailed=True)
        changes = before.changes(after)
        if kept := [name for name, is_data in of_modules.items() if not is_data]:
            raise Uncapturable(f"the call changes a module that it uses ({kept[0]})")
        if after.caches.keys() != before.caches.keys():
            raise Uncapturable("the call keeps a cache for a later call")
        if owner._train and (drew or any(map(is_generator, changes.values()))):
            raise Uncapturable("the call draws random numbers in Python or NumPy")
        if owner._train and before.unrepeatable:
            raise Uncapturable(before.unrepeatable)
        if owner._train and (name := before.unrepeatable_name()):
            raise Uncapturable(f"the call uses {name}, which a replay would not read or set again")
        if self.call.has_changed():
            raise Uncapturable("the call changes a list or a dict among its arguments")
        spelled = [*(_compile.spell(*change) for change in changes.items()), *of_modules]
        if owner._train and spelled and not self.capture.refusal:
            names = ", ".join(dict.fromkeys(spelled))
            owner._refuse_if_strict(f"it changes Python state ({names})")
            message = f"compile: the step changes Python state ({names}), which replays will not do"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        guards.written |= changes
        return guards.look(self.call.given)


def compile(
    fn_or_module: Callable[..., Any], *, train: bool = False, strict: bool = False
) -> Compiled:
    """Is ``mc.compile`` for a function of PyTorch's tensors, or for one of its modules.

    A boolean that the function reads from a tensor is a guard: each way that it goes has a program.
    """
    return Compiled(fn_or_module, train=train, strict=strict)
