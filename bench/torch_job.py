"""One side of the suite torch_models: ``python -m bench.torch_job SIDE WORK [RANK STORE]``."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS, BATCH, LENGTH = 3, 4, 128
PROMPT, NEW_TOKENS = 8, 32
# The weights in products: those of 30 layers, and the head's.
WEIGHTS = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536) + 49152 * 576
STEP_FLOPS = 6 * BATCH * LENGTH * (WEIGHTS + 30 * 576 * LENGTH)


def timed(work: Callable[[], Any], rounds: int) -> tuple[float, list[Any]]:
    """Returns the best time after the first call, and every call's result."""
    results, times = [], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        results.append(work())
        times.append(time.perf_counter() - start)
    return min(times[1:]), results


def with_dtensor(model: Any, rank: str, store: str) -> Callable[[], Any]:
    """Applies the same plan as ours, and returns the block in which the loss is parallel too."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=int(rank), world_size=RANKS
    )
    styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    own = model.config.base_model_tp_plan
    plan = {f"model.{name}": styles[style]() for name, style in own.items() if style in styles}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    model.lm_head.weight = model.model.embed_tokens.weight
    return parallel.loss_parallel


def with_inductor(model: Any, work: str) -> Callable[..., Any]:
    """Applies torch.compile as transformers advises, and returns how to generate."""
    if work == "token":
        model.forward = torch.compile(model.forward)
        longest = PROMPT + 1 + NEW_TOKENS
        cache = transformers.StaticCache(model.config, max_cache_len=longest)

        def generate(*args: Any, **options: Any) -> Any:
            cache.reset()
            return model.generate(*args, past_key_values=cache, **options)

        return generate
    # The layers share one program.
    for layer in model.model.layers:
        layer.compile()
    if work == "dense":
        model.loss_function = torch.compile(model.loss_function)
    else:
        # A compiled layer fails in backward if its input is a collective that is still under way.
        model.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows.clone())
    return model.generate


def training(model: Any, is_compiled: bool, block: Callable[[], Any]) -> dict[str, Any]:
    # PyTorch's fused update cannot mix DTensors and plain tensors in one group.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=1e-5, fused=True)
    ids = torch.randint(1000, 9000, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))

    def step(ids: torch.Tensor) -> Any:
        optimizer.zero_grad()
        with block():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        return loss

    if is_compiled:
        import meshcast.torch as mct

        step = mct.compile(step, train=True, strict=True)
    model.train()
    seconds, losses = timed(lambda: step(ids).item(), 3)
    return {"seconds": seconds, "results": losses}


def decoding(generate: Callable[..., Any]) -> dict[str, Any]:
    ids = torch.arange(1000, 1000 + PROMPT)[None]

    def run(count: int) -> Any:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()

    (short, _), (long, tokens) = (timed(lambda n=n: run(n), 3) for n in (1, 1 + NEW_TOKENS))
    return {"seconds": (long - short) / NEW_TOKENS, "results": tokens[-1]}


def main() -> None:
    side, work, *place = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    torch.set_num_threads(1 if work == "parallel" else 2)
    block, generate = contextlib.nullcontext, model.generate
    if side.endswith("peer"):
        if work == "parallel":
            block = with_dtensor(model, *place)
        if side == "compiled_peer":
            generate = with_inductor(model, work)
    else:
        import meshcast as mc
        import meshcast.torch as mct

        mesh = mc.dist.ProcessMesh(list(range(RANKS)), ["tp"]) if work == "parallel" else None
        mc.set_num_threads(torch.get_num_threads())
        mct.parallelize(model, mesh)
        generate = mct.compile(model).generate if side == "compiled" else generate
    found = decoding(generate) if work == "token" else training(model, side == "compiled", block)
    os.write(1, f"{json.dumps(found)}\n".encode())


if __name__ == "__main__":
    main()
