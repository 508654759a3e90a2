"""Sums of 16-bit floats between processes."""

import pytest

from mpikit import run_script

SUMS = """
mesh = ProcessMesh([0, 1, 2, 3], ["x"])
column = mc.asarray([[40000], [40000], [40000], [0], [-40000], [0], [-40000], [-39968]], mc.float16)
x = dist.shard_tensor(column, mesh, [Shard(0)])
for width in 1, 9000:
    ones = mc.ones((8, width), dtype=mc.float16)
    for placement in Replicate(), Shard(1):
        assert (dist.reshard(x.T @ ones, mesh, [placement]).numpy() == 32).all()
    for stage in dist.ShardingStage1, dist.ShardingStage3:
        w = mc.nn.Parameter(mc.zeros((1, width), dtype=mc.float16))
        optimizer = dist.shard_optimizer(mc.optim.SGD([w], lr=1), stage("x", mesh))
        with optimizer.no_sync():
            (x @ w).backward(ones)
        (x @ w).backward(ones)
        optimizer.step()
        assert (w.numpy() == -64).all()
say("done")
"""


@pytest.mark.parametrize("processes", [2, 4])
def test_addends_cross_between_processes_in_float32(tmp_path, processes):
    ranks = str(4 // processes)
    job = run_script(tmp_path, SUMS, processes, MESHCAST_RANKS_PER_PROCESS=ranks)
    assert job.succeeded() == ["done"] * processes
