"""Runs BERT-base, compiled, on 2 ranks: python -m bench.pretrained.ours."""

import meshcast as mc
from meshcast import dist

from . import BERT, measure

if __name__ == "__main__":
    mc.set_num_threads(2 // dist.process_count())
    model = mc.models.Bert.from_pretrained(BERT)
    dist.parallelize(model, dist.ProcessMesh([0, 1], ["tp"]), model.tensor_parallel_plan())
    compiled = mc.compile(model)
    measure(lambda ids: compiled(ids).numpy(), dist.process_index() == 0)
