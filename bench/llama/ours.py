"""python -m bench.llama.ours TASK FOLDER KIND ARGUMENT"""

import sys
import time
from pathlib import Path

import meshcast as mc
from meshcast import dist
from meshcast.models import Llama

from ..memory import resident_bytes
from . import quality, report, speeds, token_time

OPTIONS = {
    "float32": {},
    "bfloat16": {"dtype": mc.bfloat16},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def main(task: str, folder: str, kind: str, argument: str) -> None:
    count = dist.process_count()
    mc.set_num_threads(1 if task == "one thread" else 2)
    mesh, start = dist.ProcessMesh(list(range(count))) if count > 1 else None, time.perf_counter()
    model = Llama.from_pretrained(folder, mesh=mesh, **OPTIONS[kind])
    figures = {"load": time.perf_counter() - start, "peak": resident_bytes("VmHWM")}
    mc.empty_cache()
    figures |= {"kept": resident_bytes(), "weights": mc.memory_stats()["live_bytes"]}
    if task == "quality":
        with mc.no_grad():
            figures |= quality(
                lambda row: model(row[None])[0].astype(mc.float32).numpy(), Path(argument)
            )
    elif task != "load":
        measure = token_time if task == "one thread" else speeds
        figures |= measure(lambda ids, new: model.generate(ids, new).numpy(), int(argument))
    if dist.process_index() == 0:
        report(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
