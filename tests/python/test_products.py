"""einsum, tensordot and vecdot against NumPy, and the layouts that their labels give."""

import numpy as np
import pytest

import meshcast as mc
from arraykit import NUMBERS, assert_same, layouts, small_values, widened
from meshcast import dist
from pykit import GRID, S0, S1, P, R, on_line, refused, values

EQUATIONS = {
    "ij,jk": [(2, 5), (5, 3)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 2), (2, 3, 5, 2)],
    "ii": [(4, 4)],
    "iji->ji": [(4, 2, 4)],
    "iii,i->i": [(3, 3, 3), (3,)],
    "aB": [(2, 5)],
    "i,j": [(4,), (5,)],
    "ij,ij->i": [(4, 5), (4, 5)],
    "ij,jk->": [(2, 5), (5, 3)],
    "ij, j -> ij": [(4, 1), (5,)],
    "i...j,...j": [(2, 3, 1, 4), (5, 4)],
    "ab,cd,bc,->da": [(2, 3), (4, 5), (3, 4), ()],
    "ij,jk->ki": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    for dtype in NUMBERS:
        a = [small_values(dtype, *shape, seed=i) for i, shape in enumerate(EQUATIONS[equation])]
        others = [mc.asarray(one, dtype=getattr(mc, dtype)) for one in a[1:]]
        for x in layouts(a[0], dtype):
            assert_same(
                mc.einsum(equation, x, *others), np.einsum(equation, *map(widened, a)), dtype
            )


@pytest.mark.parametrize("dtype", NUMBERS)
def test_tensordot_and_vecdot(dtype):
    a, b = small_values(dtype, 3, 4, 5), small_values(dtype, 4, 5, 4, seed=1)
    y = mc.asarray(b, dtype=getattr(mc, dtype))
    for x in layouts(a, dtype):
        for axes in (0, 2, ([2, 1], [1, -1]), (1, 0)):
            assert_same(mc.tensordot(x, y, axes), np.tensordot(widened(a), widened(b), axes), dtype)
        want = np.vecdot(widened(a), widened(b[:, :, 0]), axis=-2)
        assert_same(mc.vecdot(x, y[:, :, 0], axis=-2), want, dtype)


def test_labels_give_layouts_without_moving_anything():
    q = dist.shard_tensor(values(4, 2, 3, 6), GRID, [S0, S1])
    x, w = on_line(values(4, 6), S1), on_line(values(6, 5), S0)
    with mc.trace() as t:
        assert mc.einsum("bhqd,bhkd->hbqk", q, q).placements == [S1, S0]
        assert mc.einsum("ij,jk", x, w).placements == [P]
        assert mc.tensordot(x, w, 1).placements == [P]
        assert mc.einsum("ii->i", on_line(values(4, 4))).placements == [S0]
        assert mc.einsum("i,j", on_line(values(4), R), on_line(values(4))).placements == [S1]
    assert t.collectives == []


@pytest.mark.parametrize(
    ("equation", "words"),
    [
        ("ij", ["2 operands"]),
        ("ij,ij", ['"i"', "operands[1]"]),
        ("ijk,jk", ["operands[0]", "(2, 3)"]),
        ("ij,jk->iz", ["iz"]),
        ("ij,jk->ii", ["each once"]),
        ("i1,jk", ["letter"]),
        ("...j,jk->k", ["..."]),
        ("ii,jk", ['"i"']),
    ],
)
def test_einsum_refuses_a_bad_equation(equation, words):
    with refused(ValueError, "einsum", *words):
        mc.einsum(equation, values(2, 3), values(3, 4))


def test_other_refusals():
    a = values(2, 3)
    with refused(ValueError, "tensordot", "(2, 3)", "same lengths"):
        mc.tensordot(a, a, 1)
    with refused(ValueError, "tensordot", "axes", "-1"):
        mc.tensordot(a, a, -1)
    with refused(ValueError, "vecdot", "(2, 3)", "(2, 1)"):
        mc.vecdot(a, a[:, :1])
    with refused(TypeError, "einsum", "bool"):
        mc.einsum("ij", a > 0)


def test_a_long_sum_rounds_no_worse_for_a_few_rows_than_for_many():
    random = np.random.default_rng(0)
    x, weight = random.random((600, 4000), np.float32), random.random((256, 4000), np.float32)
    want = x[:16].astype(float) @ weight.T.astype(float)
    few, many = (np.array(mc.nn.functional.linear(x[:n], weight))[:16] - want for n in (16, 600))
    assert few.std() < 1.5 * many.std()
