"""Timelines, drawings, and which thread a setting belongs to."""

import json
import re
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from pykit import GRID, GRID_LAYOUTS, S0, S1, P, R, leaf, on_line, refused, values


def test_the_timeline_has_real_times_that_nest(tmp_path):
    @mc.custom_op('slow "op"\n')
    def slow(x):
        time.sleep(0.01)
        return x * 2

    x = on_line(values(4))
    with mc.trace() as t:
        start = time.perf_counter()
        slow(x + values(4))
        elapsed = (time.perf_counter() - start) * 1e6
    path = tmp_path / "caf\udce9.json"
    t.save(path)
    events = json.loads(path.read_text())["traceEvents"]
    assert all({"name", "ph", "ts", "pid", "tid"} <= set(event) for event in events)
    named = {event["name"]: event for event in events}
    outer = named['slow "op"\n']
    assert outer["ph"] == "X"
    assert 10_000 <= outer["dur"] <= elapsed
    for inside, around in [
        ("multiply", outer),
        ("all_gather", outer),
        ("convert x2", named["add"]),
    ]:
        assert around["ts"] <= named[inside]["ts"] <= around["ts"] + around["dur"]
    assert named["all_gather"]["args"]["nbytes"] == 16
    assert named["add"]["args"]["site"] == t.conversions[0].site


def test_deferred_work_has_a_bar_of_its_own(tmp_path):
    x = mc.ones(1 << 20)
    with mc.fusion(True), mc.trace() as t:
        kept = mc.exp(x + 1)
    t.save(tmp_path / "t.json")
    named = {e["name"]: e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    assert named["deferred add, exp"]["ts"] >= named["exp"]["ts"] + named["exp"]["dur"]
    assert kept.shape == x.shape


def test_save_refuses_bad_paths(tmp_path):
    with refused(OSError, "save", "missing"):
        mc.trace().save(tmp_path / "missing" / "t.json")
    with refused(TypeError, "save", "path"):
        mc.trace().save(1)
    with refused(ValueError, "save", "path"):
        mc.trace().save("a\0b")


def test_settings_belong_to_the_calling_thread():
    x, w = on_line(values(4)), leaf(values(4))
    with ThreadPoolExecutor(1) as other:
        with mc.no_grad(), mc.conversion_policy("error"), mc.trace() as t:
            assert other.submit(mc.multiply, x, w).result().requires_grad
            assert not (w * 2).requires_grad
            with pytest.raises(mc.ConversionError):
                x * w
        assert not t.conversions

        settings = [mc.no_grad(), mc.conversion_policy("error")]
        for setting in settings:
            other.submit(setting.__enter__).result()
        assert (x * w).requires_grad
        assert not other.submit(mc.is_grad_enabled).result()
        assert isinstance(other.submit(mc.multiply, x, w).exception(), mc.ConversionError)
        for setting in settings:
            other.submit(setting.__exit__).result()


@pytest.fixture
def notebook(monkeypatch):
    """Stands in for a kernel, and returns a function that gives the parsed HTML of a drawing."""
    shown = []
    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=None),
        display=types.SimpleNamespace(display=lambda bundle, raw: shown.append(bundle)),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    return lambda x: dist.visualize(x) or ElementTree.fromstring(shown.pop()["text/html"])


def block(heading):
    parts = heading.strip("[]").split(", ")
    return tuple(slice(*(int(n) if n else None for n in part.split(":"))) for part in parts)


@pytest.mark.parametrize("layout", [*(p for p in GRID_LAYOUTS if P not in p), [dist.Shard(2), S1]])
def test_each_cell_names_the_ranks_that_hold_its_block(notebook, layout):
    data = values(5, 3, 2)
    x = dist.shard_tensor(data, GRID, layout)
    shards = {rank: piece.numpy() for rank, piece in x.local_shards().items() if piece.size}
    header, *rows = ([cell.text for cell in row] for row in notebook(x).iter("tr"))
    for heading, *cells in rows:
        for column, cell in zip(header[1:], cells, strict=True):
            for rank in re.findall(r"\d+", cell):
                assert np.array_equal(shards.pop(int(rank)), data[block(heading)][block(column)])
    assert not shards


def test_names_stay_text(notebook):
    name = "<script>&"
    page = notebook(dist.shard_tensor(values(2), dist.ProcessMesh([0, 1], [name]), [P]))
    assert page.find(".//script") is None
    assert "".join(page.itertext()).count(name) == 2


def test_the_terminal_drawing_notes_what_a_table_cannot_show(capsys):
    wide = dist.ProcessMesh(list(range(40)), ["a\x1b"])
    with mc.trace() as t:
        for x, note in [
            (dist.shard_tensor(values(1), GRID, [S0, R]), "empty on ranks 2, 3"),
            (dist.shard_tensor(values(4), GRID, [R, P]), 'along "tp", each rank holds an addend'),
            (dist.shard_tensor(values(40), wide, [S0]), "only the first 16 blocks"),
            (dist.shard_tensor(values(), wide, [R]), "7 and 32 more"),
            (mc.ones(2), "dense"),
        ]:
            dist.visualize(x)
            text = capsys.readouterr().out
            assert note in text
            assert "\x1b" not in text
    assert not t.collectives
    with refused(TypeError, "visualize", "x"):
        dist.visualize([1])


def test_a_trace_has_each_ops_placements(tmp_path):
    x = on_line(values(5, 4), S1)
    with mc.trace() as t:
        mc.exp(x @ values(4, 3))
        mc.ones(2) + 1
    got = [
        (op.op, *([of.placements for of in part] for part in (op.inputs, op.planned, op.outputs)))
        for op in t.ops
    ]
    assert got[:2] == [
        ("matmul", [[S1], None], [[S1], [S0]], [[P]]),
        ("exp", [[P]], [[R]], [[R]]),
    ]
    assert (got[-1][0], t.ops[-1].outputs) == ("add", [(None, None)])
    assert t.ops[0].outputs[0].mesh == x.process_mesh
    assert t.ops[0].site.startswith(__file__)
    t.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    [product] = [event["args"] for event in events if event["name"] == "matmul"]
    assert (product["inputs"], product["outputs"]) == (["[Shard(1)]", "dense"], ["[Partial()]"])


@pytest.mark.parametrize(
    ("ranks", "placement", "kind"),
    [
        ([0], R, "broadcast"),
        ([5], R, "broadcast"),
        ([0], S0, "send_recv"),
        ([4, 5], R, "send_recv"),
    ],
)
def test_one_rank_broadcasts_to_replicas(ranks, placement, kind):
    x = dist.shard_tensor(values(6), dist.ProcessMesh(ranks), [R])
    with mc.trace() as t:
        moved = dist.reshard(x, dist.ProcessMesh([0, 1, 2]), [placement])
    assert [(c.kind, c.nbytes) for c in t.collectives] == [(kind, 24)]
    assert moved.tolist() == values(6).tolist()
