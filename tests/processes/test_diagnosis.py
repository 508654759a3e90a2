"""A job says who went wrong. Line 1 of each script is the prelude, and line 2 is SETUP."""

import textwrap

import pytest

from mpikit import run_script

SETUP = (
    "import signal, threading, time; mesh = ProcessMesh(list(range(count))); "
    "x = dist.shard_tensor(np.arange(12.0), mesh, [Shard(0)])\n"
)


def run(folder, source, processes=2, **options):
    return run_script(folder, SETUP + textwrap.dedent(source).lstrip("\n"), processes, **options)


MISTAKES = """
y = dist.shard_tensor(-np.arange(12.0), mesh, [Shard(0)])
def dense():
    mixed = x * mc.asarray([me + 1.0], dtype=mc.float64)  # dense
    (mixed + y).sum()  # dense sum
def placed():
    dist.shard_tensor(np.full(4, me // 2), mesh, [Shard(0)]).numpy()  # placed
def scalar():
    shifted = x + me  # scalar
    (shifted * 2).numpy()
def seed():
    F.dropout(x, 0.5, generator=mc.Generator(me)).numpy()  # seed
def tensors():
    (y if me else x).numpy()  # tensors
def ops():
    (mc.subtract if me else mc.add)(x, y).numpy()
def lines():
    if me:
        x.numpy()  # line a
    else:
        x.numpy()  # line b
def shapes():
    dist.shard_tensor(np.ones(12 + me), mesh, [Shard(0)]).numpy()
def dtypes():
    x.astype(mc.int64 if me else mc.float32).numpy()
def only_one_gathers():
    if me == 0:
        x.numpy()  # lone gather
    else:
        dist.barrier()  # lone barrier
def written():
    w = mc.ones((2048,), dtype=mc.float64)
    z = dist.shard_tensor(np.ones(2048), mesh, [Shard(0)])
    (z * w).sum()
    w[7] = me
    (z * w).sum()  # written
def train(stage=None, lr=0.1, limit=1.0, steps=1, moment=0.0):
    ws = [dist.shard_tensor(np.ones(12), mesh, [Replicate()], requires_grad=True) for _ in "ab"]
    optimizer = dist.shard_optimizer(mc.optim.Adam(ws, lr=lr), stage and stage("d0", mesh))
    optimizer.state[ws[0]]["step"].fill_(1)
    optimizer.state[ws[0]]["exp_avg"].fill_(moment)
    (ws[0] * ws[1] * x).sum().backward()
    mc.nn.utils.clip_grad_norm_(ws, limit)
    for _ in range(steps):
        optimizer.step()  # step
    (ws[0] * x).sum()
def rate():
    train(lr=0.1 + me)
def sharded_rate():
    train(dist.ShardingStage1, lr=0.1 + me)
def clip():
    train(dist.ShardingStage3, limit=1 + me)
def skipped_step():
    train(steps=me % 2)
def skipped_dense_step():
    w = mc.nn.Parameter(np.full(12, 2.0))
    optimizer, w.grad = mc.optim.SGD([w]), np.ones(12)
    for _ in range(1 + me % 2):
        optimizer.step()
    (w * x).sum()
def moments():
    train(dist.ShardingStage1, moment=me)
for mistake in (dense, placed, scalar, seed, tensors, ops, lines, shapes, dtypes,
                only_one_gathers, written, rate, sharded_rate, clip, skipped_step, moments,
                skipped_dense_step):
    try:
        mistake()
    except mc.DistributedError as error:
        say(mistake.__name__, repr(str(error)))
    assert x.sum().item() == 66
"""


def at(comment):
    """Returns the place of the line of MISTAKES that ends with a comment."""
    lines = MISTAKES.lstrip("\n").splitlines()
    return f"script.py:{3 + next(i for i, line in enumerate(lines) if line.endswith(comment))}"


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    return run(tmp_path_factory.mktemp("mistakes"), MISTAKES, 3).succeeded()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("dense", ["process 2: the dense argument", "multiply", at("dense"), at("dense sum")]),
        ("placed", ["processes 0 and 1: the dense argument data of shard_tensor", at("placed")]),
        ("scalar", ["process 1: add at", at("scalar")]),
        ("seed", ["process 1: dropout at", at("seed")]),
        ("tensors", ["process 0: ", "processes 1 and 2: ", at("tensors"), "script.py:3"]),
        ("ops", ["process 0: add", "processes 1 and 2: subtract"]),
        ("lines", ["different collectives", at("line a"), at("line b")]),
        ("shapes", ["process 0: ", "(12,)", "process 2: ", "(14,)"]),
        ("dtypes", ["float32", "int64"]),
        ("only_one_gathers", ["all_gather", at("lone gather"), "barrier", at("lone barrier")]),
        ("written", ["the dense argument", at("written")]),
        ("rate", ["process 1: the dense argument options of Adam.step at", at("# step")]),
        ("sharded_rate", ["process 1: the dense argument options of Adam.step at", at("# step")]),
        ("clip", ["different data", "process 1: the dense argument scale of clip_grad_norm_ at"]),
        ("skipped_step", ["different collectives", "process 1: Adam.step at", at("# step")]),
        ("skipped_dense_step", ["0 and 2: the result of call 1 of SGD.step", "call 2 of SGD.step"]),
        ("moments", ["different data", "process 1: "]),
    ],
)
def test_every_process_raises_and_the_job_goes_on(messages, mistake, words):
    raised = [line for line in messages if line.startswith(mistake + " ")]
    assert len(raised) == 3, messages
    assert all(word in line for word in words for line in raised), raised


def test_what_one_process_does_alone_raises_no_alarm(tmp_path):
    source = """
        w = mc.ones((12,), dtype=mc.float64, requires_grad=True)
        for step in range(3):
            loss = (x * w).sum()
            loss.backward()
            if me == 0:
                (loss * np.random.rand() + mc.asarray(time.time())).item()
                repr(x * np.random.rand(12) + step), w.grad.tolist(), x.local_shards()
        if me:
            dist.barrier()
        else:
            dist.barrier()
        same = np.arange(24.0).reshape(12, 2)
        say((x @ mc.asarray(np.asfortranarray(same) if me else same, copy=False)).sum().item())
    """
    assert run(tmp_path, source).succeeded() == ["2090.0"] * 2


def test_reading_an_optimizers_state_in_one_process_raises_no_alarm(tmp_path):
    source = """
        model = mc.nn.Linear(12, 1).to(mc.bfloat16)
        optimizer = mc.optim.Adam(model.parameters())
        if me == 0:
            optimizer.state_dict()
        dist.shard_layer(model, mesh)
        for _ in range(3):
            model(x.astype(mc.bfloat16)).sum().backward()
            optimizer.step()
        say("done")
    """
    assert run(tmp_path, source).succeeded() == ["done"] * 2


def test_checks_can_be_turned_off_but_shapes_are_still_compared(tmp_path):
    source = """
        say((x * (me + 1)).sum().item())
        dist.shard_tensor(np.ones(12 + me), mesh, [Shard(0)]).numpy()
    """
    run(tmp_path, source, MESHCAST_CHECKS="0").failed("117.0", "(13,)")


def test_an_error_in_one_shard_reaches_the_others(tmp_path):
    source = """
        table = mc.ones((4, 2))
        for ids in [0, 1, 9], [9, 9, 9], [9, 1, 9], [0, 1, 2]:
            ids = dist.shard_tensor(np.array(ids), mesh, [Shard(0)])
            try:
                say(F.embedding(ids, table).sum().item())
            except IndexError as error:
                say("told" if "failed in embedding at" in str(error) else "own")
    """
    lines = run(tmp_path, source, 3).succeeded()
    assert lines == ["6.0"] * 3 + ["own"] * 6 + ["told"] * 3


def test_a_stopped_process_is_named_within_the_timeout(tmp_path):
    source = """
        dist.barrier()
        dist.set_timeout(2)
        if me == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        x.sum()
    """
    words = ["process 2 did not arrive within the timeout of 2s", "process 2: no answer"]
    run(tmp_path, source, 3).failed(*words, "script.py:7")


def test_a_mismatch_across_groups_shows_at_the_timeout(tmp_path):
    source = """
        pairs = [dist.shard_tensor(np.ones(4), ProcessMesh([r, (r + 1) % 3]), [Shard(0)]) for r in range(3)]
        dist.barrier()
        dist.set_timeout(2)
        pairs[me].sum()
    """  # noqa: E501
    words = ["waited for each other", "mesh [0, 1]", "mesh [1, 2]", "mesh [2, 0]"]
    run(tmp_path, source, 3).failed(*words)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise KeyError('lost')", ["KeyError: 'lost'", "process 1 exited with status 1"]),
        ("sys.exit(0)", ["process 1 exited early", "all_reduce", "script.py:5"]),
        ("sys.exit(3)", ["process 1 exited with status 3"]),
        ("os._exit(0)", ["process 1 exited early"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["ignal 9"]),
    ],
)
def test_a_process_that_ends_early_ends_the_job(tmp_path, ending, words):
    run(tmp_path, f"if me == 1:\n    {ending}\nx.sum()\n").failed(*words)


def test_an_exception_ends_the_job_while_others_are_busy(tmp_path):
    run(tmp_path, "assert me == 0, 'oops'\ntime.sleep(1000)\n").failed("oops")


def test_a_wait_lets_threads_run_and_ctrl_c_ends_it(tmp_path):
    source = """
        if me == 0:
            threading.Timer(0.3, lambda: os.kill(os.getpid(), signal.SIGINT)).start()
            try:
                x.sum()
            except KeyboardInterrupt:
                say("interrupted")
                open("done", "w").close()
        while not os.path.exists("done"):
            time.sleep(0.01)
        dist.barrier()
    """
    run(tmp_path, source).failed("interrupted\n", "process 0 was interrupted")
