"""PyTorch's own samples, through the subclass on uneven shards, against plain PyTorch.

MESHCAST_OP_SAMPLES=100 takes up to that many samples of an op in each dtype.
"""

import os
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from meshcast.torch import _dispatch
from with_torch.op_cases import (
    INFOS,
    at_random,
    by_torch,
    can_place,
    case_of,
    cases_of,
    full_name,
    run,
    verdict,
)

MOST = int(os.environ.get("MESHCAST_OP_SAMPLES", "0"))
OTHER_DTYPES = torch.float32, torch.int64, torch.bool, torch.bfloat16

pytestmark = pytest.mark.filterwarnings("ignore")


def with_out(case, want, draw):
    """Half of the targets have to be resized, which PyTorch's normal does not do."""
    is_empty = draw.random() < 0.5 and not case.name.startswith("normal")
    outs = [y.new_zeros((0,) if is_empty else y.shape) for y in want.results]
    out = outs[0] if len(outs) == 1 else tuple(outs)
    return case._replace(kwargs={**case.kwargs, "out": out}, variant="out", is_strided=False)


def calls_of(info):
    """Yields each call with PyTorch's outcome, which is None if PyTorch refuses it."""
    draw, supported = random.Random(full_name(info)), info.supported_dtypes("cpu")
    others = [dtype for dtype in OTHER_DTYPES if dtype in supported]
    others = others if MOST else draw.sample(others, min(len(others), 1))
    for dtype in [torch.float64] * (torch.float64 in supported) + others:
        for case in cases_of(info, dtype, MOST or 2):
            # PyTorch's attention kernel leaves its result unwritten if the last axis has a stride.
            case = case._replace(is_strided=draw.random() < 0.25 and "_flash_" not in case.name)
            yield case, (want := by_torch(case))
            if info.inplace_variant and draw.random() < 0.5:
                written = case._replace(function=info.inplace_variant, variant="in place")
                yield written, by_torch(written)
            has_out = info.supports_out and want and all(map(can_place, want.results))
            if has_out and draw.random() < 0.5:
                written = with_out(case, want, draw)
                yield written, by_torch(written)
    for bad in info.error_inputs("cpu") if info.error_inputs_func else ():
        case = case_of(info, bad.sample_input)
        # Copies do not overlap as some of these samples do, so PyTorch may take them.
        if any(map(can_place, tree_leaves((case.args, case.kwargs)))) and not by_torch(case):
            yield case, None


def verdicts_of(info):
    for i, (case, want) in enumerate(calls_of(info)):
        place = at_random(f"{case} {i}")
        if want is not None:
            yield case, *verdict(case, want, place)
            continue
        try:
            run(case, place)
        except Exception:
            yield case, "refused", ""
        else:
            # Some kernels refuse strides, which mean nothing to meshcast.
            want = by_torch(dense := case._replace(is_strided=False))
            yield case, *(verdict(dense, want, place) if want else ("accepted", "PyTorch raises"))


def is_refused(case):
    """PyTorch's addbmm_ grows a target that is too small, which its own meta kernel refuses."""
    return (case.name, case.variant) == ("addbmm", "in place") and case.args[0].dim() < 2


@pytest.mark.parametrize("info", INFOS, ids=full_name)
def test_the_samples(info):
    faults = [
        f"{kind}: {case}: {reason}"
        for case, kind, reason in verdicts_of(info)
        if kind in ("error", "wrong", "accepted") and not (kind == "error" and is_refused(case))
    ]
    assert not faults, "\n".join(faults[:5])


def test_core_aten_has_a_translation_or_a_decomposition():
    names = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for space, name in names if space == "aten")
    ops = [getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in parts]

    def is_left_to_pytorch(op):
        handler = _dispatch.handler_of(op).func
        has_steps = handler is not _dispatch.decomposed or _dispatch._decomposition(op)
        return handler is _dispatch.fall_back or not has_steps

    left = {op for op in ops if torch.Tag.core in op.tags and is_left_to_pytorch(op)}
    # The others take no tensor, so they never reach the subclass.
    assert {_dispatch.name_of(op) for op in left if "Tensor " in str(op._schema)} <= {
        "_fft_r2c",
        "_fft_c2r",
    }
