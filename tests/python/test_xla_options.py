"""TF32, flash attention and 16-bit attention. Only on a GPU do these reach cuDNN."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F
from mpikit import run_script
from pykit import LINE, XLA, refused, values


@pytest.fixture(autouse=True)
def _restore_options():
    before = mc.get_gpu_options()
    yield
    mc.set_gpu_options(**before)


def test_each_option_is_set_alone_and_a_bad_call_sets_none():
    mc.set_gpu_options(tf32=False, flash_attention=True)
    mc.set_gpu_options(tf32=True)
    with refused(TypeError, "set_gpu_options", "flash_attention", "a bool"):
        mc.set_gpu_options(tf32=False, flash_attention=1)
    assert mc.get_gpu_options() == {"tf32": True, "flash_attention": True}


@pytest.mark.parametrize(("tf32", "flash"), [("1", ""), ("0", "1")])
def test_the_settings_give_the_first_options(tmp_path, tf32, flash):
    settings = {"MESHCAST_TF32": tf32, "MESHCAST_FLASH_ATTENTION": flash}
    source = "say(sorted(name for name, on in mc.get_gpu_options().items() if on))"
    lines = run_script(tmp_path, source, 0, **settings).succeeded()
    assert lines == ["['flash_attention']" if flash else "['tf32']"]


@pytest.mark.parametrize(("tf32", "tolerance"), [(False, 2e-6), (True, 2e-3)])
def test_float32_products_are_rounded_only_on_request(tf32, tolerance):
    mc.set_gpu_options(tf32=tf32)
    a, b = values(64, 128), values(128, 64, seed=1)
    got, want = mc.asarray(a, device=XLA) @ mc.asarray(b, device=XLA), a.astype(float) @ b
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def attention_and_grads(device, dtype, lead, queries, keys, width, axis=None, **options):
    shapes = [(*lead, tokens, width) for tokens in (queries, keys, keys, queries)]
    *inputs, grad = (
        mc.asarray(values(*shape, seed=i), device="cpu").astype(dtype).to_device(device)
        for i, shape in enumerate(shapes)
    )
    inputs = [t.requires_grad_() for t in inputs]
    q, k, v = (t if axis is None else dist.reshard(t, LINE, [dist.Shard(axis)]) for t in inputs)
    result = F.scaled_dot_product_attention(q, k, v, **options)
    result.backward(grad)
    found = [result, *(t.grad for t in inputs)]
    assert {t.dtype for t in found} == {dtype}
    return [t.to_device("cpu").astype(mc.float32).numpy() for t in found]


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (mc.bfloat16, ((2, 3), 128, 128, 64), {"is_causal": True}),
        (mc.float16, ((3,), 37, 70, 8), {"scale": 0.5}),
        (mc.bfloat16, ((1, 2, 3), 33, 33, 128), {"is_causal": True, "axis": 2}),
        # cuDNN takes none of these: a part of the queries, a mask, and an odd width.
        (mc.bfloat16, ((2,), 16, 16, 16), {"is_causal": True, "axis": 1}),
        (mc.float16, ((), 8, 8, 16), {"attn_mask": np.tri(8, k=-1, dtype=bool)}),
        (mc.bfloat16, ((2, 2), 8, 8, 7), {}),
    ],
)
def test_flash_and_plain_attention_agree_with_each_other_and_the_cpu(dtype, shape, options):
    results = []
    for device, flash in ("cpu", False), (XLA, False), (XLA, True):
        mc.set_gpu_options(flash_attention=flash)
        results.append(attention_and_grads(device, dtype, *shape, **options))
    for on_cpu, plain, flash in zip(*results, strict=True):
        rounding = 2 * mc.finfo(dtype).eps * np.abs(on_cpu).max()
        for got, want in (plain, on_cpu), (flash, on_cpu), (flash, plain):
            np.testing.assert_allclose(got, want, rtol=0, atol=rounding, equal_nan=False)
