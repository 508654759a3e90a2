"""Every function of meshcast.h is called through C somewhere.

The audit has those that take tensors, and the C programs some more. The tours here have the
rest, and must give through C what they give through gopy's module.
"""

import json
import re
import warnings

import numpy as np

import meshcast as mc
import modelkit
from audit.c_abi import in_place_of_gopy
from audit.test_audit import ALL
from ckit import ROOT, ROW_SCALE, compile_library, prototypes
from meshcast import _api, _go, dist, nn

MESH = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])


def caches(folder):
    cache, x = _go.kv_cache_new_with(2, mc.float16), mc.ones((1, 1, 3, 2))
    _go.kv_cache_attend(cache, x, x, x, None)
    return [each.tolist() for each in _go.kv_cache_contents(cache)]


def checkpoints(folder):
    dist.save_state_dict({"x": mc.ones((2, 3)), "step": 4}, folder / "run")
    dist.load_state_dict({"step": 0}, folder / "run")
    mc.save({"a": mc.ones(9), "b": mc.ones(9)}, folder / "model", max_shard_bytes=40)
    path = bytes(folder / "run")
    outline = _go.checkpoint_outline(path)
    assert [each.text for each in outline.items[0].items] == ["2", "3"]
    texts = _go.checkpoint_inspect(path), _go.checkpoint_verify(path)
    return (
        outline,
        [re.sub("[0-9a-f]{16}", "", text) for text in texts],
        _go.checkpoint_merge(path, bytes(folder / "merged.safetensors"), ""),
        len(_go.model_files(bytes(folder / "model" / "model.safetensors.index.json"))),
    )


def compiling(folder):
    seen, compiled = [], _go.compiled_new()

    def call(work):
        state = _go.call_state_new(work.__name__, True, False)

        def body(inputs):
            seen.append(_go.step_is_capturing())
            _go.call_state_revise(state, work.__name__, "label")
            return [work(*inputs)]

        outcome = _go.compiled_call(compiled, _api.callback(body), state, [mc.ones(2)], [])
        return outcome.results[0].tolist(), outcome.label

    def replayable(x):
        _go.step_repeat(_api.callback(lambda _: seen.append("again") or []))
        _go.step_generator(7)
        return x * _go.step_input(_api.callback(lambda _: [mc.asarray(np.float32(len(seen)))]))

    def first(x):
        _go.step_once()
        return -x

    def refusing(x):
        _go.step_refuse("it says so")
        return -x

    results = [call(replayable), call(replayable), _go.compiled_op_counts(compiled), call(first)]
    _go.compiled_forget(compiled, "replayable")
    with warnings.catch_warnings(action="ignore"):
        results += [call(replayable), call(refusing), _go.compiled_explain(compiled)]
    return results, seen


def devices(folder):
    _go.device_check("cpu")
    before = _go.get_gpu_options()
    _go.set_tf32(True), _go.set_flash_attention(False)
    changed = _go.get_gpu_options()
    _go.set_tf32(before.tf32), _go.set_flash_attention(before.flash_attention)
    xla = _go.device_describe("xla_cpu"), _go.device_ordinals("xla_cpu")
    return changed, _go.devices(), xla, _go.count_programs()


def shapes_and_meshes(folder):
    return (
        (_go.broadcast_shapes([(2, 1), (3,)]), _go.can_cast(mc.int8, mc.int16)),
        (MESH.get_mesh_with_dim("tp", 1).process_ids, _go.mesh_ranks_here(MESH)),
    )


def plans(folder):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), mc.ones((4, 8))
    seen, cluster = [], dist.Cluster.preset("h100")

    def loss(x):
        seen.append(None)
        return model(x).mean()

    plan = dist.auto_plan(model, loss, x, mesh=MESH, cluster=cluster)
    plan.save(folder / "plan.json")
    loaded = dist.Plan.load(folder / "plan.json")
    others = _go.plan_refusal("why"), dist.Cluster.measure()
    return loaded.placements, loaded.summary(), plan.estimate.seconds, others


def models(folder):
    config = json.dumps(modelkit.LLAMA)
    mc.manual_seed(0)
    layers = nn.Linear(2, 3), nn.MoE(2, 3, 2, 1), nn.Embedding(2, 3), nn.LayerNorm(2)
    weights = [each.tolist() for layer in layers for each in layer.parameters()]
    listed = _go.model_weights("llama", config), _go.model_parameters("llama", config)
    rules = _go.model_plan("llama", True), _go.quantized_kind_of_tied_table("int4")
    return _go.model_config_read("llama", config), listed, rules, weights


def custom_ops(folder):
    double = mc.custom_op("double", signature="i -> i")(lambda x: np.asarray(x) * 2)
    [loaded] = _go.op_library_load(bytes(folder / "ops.so"))
    return double(mc.ones(2)).tolist(), loaded[1:]


def pipelines(folder):
    mc.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    pipe = dist.pipeline(model, dist.ProcessMesh([0, 1], ["pp"]), ["1"], microbatches=2)
    with mc.trace() as t:
        loss = pipe.step(lambda x: model(x).mean(), mc.ones((4, 2)))
    return loss.item(), sorted(action[:4] for action in t.schedule)


def runtime(folder):
    dist.barrier(), dist.ShardingStage1("dp", MESH)
    _go.empty_cache(), _go.reset_peak_memory(), _go.require_memory(1)
    before = _go.memory_stats().live_bytes, _go.rank_memory_stats(0).live_bytes
    held = mc.asarray(np.ones(4096), copy=True)
    after = _go.memory_stats().live_bytes, _go.rank_memory_stats(0).live_bytes
    assert min(np.subtract(after, before)) >= held.size * 8
    generator = _go.generator_new(2**64 - 1)
    _go.generator_skip(generator, 3)
    position = _go.generator_position(generator)
    _go.generator_seed(generator, 5)
    machine = _go.job_describe(), _go.num_threads(), _go.kernel_set()
    return position, _go.generator_position(generator), machine, _go.warmup_cosine(5, 2, 9, 0.1)


def scopes_and_traces(folder):
    with mc.no_grad(), mc.autocast(mc.bfloat16), mc.conversion_policy("warn"):
        settings = _go.scope_grad(), _go.scope_autocast(), _go.scope_policy(), _go.scope_device()
    with mc.trace() as t, mc.fusion(True):
        x = mc.ones(1 << 20)
        mc.exp(x), (x * 2 + 1).to_device("meta"), (x * 2 + 1).numpy()
        _go.admit_fallback("sort", "a library")
    ops = [each.op for each in (*t.ops, *t.fallbacks)]
    return settings, _go.scope_fusion(), ops, t.transfers, t.fused_groups, t.dropped_stores


TOURS = [
    *(caches, checkpoints, compiling, devices, shapes_and_meshes, plans, models, custom_ops),
    *(pipelines, runtime, scopes_and_traces),
]


def called_elsewhere():
    programs = [*ROOT.glob("tests/c/*"), *ROOT.glob("examples/c/*.c")]
    in_c = re.findall(r"\b(mc_\w+)\(", "".join(path.read_text() for path in programs))
    return {*in_c, *(name for case in ALL for name in case.covers)}


def test_every_function_is_called_through_c(tmp_path):
    compile_library(ROW_SCALE, tmp_path / "ops.so")
    expected = {tour.__name__: tour(tmp_path) for tour in TOURS}
    with in_place_of_gopy(prototypes().keys() - called_elsewhere()):
        assert {tour.__name__: tour(tmp_path) for tour in TOURS} == expected
