"""Deferred execution changes no result, and runs less."""

import gc
import threading

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist

SHAPE = (67, 263)
BYTES = 4 * SHAPE[0] * SHAPE[1]
MESH = dist.ProcessMesh([[0, 1], [2, 3]])
LAYOUTS = [
    None,
    [dist.Shard(0), dist.Replicate()],
    [dist.Shard(0), dist.Shard(1)],
    [dist.Replicate(), dist.Shard(1)],
    [dist.Partial(), dist.Shard(0)],
]
INDICES = [3, np.s_[1:], np.s_[:, ::-1], np.s_[5:40, 7], np.s_[...], [0, 66, 2]]


@pytest.fixture(autouse=True)
def fusion_on():
    with mc.fusion(True):
        yield


def placed(values, layout):
    return mc.asarray(values) if layout is None else dist.shard_tensor(values, MESH, layout)


def operand(seed=0, layout=None, shape=SHAPE):
    return placed(np.random.default_rng(seed).standard_normal(shape, np.float32), layout)


class Program:
    """Takes seeded random steps over a few variables, and keeps whatever it reads."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.lent = self.rng.standard_normal(SHAPE, np.float32)
        self.held = [self.fresh() for _ in range(4)]
        self.reads, self.views = [], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def fresh(self):
        return operand(self.rng.integers(1 << 30), self.pick(LAYOUTS))

    def value(self, depth=2):
        if not depth:
            return self.pick(self.held)
        a, b = self.value(depth - 1), self.pick(self.held)
        axis, half = self.pick([0, 1, None]), self.pick([mc.float16, mc.bfloat16, mc.float64])
        return self.pick(
            [
                lambda: a + b,
                lambda: a * 0.5 - b,
                lambda: mc.tanh(a) * b,
                lambda: mc.where(a > b, a, -b),
                lambda: (a.astype(half) * 3 + 1).astype(mc.float32),
                lambda: (mc.tanh(a) * 9).astype(mc.int8).astype(mc.float32),
                lambda: a - (a * b).mean(axis=axis, keepdims=True),
                lambda: (b + 1).max(axis=axis, keepdims=True) + mc.sin(a).sum() * 1e-3 + a,
                lambda: (a.reshape(-1) + 1).reshape(SHAPE) * b,
                lambda: (a.T * 2).T + b,
                lambda: a + mc.asarray(self.lent, copy=False),
                lambda: mc.full(SHAPE, 0.25) + a,
                lambda: a.clone(),
                lambda: a @ mc.full((SHAPE[1], SHAPE[1]), 1e-3),
            ]
        )()

    def step(self):
        i = self.rng.integers(len(self.held))
        match self.rng.integers(13):
            case 0 | 1 | 2:
                self.held[i] = self.value()
            case 3:
                self.held[i] += self.value(1)
            case 4:
                self.held[i] *= 0.5
            case 5:
                self.held[i].copy_(self.value(self.rng.integers(2)))
            case 6:
                self.held[i] = self.pick([self.fresh, lambda: self.held[0].fill_(2)])()
            case 7:
                self.lent += 1
            case 8:
                # Without a copy, so that a later write in place would show.
                self.reads.append(self.value(1).numpy())
            case 9:
                leaf = self.held[i].clone().requires_grad_()
                (grad,) = mc.grad((mc.sin(leaf) * self.value(1) + leaf * leaf).sum(), leaf)
                self.held[i] = grad + 0
            case 10:
                index = self.pick(INDICES)
                self.held[i][index] = self.pick([1.5, self.value(1)[index]])
            case 11:
                self.held[i][self.pick(INDICES)] += 1
            case 12:
                # A view keeps the value that its base has now, whatever is written later.
                self.views.append(self.pick([self.held[i], self.value(1)])[self.pick(INDICES)])

    def run(self):
        for _ in range(30):
            self.step()
        return self.reads + [t.numpy() for t in self.held + self.views]


def results(seed, fused):
    with mc.fusion(fused):
        return [array.tobytes() for array in Program(seed).run()]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_the_same_bits(seed):
    gc.collect()
    before = mc.memory_stats()["live_bytes"]
    assert results(seed, True) == results(seed, False)
    assert mc.memory_stats()["live_bytes"] <= before


def test_threads_share_deferred_tensors():
    shared = [mc.exp(operand(seed)) * 2 for seed in range(3)]
    got = {}

    def work(seed):
        got[seed] = results(seed, True), [(t + seed).numpy() for t in shared]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(6):
        assert got[seed][0] == results(seed, False)
        np.testing.assert_array_equal(got[seed][1], [t.numpy() + seed for t in shared])


@pytest.mark.parametrize(
    "shape", [(1 << 17,), (5, 9001), (9001, 5), (300, 300), (3, 70, 129), (40, 5000), (2, 40000)]
)
def test_fused_reductions_match_numpy_and_the_eager_bits(shape):
    x = operand(shape=shape)
    for axis in [None, *range(len(shape)), (0, -1)[: len(shape)]]:
        for name in "sum", "mean", "max":
            fused = getattr(x * x + 1, name)(axis=axis).numpy()
            with mc.fusion(False):
                np.testing.assert_array_equal(fused, getattr(x * x + 1, name)(axis=axis))
            want = getattr(x.numpy().astype(float) ** 2 + 1, name)(axis=axis)
            np.testing.assert_allclose(fused, want, rtol=2e-6)


@pytest.mark.parametrize("layout", LAYOUTS[:4])
class TestLaunches:
    def test_a_chain_is_one_pass_with_two_results(self, layout):
        x = operand(0, layout)
        with mc.trace() as t:
            y = x + 1
            z = y + 4
        (group,) = t.fused_groups
        assert (t.launches, group.ops, group.stored, group.forwarded) == (1, ["add", "add"], 2, 1)
        assert "fuse 2 ops" in t.summary()
        np.testing.assert_array_equal(z, x.numpy() + 1 + 4)

    def test_overwritten_fills_are_dropped(self, layout):
        x = operand(0, layout)
        with mc.trace() as t:
            for value in range(10):
                x.fill_(value)
        assert (t.launches, len(t.dropped_stores)) == (1, 9)
        assert x.placements == layout
        np.testing.assert_array_equal(x, np.full(SHAPE, 9))

    def test_an_unread_result_is_never_computed(self, layout):
        x = operand(0, layout)
        with mc.trace() as t:
            mc.exp(x) * 2
        assert t.launches == 0
        assert [dropped.op for dropped in t.dropped_stores] == ["exp", "multiply"]

    def test_a_value_used_twice_is_computed_once(self, layout):
        x = operand(0, layout)
        with mc.trace() as t:
            shared = mc.exp(x)
            a, b = shared + 1, shared * 2
            del shared
            a.numpy()
            b.numpy()
        assert [group.ops for group in t.fused_groups] == [["exp", "add"]]
        assert t.launches == 2

    def test_backward_fuses(self, layout):
        x, y = operand(0, layout).requires_grad_(), operand(1, layout)
        with mc.trace() as t:
            (grad,) = mc.grad((mc.sin(x) * y).sum(), x)
        # A 0-d sum over ranks is reduced at once, so its forward pass has to run.
        assert t.launches == (1 if layout is None else 2)
        np.testing.assert_allclose(grad, np.cos(x.numpy()) * y.numpy(), atol=1e-6)

    def test_turning_it_off_runs_every_op(self, layout):
        x = operand(0, layout)
        with mc.fusion(False), mc.trace() as t:
            mc.exp(x) * 2 + 1
        assert (t.launches, t.fused_groups, t.dropped_stores) == (3, [], [])


def test_small_tensors_stay_eager():
    x = mc.ones((8, 8))
    with mc.trace() as t:
        x * 2 + 1
    assert t.launches == 2


def extra_peak(work):
    before = mc.memory_stats()["live_bytes"]
    mc.reset_peak_memory()
    work()
    return mc.memory_stats()["peak_bytes"] - before


def test_temporaries_are_never_stored_and_writes_reuse_their_buffer():
    x, y, kept = operand(0), operand(1), []
    assert extra_peak(lambda: kept.append(mc.tanh(x * 2 + 1) * y - 3)) == BYTES
    assert extra_peak(lambda: y.__iadd__(x * 2).__imul__(3)) == 0


def test_the_queue_lets_go_of_dead_inputs():
    chunk = np.ones(1 << 20, np.float32)
    total = [mc.zeros(chunk.shape)]

    def accumulate():
        for _ in range(60):
            total[0] = total[0] + mc.asarray(chunk)

    assert extra_peak(accumulate) <= 7 * chunk.nbytes
    np.testing.assert_array_equal(total[0], 60 * chunk)


def test_a_long_chain_stays_within_the_queue():
    x = mc.zeros(SHAPE)
    for _ in range(3000):
        x = x + 1
    np.testing.assert_array_equal(x, np.full(SHAPE, 3000))


def test_errors_are_raised_at_their_own_line():
    x = operand() + 1
    with pytest.raises(ValueError, match=r"add: x1 has shape"):
        x + mc.ones(5)
    with pytest.raises(TypeError, match="add: x1 has dtype int32"):
        x.astype(mc.int32).__iadd__(x)
    with pytest.raises(ValueError, match="pow: x2 must not be negative"):
        x.astype(mc.int32) ** -1
    with pytest.raises(IndexError, match="embedding: each id"):
        mc.nn.functional.embedding(mc.full(SHAPE, 66) + 1, x)
    with pytest.raises(MemoryError):
        mc.zeros(1 << 45)
    with pytest.raises(TypeError, match="fusion: enabled"):
        mc.fusion("off")
