"""Many elements, shapes, ranks and layers give the right values in bounded memory."""

import resource
from pathlib import Path

import numpy as np
import pytest

import meshcast as mc
from isolated import isolated
from meshcast import dist, nn

S0, S1 = dist.Shard(0), dist.Shard(1)


def mesh_of(*shape):
    return dist.ProcessMesh(np.arange(np.prod(shape)).reshape(shape))


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


@isolated
def test_flattening_forty_million_sharded_elements_fits_in_little_memory():
    limit = memory("VmSize") + (1500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    x = mc.arange(40_000_000, dtype=mc.int32).reshape(20_000_000, 2)
    with mc.trace() as trace:
        flat = dist.shard_tensor(x, mesh_of(2), [S1]).reshape(-1)
    assert [(c.kind, c.nbytes) for c in trace.collectives] == [("all_to_all", 40_000_000)]
    assert np.array_equal(flat.numpy(), np.arange(40_000_000, dtype=np.int32))


@isolated
def test_distinct_shapes_on_many_ranks_keep_bounded_memory():
    mesh, before = mesh_of(8, 8, 8), memory("VmRSS")
    for n in range(1, 1001):
        x = dist.shard_tensor(mc.ones((n, 3)), mesh, [S0, S0, S1]) + 1
        assert x.shape == (n, 3)
    assert memory("VmRSS") < before + (100 << 20)
    assert 1 << 20 < mc.memory_stats()["cached_bytes"] <= 24 << 20
    mc.empty_cache()
    assert mc.memory_stats()["cached_bytes"] == 0
    assert memory("VmRSS") < before + (24 << 20)
    assert x.sum().item() == 6000


def test_empty_cache_unloads_a_devices_programs():
    x = mc.arange(6.0, device="xla_cpu")
    mc.empty_cache()
    assert (x * x).sum().item() == 55
    assert mc.memory_stats()["cached_bytes"] > 1 << 20
    pending = x + 1
    mc.empty_cache()
    assert mc.memory_stats()["cached_bytes"] == 0
    assert (pending.tolist(), (x * x).sum().item()) == ([1, 2, 3, 4, 5, 6], 55)


@pytest.mark.parametrize("device", ["cpu", "xla_cpu"])
@pytest.mark.parametrize(("before", "after"), [((30, 2), (60,)), ((11, 7), (7, 11))])
def test_a_reshape_interleaves_the_ranks_elements(device, before, after):
    want = np.arange(np.prod(before), dtype=np.float32)
    x = mc.asarray(want.reshape(before), device=device)
    with mc.trace() as trace:
        y = dist.shard_tensor(x, mesh_of(2), [S1]).reshape(after)
    assert [c.kind for c in trace.collectives] == ["all_to_all"]
    np.testing.assert_array_equal(y.numpy(), want.reshape(after))


def test_every_other_element_on_thousands_of_ranks():
    x = dist.shard_tensor(mc.arange(120), mesh_of(8, 8, 8, 8), [S0] * 4)
    with mc.trace() as trace:
        y = x[1::2]
    assert [(c.kind, c.nbytes) for c in trace.collectives] == [("all_to_all", 8)]
    assert y.tolist() == list(range(1, 120, 2))


def trained(stage, mesh, device="cpu", compiled=False):
    """Returns the parameters after three steps, and the last step's collectives."""
    mc.manual_seed(0)
    with mc.default_device(device):
        model = nn.Sequential(nn.Linear(5, 50), nn.Tanh(), nn.Linear(50, 3))
        x = mc.randn((45, 5))
        model.scale = nn.Parameter(mc.ones(()))
    optimizer = mc.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if mesh is not None:
        optimizer = dist.shard_optimizer(optimizer, stage("d0", mesh))
        x = dist.shard_tensor(x, mesh, [S0] + [dist.Replicate()] * (mesh.ndim - 1))

    def step(x):
        optimizer.zero_grad()
        (model(x) * model.scale).square().mean().backward()
        optimizer.step()

    step = mc.compile(step, train=True, strict=True) if compiled else step
    for _ in range(3):
        with mc.trace() as trace:
            step(x)
    return list(model.parameters()), [(c.kind, c.mesh_dim, c.nbytes) for c in trace.collectives]


@pytest.mark.parametrize("stage", [dist.ShardingStage1, dist.ShardingStage2, dist.ShardingStage3])
@pytest.mark.parametrize(("shape", "compiled"), [((40,), False), ((20, 2), False), ((40,), True)])
def test_a_small_model_on_many_ranks_trains_as_dense_with_the_planned_collectives(
    stage, shape, compiled
):
    got, collectives = trained(stage, mesh_of(*shape), compiled=compiled)
    for p, want in zip(got, trained(None, None)[0], strict=True):
        np.testing.assert_allclose(p.numpy(), want.numpy(), rtol=1e-5, atol=1e-6)
    assert collectives == trained(stage, mesh_of(*shape), "meta", compiled)[1]
    assert [kind for kind, *_ in collectives].count("reduce_scatter") == 1


def test_a_plan_may_name_each_layer_by_a_prefix_of_anothers_name():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(12)))
    columns, rows = dist.ColWiseParallel(), dist.RowWiseParallel()
    dist.parallelize(model, mesh_of(2), {"1.0": columns, "1[01].*": rows, "2.*": rows}, "d0")
    placed = {i: layer[0].weight.placements for i, layer in enumerate(model)}
    assert {i: p[0] for i, p in placed.items() if p} == {1: S0, 2: S1, 10: S1, 11: S1}
    with pytest.raises(ValueError, match="not a valid glob"):
        dist.parallelize(model, mesh_of(2), {"x[": rows}, "d0")
