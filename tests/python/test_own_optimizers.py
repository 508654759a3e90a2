"""An optimizer that is written from ops shards, checkpoints and compiles."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn, optim
from meshcast.nn import functional as F
from pykit import GRID, LINE, S0, XLA, kinds, leaf, refused, values


class OwnAdam(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999)})

    @mc.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(step=self.first_step(), m=mc.zeros_like(p), v=mc.zeros_like(p))
                state["step"] += 1
                state["m"].lerp_(p.grad, 1 - first)
                state["v"] = second * state["v"] + (1 - second) * p.grad * p.grad
                spread = mc.sqrt(state["v"] / (1 - second ** state["step"])) + 1e-8
                p.addcdiv_(state["m"], spread, value=-group["lr"] / (1 - first ** state["step"]))

    def first_step(self):
        return mc.zeros(())


class CountingInPython(OwnAdam):
    def first_step(self):
        return 0


PLAN = {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}


class Run:
    def __init__(self, kind, stage=None, compile=False, strict=True):
        mc.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 10, False), nn.Tanh(), nn.Linear(10, 6, False))
        self.optimizer, self.x = kind(self.model.parameters(), lr=0.05), mc.asarray(values(8, 6))
        self.schedule = optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        if stage:
            dist.parallelize(self.model, GRID, PLAN)
            dist.shard_optimizer(self.optimizer, stage("dp", GRID))
            self.x = dist.shard_tensor(self.x, GRID, {"dp": S0})
        self.step = mc.compile(self.take, train=True, strict=strict) if compile else self.take
        self.state = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def take(self, x):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x), x)
        loss.backward()
        self.optimizer.step()
        return loss

    def losses(self, steps):
        return [(float(self.step(self.x)), self.schedule.step())[0] for _ in range(steps)]


STAGES = [None, dist.ShardingStage1, dist.ShardingStage2, dist.ShardingStage3]
# Each has a reference, and Muon rounds to bfloat16.
KINDS = [(OwnAdam, optim.Adam, 1e-4), (optim.Muon, optim.Muon, 3e-3)]
each_kind = pytest.mark.parametrize(("kind", "reference", "tolerance"), KINDS)


@each_kind
@pytest.mark.parametrize(("compile", "device"), [(False, "cpu"), (True, "cpu"), (True, XLA)])
@pytest.mark.parametrize("stage", STAGES)
def test_it_trains_alike_everywhere(kind, reference, tolerance, stage, compile, device):
    want = Run(reference).losses(7)
    with mc.default_device(device):
        run = Run(kind, stage, compile)
        np.testing.assert_allclose(run.losses(7), want, tolerance)
    for p, entries in run.optimizer.state.items():
        for tensor in (t for t in entries.values() if t.ndim and stage):
            assert {piece.size for piece in tensor.local_shards().values()} == {p.size // 4}


def test_a_schedule_needs_no_new_capture(capsys):
    run = Run(OwnAdam, compile=True)
    run.model.register_forward_hook(lambda *_: print("captured"))
    run.losses(3)
    assert "captured" in capsys.readouterr().out
    run.losses(6)
    assert not capsys.readouterr().out


@each_kind
@pytest.mark.parametrize(("before", "after"), [(STAGES[3], None), (None, STAGES[1])])
def test_a_checkpoint_resumes_on_another_mesh(kind, reference, tolerance, before, after, tmp_path):
    first, second = Run(kind, before), Run(kind, after, compile=True)
    losses = first.losses(3)
    dist.save_state_dict(first.state, tmp_path / "run")
    dist.load_state_dict(second.state, tmp_path / "run")
    np.testing.assert_allclose(losses + second.losses(4), Run(reference).losses(7), tolerance)


def test_a_count_in_python_is_never_frozen_into_a_program():
    run = Run(CountingInPython, compile=True, strict=False)
    np.testing.assert_allclose(run.losses(6), Run(optim.Adam).losses(6), 1e-4)
    assert "'step' in the state of CountingInPython" in run.step.explain()


def rotates(s, g, p):
    if "before" in s:
        p.sub_(s["m"] - s["before"])
    s["before"] = s.setdefault("m", mc.zeros(1))
    s["m"] = s["m"] + p.grad


def shares_its_start(s, g, p):
    if not s:
        s["m"] = s["v"] = mc.zeros(1)
    s["m"], s["v"] = s["m"] + 1, s["v"] + 100
    p.sub_(s["m"] + s["v"])


def keeps_a_history(s, g, p):
    s.setdefault("history", []).append(s.setdefault("m", mc.zeros(1)))
    s["m"] = s["m"] + p.grad
    p.sub_(sum(s["history"]))


def keeps_a_view(s, g, p):
    last, s["last"] = s.get("last", 1.0), p.detach()
    p.sub_(last)


def scales_the_rate(s, g, p):
    rate = g["lr"]
    rate *= 0.5
    p.sub_(rate)


def changes_the_rate(s, g, p):
    g["lr"] *= 0.5
    p.sub_(g["lr"])


def counts_in_its_group(s, g, p):
    g.setdefault("_count", [0])[0] += 1
    p.sub_(g["_count"][0])


@pytest.mark.filterwarnings("ignore:compile")
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mc.compile(f, train=True)])
@pytest.mark.parametrize(
    ("update", "want"),
    [
        (rotates, [-4, -4]),
        (shares_its_start, [-1515, -1515]),
        (keeps_a_history, [-20, -20]),
        (keeps_a_view, [1, 1]),
        (scales_the_rate, [-2.5, -2.5]),
        (changes_the_rate, [-682 / 1024, -341 / 1024]),
        (counts_in_its_group, [-25, -30]),
    ],
)
def test_a_step_means_what_it_does_in_python(update, want, wrap):
    class Own(optim.Optimizer):
        @mc.no_grad()
        def step(self):
            for p in (group := self.param_groups[0])["params"]:
                update(self.state[p], group, p)

    a, b = nn.Parameter(mc.zeros(1)), nn.Parameter(mc.zeros(1))
    optimizer = Own([a, b], {"lr": 1.0})

    @wrap
    def step():
        optimizer.zero_grad()
        (a + b).sum().backward()
        optimizer.step()

    for _ in range(5):
        step()
    assert ([a.item(), b.item()], type(optimizer.param_groups[0]["lr"])) == (want, float)


@pytest.mark.parametrize("kind", [np.float32, mc.asarray])
def test_a_rate_of_any_type_is_read_by_each_step(kind):
    found = []
    for run in Run(OwnAdam), Run(OwnAdam, compile=True):
        for step in range(5):
            run.optimizer.param_groups[0]["lr"] = kind(0.02 * step)
            loss = float(run.step(run.x))
        found.append(loss)
    assert found[1] == pytest.approx(found[0], 1e-5)


def test_a_closure_keeps_the_callers_autocast():
    w = leaf(values(3, 3))
    with mc.autocast():
        assert optim.Muon([w]).step(lambda: w @ w).dtype is mc.bfloat16


def test_a_change_to_the_dict_of_a_built_in_optimizers_state_gets_a_warning():
    optimizer = optim.AdamW([w := leaf(values(3))])
    optimizer.state[w]["exp_avg"] += 1
    with pytest.warns(UserWarning, match="does not see"):
        optimizer.state[w]["exp_avg"] = mc.zeros(3)
    assert optimizer.state[w]["exp_avg"].tolist() == [1, 1, 1]


def test_a_schedule_of_ones_own_saves_its_private_attributes():
    class Harmonic(optim.lr_scheduler.LRScheduler):
        _calls = 0

        def get_lr(self):
            self._calls += 1
            return [rate / self._calls for rate in self.base_lrs]

    first, second = (Harmonic(optim.SGD([leaf(values(3))], 1.0)) for _ in range(2))
    first.step()
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.get_last_lr() == [0.25]


def test_muon_gathers_each_matrix_once():
    w = nn.Parameter(dist.shard_tensor(values(10, 6), LINE, [S0]))
    w.grad, optimizer = mc.sin(w.detach()), optim.Muon([w])
    with mc.trace() as trace:
        optimizer.step()
    assert (kinds(trace), list(w.placements)) == (["all_gather"], [S0])


def test_bad_arguments_are_refused():
    with refused(ValueError, "Muon", "matrix"):
        optim.Muon([leaf(values(3))])
    with refused(ValueError, "Muon", "lr"):
        optim.Muon([leaf(values(3, 3))], lr=-1.0)
    with refused(ValueError, "StepLR", "step_size"):
        optim.lr_scheduler.StepLR(optim.SGD([leaf(values(3))], 0.1), 0)
