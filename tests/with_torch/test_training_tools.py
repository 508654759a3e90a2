"""Schedules, Muon and autocast against PyTorch's."""

import copy

import numpy as np
import pytest
import torch

import meshcast as mc
from pykit import values

SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 0.9**n, lambda n: 1 / (n + 1)]),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "linear": lambda s, o: s.LinearLR(o, 0.2, 0.9, 6),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 5, 0.01),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1.0, 3), s.CosineAnnealingLR(o, 6), s.StepLR(o, 2)], [3, 9]
    ),
}


def scheduled(side, make):
    a, b = (side.zeros(1).requires_grad_() for _ in "ab")
    optimizer = side.optim.SGD([{"params": [a]}, {"params": [b], "lr": 0.3}], lr=0.1)
    return make(side.optim.lr_scheduler, optimizer)


def rates(schedule, steps):
    seen = []
    for _ in range(steps):
        seen.append([group["lr"] for group in schedule.optimizer.param_groups])
        assert schedule.get_last_lr() == seen[-1]
        schedule.optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_schedule_gives_the_same_rates_even_if_it_is_resumed(make):
    first, resumed = scheduled(mc, make), scheduled(mc, make)
    got = rates(first, 4)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    want = rates(scheduled(torch, make), 16)
    np.testing.assert_allclose(got + rates(resumed, 12), want, 1e-12, 1e-15)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon(shape, options):
    moves = []
    for side in mc, torch:
        w = side.asarray(values(*shape)).requires_grad_()
        optimizer = side.optim.Muon([w], lr=0.02, **options)
        for step in range(4):
            w.grad = side.asarray(values(*shape, seed=step + 1))
            optimizer.step()
        moves.append(w.detach().numpy() - values(*shape))
    # The iteration runs in bfloat16.
    assert np.linalg.norm(moves[0] - moves[1]) < 0.03 * np.linalg.norm(moves[1])


def gpt_losses(side, autocast, wrap=lambda step: step):
    nn, F = side.nn, side.nn.functional
    parts = {"table": nn.Embedding(50, 32), "norm": nn.LayerNorm(32), "head": nn.Linear(32, 50)}
    parts |= {name: nn.Linear(32, 32) for name in ("q", "k", "v", "up", "down")}
    m = nn.ModuleDict(parts)
    with side.no_grad():
        for i, p in enumerate(m.parameters()):
            p.copy_(side.asarray(values(*p.shape, seed=i) * 0.2))
    optimizer = side.optim.AdamW(m.parameters(), 3e-3)

    @wrap
    def step(ids, targets):
        optimizer.zero_grad()
        with autocast:
            x = m["table"](ids)
            q, k, v = (m[name](m["norm"](x))[:, None] for name in "qkv")
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
            x = x + m["down"](F.gelu(m["up"](x)))
            loss = F.cross_entropy(m["head"](x).reshape((-1, 50)), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    ids = np.random.default_rng(0).zipf(1.3, (12, 4, 17)) % 50
    return [
        float(step(side.asarray(b[:, :-1].copy()), side.asarray(b[:, 1:].ravel()))) for b in ids
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mc.compile(f, train=True, strict=True)])
def test_autocast_follows_its_losses(wrap):
    got = gpt_losses(mc, mc.autocast(), wrap)
    np.testing.assert_allclose(got, gpt_losses(torch, torch.autocast("cpu")), rtol=1e-3)
    assert got != gpt_losses(mc, mc.autocast(enabled=False), wrap)
