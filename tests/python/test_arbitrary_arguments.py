"""Every public entry point either takes an arbitrary object or refuses it with an mc.Error."""

import collections
import contextlib
import decimal
import faulthandler
import fractions
import importlib
import inspect
import os
import random
import reprlib
import signal
import tempfile
import threading
import traceback
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import meshcast as mc
from isolated import allow_only, isolated
from meshcast import dist
from meshcast._foreign import Foreign
from packagekit import module_names
from pykit import GRID, LINE, OTHER, S0, S1, P, R

EXAMPLES = int(os.environ.get("MESHCAST_FUZZ_EXAMPLES", "50"))

DTYPES = [value for value in vars(mc).values() if isinstance(value, mc.DType)]
SHAPES = [(), (0,), (1,), (3,), (3,), (2, 3), (3, 3), (3, 3), (0, 3), (3, 0), (1, 1), (2, 3, 3)]
SHAPES += [(1, 2, 3, 3)]
# A number is small, or so large that nothing of that size can be allocated.
INTEGERS = [-3, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 5, 33, 2**62, 2**63 - 1, -(2**63), 2**63, 10**30]
FLOATS = [0.0, -1.0, 0.5, 0.5, 1.0, 1e-300, 1e300, float("inf"), float("nan")]
WORDS = ["", "x", "tp", "cpu", "auto", "none", "mean", "left", "ij", "ij,jk->ik", "...->...", "\0"]
WORDS += ["\ud800", "%s%n{}"]
LOOP = []
LOOP.append(LOOP)
ODDITIES = [
    *(None, ..., NotImplemented, object(), LOOP, 1j, b"ab", bytearray(2), range(3), {1}),
    *(decimal.Decimal(1), fractions.Fraction(1, 2), collections.deque([1]), float, np.float32),
    *(np.int8(1), np.bool_(True), np.dtype("U1"), np.datetime64(0, "s"), np.ones((2, 3))),
    *(np.array(["a"]), np.array([None]), np.ones(3, ">i4"), np.ones(2, complex), np.array(1)),
    *(np.ma.masked_array([1.0]), np.zeros(1, "i4,f4"), R, P, S0, dist.Shard(9), LINE, GRID),
]
OBJECTS = st.recursive(
    st.sampled_from([*ODDITIES, *INTEGERS, *FLOATS, *WORDS, *DTYPES, True, False])
    # Some entry points take a path, which must stay in the temporary folder.
    | st.text(st.characters(exclude_characters="/\\.~"), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from([*WORDS, 0, None]), inner, max_size=2)
        | st.builds(slice, inner, inner, inner)
    ),
    max_leaves=4,
)

# Python and NumPy call these, with arguments of their own making.
PROTOCOLS = {"init", "new", "init_subclass", "class_getitem", "getattr", "setattr", "delattr"}
PROTOCOLS |= {"enter", "exit", "setstate", "deepcopy", "reduce_ex", "buffer", "release_buffer"}
PROTOCOLS |= {"array", "array_function", "array_ufunc", "del"}


class Brief(reprlib.Repr):
    def repr_Tensor(self, tensor, level):
        return f"<{tensor.dtype.name} {tensor.shape} {tensor.placements}>"


BRIEF = Brief()


def is_ours(anything):
    return str(getattr(anything, "__module__", "")).partition(".")[0] == "meshcast"


def public_callables():
    found = {}
    names = module_names()
    for module in [mc, *(importlib.import_module(name) for name in names if "._" not in name)]:
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            is_plain = isinstance(value, type) and issubclass(value, BaseException | tuple)
            if callable(value) and is_ours(value) and not is_plain:
                found.setdefault(value, f"{module.__name__}.{name}")
    return found


def public_members(kind):
    return {
        name: member
        for base in reversed(kind.__mro__)
        if is_ours(base) and base is not Foreign
        for name, member in vars(base).items()
        if not name.startswith("_") or (name.endswith("__") and name[2:-2] not in PROTOCOLS)
        if inspect.isroutine(member) or (inspect.isdatadescriptor(member) and name[0] != "_")
    }


class Thrower:
    """Calls entry points with a mix of arbitrary and plausible arguments, so that some get far."""

    def __init__(self):
        self.failures, self.called, self.accepted = {}, set(), set()

    def start(self, objects, seed):
        self.objects, self.random = objects, random.Random(seed)
        self.pick = self.random.choice

    def some(self, make, most=3):
        return [make() for _ in range(self.random.randint(0, most))]

    def tensor(self):
        shape = self.shape if self.random.random() < 0.6 else self.pick(SHAPES)
        dtype = self.pick([mc.float32, mc.float32, mc.int64, self.pick(DTYPES)])
        data = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3 * self.pick([1, 1, -1, 99])
        tensor = mc.asarray(data).astype(dtype)
        if mesh := self.pick([None] * 6 + [LINE] * 8 + [GRID, OTHER]):
            choices = [R, *[S0, S1][: len(shape)], *[P] * (dtype is mc.float32)]
            tensor = dist.shard_tensor(tensor, mesh, [self.pick(choices) for _ in mesh.shape])
        return tensor.requires_grad_(dtype is mc.float32 and self.random.random() < 0.5)

    def function(self):
        result = self.pick([self.tensor(), self.pick(self.objects)])
        return self.pick([lambda *a, **k: result, lambda *a, **k: a[-1] if a else None])

    def plausible(self, hint):
        def integer():
            return self.pick(INTEGERS)

        def index():
            ends = [self.pick([None, integer()]) for _ in range(3)]
            return self.pick([integer(), slice(*ends), None, ..., self.tensor()])

        makers = {
            "Sequence[Tensor": lambda: self.some(self.tensor),
            "Tensor": self.tensor,
            "Operand": self.tensor,
            "Ints": lambda: self.pick([integer(), tuple(self.some(integer))]),
            "Index": lambda: tuple(self.some(index)),
            "int": integer,
            "float": lambda: self.pick(FLOATS),
            "bool": lambda: self.pick([True, False]),
            "str": lambda: self.pick(WORDS),
            "DType": lambda: self.pick(DTYPES),
            "Mesh": lambda: self.pick([LINE, GRID]),
            "Placement": lambda: self.some(lambda: self.pick([R, P, S0, S1]), 2),
            "Callable": self.function,
        }
        return self.pick([v for k, v in makers.items() if k in hint] or list(makers.values()))()

    def argument(self, hint=""):
        if self.random.random() < self.wildness:
            return self.pick(self.objects)
        return self.plausible(hint)

    def arguments(self, function):
        self.shape, self.wildness = self.pick(SHAPES), self.pick([0, 0.2, 0.7])
        args, kwargs = [], {}
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            return args, kwargs
        for p in parameters:
            hint = str(p.annotation)
            if p.kind is p.VAR_POSITIONAL:
                args += self.some(lambda hint=hint: self.argument(hint))
            elif p.kind is p.VAR_KEYWORD or (p.default is not p.empty and self.pick([0, 1])):
                continue
            elif p.kind is p.POSITIONAL_ONLY or (p.default is p.empty and p.kind < p.KEYWORD_ONLY):
                args.append(self.argument(hint))
            else:
                kwargs[p.name] = self.argument(hint)
        return args, kwargs

    def attempt(self, name, function, /, *args, **kwargs):
        self.called.add(name)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, mc.Error) or "unexpected panic" in str(error):
                where = traceback.extract_tb(error.__traceback__)[-1]
                self.failures.setdefault(
                    (type(error), where.filename, where.lineno),
                    f"{name}{BRIEF.repr(args)} {BRIEF.repr(kwargs)}: {error!r:.900} at {where}",
                )
            return None
        self.accepted.add(name)
        return result

    def throw(self, name, function, depth=2):
        args, kwargs = self.arguments(function)
        result = self.attempt(name, lambda *a, **k: function(*a, **k), *args, **kwargs)
        # A class that was taken for a callback raises its own errors.
        if not any(isinstance(arg, type) for arg in [*args, *kwargs.values()]):
            self.use(name, result, depth)

    def use(self, name, result, depth):
        """Goes on with whatever a call returned."""
        if isinstance(result, mc.Tensor):
            if result.size < 10_000:
                self.attempt(f"the value of {name}", result.numpy)
                if result.requires_grad:
                    self.attempt(f"the gradient of {name}", lambda: result.sum().backward())
        elif isinstance(result, tuple) and result and isinstance(result[0], mc.Tensor):
            self.use(name, result[0], depth)
        elif depth and is_ours(result) and inspect.isfunction(result):
            self.throw(f"the result of {name}", result, depth - 1)
        elif depth and is_ours(type(result)):
            if hasattr(result, "__enter__"):
                self.attempt(f"with {name}", enter, result)
            self.throw_at_members(type(result), lambda: result, depth - 1)

    def throw_at_members(self, kind, make, depth):
        for attribute, member in public_members(kind).items():
            name, owner = f"{kind.__name__}.{attribute}", make()
            if inspect.isroutine(member):
                # A module's call takes what its forward does.
                is_forward = attribute == "__call__" and isinstance(owner, mc.nn.Module)
                self.throw(name, getattr(owner, "forward" if is_forward else attribute), depth)
            else:
                self.attempt(name, getattr, owner, attribute)
                if getattr(member, "fset", None):
                    self.attempt(name, setattr, owner, attribute, self.argument())

    def throw_at_callbacks(self):
        """Has the user's own code return arbitrary objects."""
        op = mc.custom_op("op", self.pick([None, "...->..."]))(self.function())
        op.register_backward(self.function())
        directions = {name: staticmethod(self.function()) for name in ("forward", "backward")}
        function = type("Mine", (mc.autograd.Function,), directions)
        for name, apply in {"op": op, "Function": function.apply}.items():
            self.use(name, self.attempt(name, apply, self.tensor()), 0)
            self.throw(name, apply)


def enter(manager):
    with manager:
        pass


class HugeThrower(Thrower):
    """Throws views that no memory could hold. Work on them must be refused, or stop at Ctrl-C."""

    def tensor(self):
        small = super().tensor()
        if not small.size or not small.ndim or self.random.random() < 0.2:
            return small
        shape = [[2**44], [2**22, 2**22], [2, 2**22, 2**22], [1, 2, 2**22, 2**22]][small.ndim - 1]
        one = mc.ones((), dtype=small.dtype, requires_grad=small.requires_grad)
        huge = mc.broadcast_to(one, tuple(shape))
        return dist.reshard(huge, LINE, [self.pick([R, S0])]) if small.is_dist() else huge

    def attempt(self, name, function, /, *args, **kwargs):
        ctrl_c = threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT])
        with contextlib.suppress(KeyboardInterrupt):
            try:
                ctrl_c.start()
                return super().attempt(name, function, *args, **kwargs)
            finally:
                ctrl_c.cancel()
                ctrl_c.join()
        return None


def throw_at_everything(thrower, examples):
    callables = public_callables()

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(OBJECTS, min_size=8, max_size=8), st.integers(0, 2**32))
    def throw_once_at_each(objects, seed):
        thrower.start(objects, seed)
        for function, name in callables.items():
            # A hang shows where it is.
            faulthandler.dump_traceback_later(20, exit=True)
            thrower.throw(name, function)
        thrower.throw_at_members(mc.Tensor, thrower.tensor, 1)
        thrower.use("mesh", GRID, 1)
        thrower.throw_at_callbacks()
        thrower.use("layer", mc.nn.Sequential(mc.nn.Linear(3, 3)), 1)
        thrower.use("optimizer", mc.optim.AdamW(mc.nn.Linear(3, 3).parameters()), 1)

    warnings.simplefilter("ignore")
    # An arbitrary string must not be looked up as a model's name.
    os.environ["HF_HUB_OFFLINE"] = "1"
    # An arbitrary dict is the config of a default model, which takes 500 MB.
    allow_only(2 << 30)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        throw_once_at_each()
    faulthandler.cancel_dump_traceback_later()
    assert not thrower.failures, "\n" + "\n".join(thrower.failures.values())
    assert {"meshcast.matmul", "Tensor.__add__"} <= thrower.called


@pytest.mark.sweep
@isolated
def test_every_entry_point_survives_arbitrary_arguments():
    thrower = Thrower()
    throw_at_everything(thrower, EXAMPLES)
    assert len(thrower.accepted) > 0.8 * len(thrower.called)


@pytest.mark.sweep
@isolated
def test_every_entry_point_survives_huge_views():
    throw_at_everything(HugeThrower(), EXAMPLES // 10)


def test_a_foreign_error_is_reported():
    thrower = Thrower()
    thrower.start([None], 0)
    thrower.throw("planted", lambda x: {}[id(x)])
    assert "planted" in "".join(thrower.failures.values())
