"""Compiled functions. Go captures and replays; this describes the Python values of a call."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from . import _api, _c, _go, _replay
from ._errors import StateError, wrong_type
from ._guards import Guards, Place, Survey, Uncapturable, global_random_state, is_generator
from ._parts import Parts, Rebuild
from ._replay import watcher
from ._scope import no_grad
from ._tensor import Tensor
from .nn import Module
from .optim import Optimizer

# Results that hold plain values can have any number of forms. Past this, all start afresh.
_MAX_LABEL_BYTES = 1 << 20
_PRIVATE = frozenset({"_guards", "_programs", "_forms", "_lifelines"})
# There are fewer programs than this.
_MAX_STATES = 32


class _Marks:
    """Describes the state that a compiled function depends on, once, when first asked."""

    def __init__(self, guards: Guards) -> None:
        self.guards, self.known = guards, ""

    def describe(self, given: list[object]) -> str:
        if given or not self.known:
            self.known = self.guards.survey(given).text()
        return self.known


class _Forms:
    """How to make each form of result. A program knows its own by a label."""

    def __init__(self, number: int) -> None:
        self.number, self.size = number, 0
        self.by_label: dict[str, Rebuild] = {}

    def add(self, label: str, rebuild: Rebuild) -> None:
        self.size += 0 if label in self.by_label else len(label)
        self.by_label[label] = rebuild


def _forgetter(programs: _api.Handle, state: str) -> Callable[[object], None]:
    waiting = [programs]

    def forget(_: object) -> None:
        if waiting and not _c.forked():
            _go.compiled_forget(waiting.pop(), state)

    return forget


def _is_structure(place: Place, holder: object) -> bool:
    """Reports whether a place holds a module's mode, hooks, tensor or child."""
    name = place[1]
    if not isinstance(holder, Module) or name is None:
        return False
    is_member = isinstance(vars(holder).get(name), Tensor | Module)
    return is_member or name in ("training", "_pre_hooks", "_post_hooks")


def spell(place: Place, holder: object) -> str:
    if place[1] is None:
        return f"a {type(holder).__name__}"
    is_variable = isinstance(holder, dict) or type(holder).__name__ == "cell"
    if not place[1]:
        return "a dict"
    return place[1] if is_variable else f"{type(holder).__name__}.{place[1]}"


class _Body:
    """One call, for Go to run if it has no program."""

    def __init__(self, owner: Compiled, arguments: Parts, given: Any, marks: _Marks) -> None:
        self.owner, self.arguments, self.given, self.marks = owner, arguments, given, marks
        self.rebuild, self.forms = arguments.take(given), owner._current_forms()
        if owner._writes_arrays and arguments.arrays:
            raise Uncapturable("the call writes to a NumPy argument")
        state = self.describe(marks.describe(arguments.objects))
        self.state = _go.call_state_new(state, owner._train, owner._strict)
        self.outer = watcher.get()
        self.before: Survey | None = None
        self.found: weakref.WeakValueDictionary[int, object] | None = None
        self.result: Rebuild | None = None
        self.refusal = ""
        self.array_bytes: list[bytes] = []

    def describe(self, marks: str) -> str:
        return f"{self.arguments.text!a}{marks}{self.forms.number}"

    def watch(self, used: object) -> None:
        if self.outer is not None:
            self.outer(used)
        if isinstance(used, str):
            self.refusal = used
        elif isinstance(used, Optimizer):
            self.owner._guards.optimizers[id(used)] = used
        elif self.before and self.found is not None and not self.before.has_seen(used):
            self.found[id(used)] = used
            self.before.mark(used)
            self.before.mark_large_attributes()

    def __call__(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        guards, given = self.owner._guards, self.arguments.objects
        if self.owner._train and (self.outer is not None or not _replay.is_capturing()):
            return self._run_eagerly()
        _replay.tell_watcher(guards)
        self.before, drawn = guards.survey(given, detailed=True), global_random_state()
        self.found = found = weakref.WeakValueDictionary[int, object]()
        args, kwargs = self.rebuild(iter(tensors))
        self.array_bytes = self.arguments.array_bytes() if self.owner._train else []
        try:
            watcher.set(self.watch)
            returned = guards.function(*args, **kwargs)
        finally:
            watcher.set(self.outer)
        results = Parts("the result")
        try:
            self.result = results.take(returned)
        except Uncapturable as reason:
            self.result, self.refusal, results.tensors = lambda _: returned, str(reason), []
        state = self.marks.known = ""
        try:
            self._review(self.before, [*given, *found.values()], drawn != global_random_state())
            # This lets go of the modules that the call made for itself, even those in a cycle.
            self.before = None
            if any(isinstance(each, Module) for each in found.values()):
                gc.collect()
            guards.found.update(found)
            survey = guards.survey(given)
            self.marks.known = survey.text()
            state = self.describe(self.marks.known)
            self.owner._forget_with(state, survey.holders_of_weights())
        except Uncapturable as reason:
            self.refusal = str(reason)
        if self.refusal:
            self.owner._refuse_if_strict(self.refusal)
            _replay.refuse(self.refusal)
        if self.owner._train:
            self.arguments.pass_writes_on(tensors)
        label = "" if self.refusal else ascii(results.text)
        if label:
            self.forms.add(label, self.result)
        _go.call_state_revise(self.state, state, label)
        return results.tensors

    def _run_eagerly(self) -> list[Tensor]:
        """Takes a step on the caller's own arguments, and gives the caller just what it returns."""
        _replay.tell_watcher(self.owner._guards)
        args, kwargs = self.given
        returned = self.owner._guards.function(*args, **kwargs)
        self.result = lambda _: returned
        return []

    def _review(self, before: Survey, used: list[object], drew: bool) -> None:
        """Finds what the call did to Python's state, which a replay will not do."""
        guards, is_step = self.owner._guards, self.owner._train
        changes = before.changes(guards.survey(used, detailed=True))
        for place, holder in changes.items():
            if _is_structure(place, holder):
                self.refusal = f"the call changes a {type(holder).__name__} that it uses"
        if is_step and (drew or any(map(is_generator, changes.values()))):
            self.refusal = "the call draws random numbers in Python or NumPy"
        elif is_step and self.arguments.changed_copies():
            self.refusal = "the call changes a list, a dict or a dataclass among its arguments"
        elif is_step and before.unrepeatable:
            self.refusal = before.unrepeatable
        if self.refusal or not changes:
            return
        if is_step:
            names = ", ".join(dict.fromkeys(spell(*change) for change in changes.items()))
            self.owner._refuse_if_strict(f"it changes Python state ({names})")
            message = f"compile: the step changes Python state ({names}), which replays will not do"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        guards.written |= changes


class _Loop:
    """Calls a function of a tensor and more, for a loop that changes nothing else that it reads."""

    def __init__(self, owner: Compiled) -> None:
        self.owner, self.marks = owner, _Marks(owner._guards)
        self.others: tuple[object, ...] = ()
        self.call: _Call | None = None

    def __call__(self, first: Tensor, *others: object) -> Any:
        call, self.call = self.call, None
        if call is None or list(map(id, others)) != list(map(id, self.others)):
            try:
                arguments = Parts("an argument")
                call = _Call(_Body(self.owner, arguments, ((first, *others), {}), self.marks))
            except Uncapturable:
                return self.owner._call(self.marks, first, *others)
        call.body.arguments.tensors[0] = first
        result = call.run()
        # Only a replay leaves the body as it was.
        if call.body.result is None:
            self.call, self.others = call, others
        return result


class _Call:
    """A body, as Go takes it."""

    def __init__(self, body: _Body) -> None:
        self.body, self.callback = body, _api.callback(body)
        self.caches = [cache._cache for cache in body.arguments.caches]

    def run(self) -> Any:
        body, owner = self.body, self.body.owner
        tensors, label = _go.compiled_call(
            owner._programs, self.callback, body.state, body.arguments.tensors, self.caches
        )
        owner._refusal = body.refusal
        if body.array_bytes and body.arguments.pass_array_writes_on(body.array_bytes):
            owner._writes_arrays = True
        if body.result is not None:
            return body.result(iter(tensors))
        return body.forms.by_label[label](iter(tensors))


class Compiled:
    """What ``mc.compile`` returns. Call it as you would call the function or the module."""

    def __init__(
        self, fn_or_module: Callable[..., Any], *, train: bool = False, strict: bool = False
    ) -> None:
        if not callable(fn_or_module):
            raise wrong_type("compile", "fn_or_module", "callable", fn_or_module)
        self._train = _api.flag("compile", "train", train)
        self._strict = _api.flag("compile", "strict", strict)
        self._start(fn_or_module)

    def _start(self, function: Callable[..., Any]) -> None:
        self._guards = Guards(function)
        self._programs = _go.compiled_new()
        self._forms = _Forms(0)
        self._lifelines: dict[str, list[weakref.ref[object]]] = {}
        self._refusal = ""
        self._refused_here = 0
        self._writes_arrays = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._train:
            return self._call(_Marks(self._guards), *args, **kwargs)
        outer, undo = _replay.undo.get(), list[Callable[[], object]]()
        before = self._steps_that_stand()
        try:
            # Outside the try, Ctrl-C could leave this set, and no later step would be undone.
            _replay.undo.set(undo if outer is None else outer)
            return self._call(_Marks(self._guards), *args, **kwargs)
        except BaseException:
            for restore in reversed(undo) if self._steps_that_stand() == before else ():
                restore()
            raise
        finally:
            _replay.undo.set(outer)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the function and the options, and captures its own programs."""
        own = {name: value for name, value in vars(self).items() if name not in _PRIVATE}
        return {**own, "_function": self._guards.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(vars(self).pop("_function"))

    def _forget_with(self, state: str, holders: list[object]) -> None:
        """Has the programs for a state go, with the weights that they hold, when a holder does."""
        forget = _forgetter(self._programs, state)
        self._lifelines.pop(state, None)
        self._lifelines[state] = [weakref.ref(each, forget) for each in holders]
        for old in list(self._lifelines)[:-_MAX_STATES]:
            self._lifelines.pop(old, None)

    def _current_forms(self) -> _Forms:
        if self._forms.size > _MAX_LABEL_BYTES:
            self._forms = _Forms(self._forms.number + 1)
        return self._forms

    def _steps_that_stand(self) -> int:
        """An eager call keeps what it did before it failed, and Ctrl-C may come after an update."""
        _, eager, taken = self._counts()
        return eager + taken

    def _counts(self) -> tuple[int, int, int]:
        """Returns the numbers of captures, of eager calls and of compiled steps that were taken."""
        captures, eager, taken = _go.compiled_counts(self._programs)
        return captures, eager + self._refused_here, taken

    def _for_loop(self) -> Callable[..., Any]:
        """Returns a quicker callable, for a loop that changes no module between its calls."""
        return _Loop(self)

    def _refuse_if_strict(self, reason: str) -> None:
        if self._strict:
            self._refusal = reason
            raise StateError(f"compile: the call cannot be captured, because {reason}")

    def _call(self, marks: _Marks, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Parts("an argument")
        try:
            body = _Body(self, arguments, (args, kwargs), marks)
        except Uncapturable as reason:
            self._refuse_if_strict(str(reason))
            self._refusal, self._refused_here = str(reason), self._refused_here + 1
            if self._train or any(t.requires_grad for t in arguments.tensors):
                return self._guards.function(*args, **kwargs)
            with no_grad():
                return self._guards.function(*args, **kwargs)
        return _Call(body).run()

    @property
    def captures(self) -> int:
        """The number of programs that have been captured so far."""
        return self._counts()[0]

    @property
    def eager_calls(self) -> int:
        """The number of calls that could not be captured, and so ran eagerly."""
        return self._counts()[1]

    def op_counts(self) -> dict[str, int]:
        """Returns how often each op runs in the last call's program, or nothing if it had none."""
        return {} if self._refusal else dict(_go.compiled_op_counts(self._programs))

    def explain(self) -> str:
        """Says what each pass did to the last call's program, or why that call ran eagerly."""
        if self._refusal:
            return f"ran eagerly, because {self._refusal}"
        return _go.compiled_explain(self._programs)


def compile(
    fn_or_module: Callable[..., Any], *, train: bool = False, strict: bool = False
) -> Compiled:
    """Returns a callable that replays the function's ops, optimised, in Go.

    By default it is for inference, and runs under ``no_grad``. With ``train=True`` the function
    is a whole training step: each call is exactly one, and one that fails changes no parameter.

    Weights, optimizers' options and state, and random state are read at each call. A new shape,
    dtype, layout or plain argument captures again, as does a change to a module's attributes or
    to a variable that the function names. Other effects in Python happen only at a capture.
    A transformer runs in Python once at each length, and its lengths then share one program.
    A call that cannot be captured runs eagerly, or with ``strict`` raises; ``explain()`` says why.
    """
    return Compiled(fn_or_module, train=train, strict=strict)
