"""Calls from PyTorch's OpInfo database, run on tensors that a function places, and compared."""

import random
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import meshcast as mc
import meshcast.torch as mct
from meshcast import dist

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal import common_methods_invocations as database

INFOS = [info for info in database.op_db if info.supported_dtypes("cpu")]
MESHES = dist.ProcessMesh([0, 1, 2]), dist.ProcessMesh([[0, 1], [2, 3]])
# A share of the element's size, or of 1. In bfloat16 it is two steps of the largest element.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 2**-6, torch.half: 2**-9}
# These return memory that nothing has written.
UNINITIALISED = ("empty", "new_empty")
# PyTorch does not say which of several equal elements these choose.
TIES = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort", "msort")


class Case(NamedTuple):
    name: str
    function: Callable
    args: tuple
    kwargs: dict
    # "call", "in place" or "out".
    variant: str = "call"
    is_strided: bool = False

    def __str__(self):
        def brief(t):
            return f"{t.dtype}{list(t.shape)}".removeprefix("torch.")

        args, kwargs = tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        how = f"{self.variant}{', strided' * self.is_strided}"
        return f"{self.name} ({how}) {args} {kwargs}".replace("'", "")[:300]


class Outcome(NamedTuple):
    results: list
    arguments: list
    grads: list
    has_drawn: bool


def full_name(info):
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def case_of(info, sample):
    return Case(full_name(info), info.op, (sample.input, *sample.args), sample.kwargs)


def can_place(t):
    is_dense = torch.is_tensor(t) and t.layout is torch.strided and t.is_cpu
    return is_dense and hasattr(mc, str(t.dtype).removeprefix("torch."))


def cases_of(info, dtype, most, *, with_grads=True):
    """Returns a seeded choice of the samples that have a tensor to place."""
    has_grads = with_grads and info.supports_autograd and dtype.is_floating_point
    has_grads = has_grads and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = info.sample_inputs("cpu", dtype, requires_grad=has_grads, set_seed=False)
    cases = [case_of(info, sample) for sample in samples]
    cases = [case for case in cases if any(map(can_place, tree_leaves((case.args, case.kwargs))))]
    return random.Random(f"{full_name(info)} {dtype}").sample(cases, min(len(cases), most))


def at_random(seed, mesh=None, shard=mct.shard_tensor):
    draw = random.Random(seed)
    mesh = mesh or draw.choice(MESHES)

    def place(t):
        choices = [dist.Replicate(), *map(dist.Shard, range(t.dim()))]
        return shard(t, mesh, [draw.choice(choices) for _ in mesh.shape])

    return place


def plain(t):
    return mct.unshard(t.detach()) if torch.is_tensor(t) else t


def run(case, place=torch.clone, gather=plain):
    """Makes the call on placed copies of its tensors, and differentiates it."""
    leaves, bases = [], []

    def own(t, *, is_tracked=case.variant != "out"):
        if not can_place(t):
            return t.detach().clone()
        whole = t.detach().contiguous()
        if case.is_strided:
            whole = torch.stack([torch.ones_like(whole), whole]).permute(*range(t.dim(), -1, -1))
        base = place(whole.contiguous())
        if t.requires_grad and is_tracked:
            leaves.append(base.requires_grad_())
            base = base.clone() if case.variant == "in place" else base
        bases.append(base)
        return base.permute(*range(t.dim(), -1, -1))[1] if case.is_strided else base

    args, kwargs = tree_map_only(torch.Tensor, own, (case.args, case.kwargs))
    state = torch.default_generator.manual_seed(0).get_state()
    # The database would hide a draw, by putting the generator back.
    with mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k)):
        returned = case.function(*args, **kwargs)
    results = tree_leaves(tuple(returned) if isinstance(returned, tuple) else returned)
    has_drawn, grads = not torch.equal(state, torch.get_rng_state()), []
    outputs = [y for y in results if getattr(y, "requires_grad", False)]
    if outputs and leaves:
        totals = [weighed(reals(y)) for y in outputs]
        grads = torch.autograd.grad(totals, leaves, allow_unused=True, materialize_grads=True)
    return Outcome(*([*map(gather, part)] for part in (results, bases, grads)), has_drawn)


def reals(y):
    y = y if y.layout is torch.strided else y.to_dense()
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y


def weighed(y):
    return (y * torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)).sum()


def difference(ours, theirs, tolerance, exact=None):
    """Says how two results differ, if they do. With no tolerance, only their forms count."""
    if not torch.is_tensor(theirs):
        if type(ours) is not type(theirs) or not isinstance(theirs, float):
            return None if repr(ours) == repr(theirs) else f"{ours!r} for {theirs!r}"
        ours, theirs = (torch.tensor(each, dtype=torch.float64) for each in (ours, theirs))
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
    if tolerance is None:
        return None
    ours, theirs = reals(ours), reals(theirs)
    is_same = ours == theirs
    if theirs.is_floating_point() and theirs.numel():
        tolerance = max(TOLERANCES[theirs.dtype], tolerance)
        ours, theirs = ours.double(), theirs.double()
        sizes = theirs.nan_to_num(0, 0, 0).abs().clamp(min=1)
        room = tolerance * (sizes.max() if tolerance > TOLERANCES[torch.float32] else sizes)
        is_same |= ((ours - theirs).abs() <= room) | (ours.isnan() & theirs.isnan())
        if torch.is_tensor(exact):
            their_error = (theirs - reals(exact)).nan_to_num(0, 0, 0).abs().max()
            is_same |= (ours - reals(exact)).abs() <= room + their_error
    if is_same.all():
        return None
    return f"{ours[~is_same][:3].tolist()} for {theirs[~is_same][:3].tolist()}"


def tolerance_of(case):
    """The coarsest operand decides. PyTorch's slope of hardsigmoid is a float32 in any dtype."""
    dtypes = [t.dtype for t in tree_leaves((case.args, case.kwargs)) if torch.is_tensor(t)]
    dtypes += [torch.float32] * case.name.endswith("hardsigmoid")
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes)


def differences(case, got, want, exact=None, *, values=True):
    """Says how two outcomes differ, if they do."""
    has_values = values and not case.name.startswith(UNINITIALISED)
    tolerance = tolerance_of(case) if has_values else None
    if case.name in TIES and not case.kwargs.get("stable"):
        got, want, exact = (each and without_ties(case, each) for each in (got, want, exact))
    for part in "results", "arguments", "grads":
        ours, theirs, truths = (getattr(each, part) for each in (got, want, exact or want))
        if len(ours) != len(theirs):
            return f"{len(ours)} {part} for {len(theirs)}"
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            if found := difference(*pair, tolerance, exact and truths[i]):
                return f"{part}[{i}]: {found}"
    return None


def without_ties(case, outcome):
    """Where elements tie, has what the chosen places hold, and no gradient, which follows them."""
    x, results = case.args[0].detach(), list(outcome.results)
    if x.double().nan_to_num().unique().numel() == x.numel():
        return outcome
    if len(results) == 2 or case.name == "argsort":
        dim = (*case.args[1 + (case.name in ("topk", "kthvalue")) :], case.kwargs.get("dim", -1))[0]
        places = results[-1] if results[-1].dim() == x.dim() else results[-1].unsqueeze(dim)
        results[-1] = x.gather(dim, places)
    return Outcome(results, outcome.arguments[:1], [], False)


def in_float64(case):
    """Where rounding is magnified, it is enough to be as near to this outcome as PyTorch is."""

    def widened(t):
        return t.double() if t.is_floating_point() else t

    args, kwargs = tree_map_only(torch.Tensor, widened, (case.args, case.kwargs))
    return by_torch(case._replace(args=args, kwargs=kwargs))


def by_torch(case):
    """Returns PyTorch's outcome, or None if it raises."""
    try:
        return run(case)
    except Exception:
        return None


def verdict(case, want, place):
    """Returns "native", "fallback", "error" or "wrong", and the reason."""
    try:
        with mc.trace() as trace:
            got = run(case, place)
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"[:300]
    found = differences(case, got, want, values=not want.has_drawn)
    if found and not want.has_drawn:
        found = differences(case, got, want, in_float64(case))
    if want.has_drawn and not found:
        # Our draws are not PyTorch's, but they are the same on every mesh.
        others = (run(case, at_random(str(case), mesh)) for mesh in MESHES)
        found = next(filter(None, (differences(case, other, got) for other in others)), None)
    if found:
        return "wrong", found
    ops = sorted({each.op for each in trace.fallbacks})
    return "fallback" if ops else "native", " ".join(ops)
