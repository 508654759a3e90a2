"""States to save, and a reader of checkpoints that follows docs/checkpoint-format.md and no Go."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from train_gpt import TENSOR_PLAN, train_step

import meshcast as mc
import trainkit
from meshcast import dist

INDEX = "meshcast-index.json"
# Arguments of trainkit.build. The meshes have 2, 3 and 2x2 ranks.
RUNS = {
    "dense": {},
    "2": {"shape": (2, 1), "stage": 1, "bucket_mb": 0.004},
    "3": {"shape": (3, 1), "stage": 3, "tensor_fusion": False},
    "2x2": {"shape": (2, 2), "plan": TENSOR_PLAN, "stage": 1, "balanced_save_load": False},
}


class Run:
    """A training run with dropout, whose whole state is in ``state``."""

    def __init__(self, layout):
        model, optimizer, self.batches = trainkit.build(**RUNS[layout])
        schedule = mc.optim.WarmupCosineLR(optimizer, 2, 10)
        self.state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}

    def train(self, steps):
        state, losses = self.state, []
        for batch in self.batches[state["step"] :][:steps]:
            losses.append(train_step(state["model"], state["optimizer"], *batch))
            state["schedule"].step()
            state["step"] += 1
        return losses

    def values(self):
        """Returns every tensor's global value, by the name that a checkpoint gives it."""
        model, moments = self.state["model"], self.state["optimizer"].state
        tensors = {f"model.{name}": t for name, t in model.state_dict().items()}
        for name, parameter in model.named_parameters():
            tensors |= {
                f"optimizer.state.model.{name}.{k}": t for k, t in moments[parameter].items()
            }
        return {name: t.numpy().copy() for name, t in tensors.items()}


def assert_same(got, want):
    """Compares two dicts of arrays or tensors, bit for bit."""
    assert sorted(got) == sorted(want)
    for name in want:
        mine, array = np.asarray(got[name]), np.asarray(want[name])
        assert (mine.dtype, mine.shape) == (array.dtype, array.shape), name
        assert mine.tobytes() == array.tobytes(), name


def staged(x):
    """Returns the bytes of x that the host holds while it saves x: one shard, if on a device."""
    largest = max(shard.size for shard in x.local_shards().values())
    return 0 if x.device == "cpu" else largest * x.dtype.itemsize


def line(ranks):
    return dist.ProcessMesh(list(range(ranks)), ["dp"])


def rank_files(folder):
    return sorted(Path(folder).glob("rank-*.safetensors"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def read_index(folder):
    return json.loads((Path(folder) / INDEX).read_text())


def assemble(folder):
    """Returns the stored tensors, put together with the official safetensors package."""
    index, tensors = read_index(folder), {}
    files = {name: load_file(Path(folder) / name) for name in index["files"]}
    for name, stored in index["tensors"].items():
        for chunk in stored["chunks"]:
            data = files[chunk["file"]][chunk["entry"]]
            box = tuple(
                slice(at, at + n) for at, n in zip(chunk["corner"], data.shape, strict=True)
            )
            tensors.setdefault(name, np.zeros(stored["shape"], data.dtype))[box] = data
    return tensors


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return f"{crc ^ 0xFFFFFFFF:08x}"


def _bencode(value):
    if isinstance(value, dict):
        return b"d" + b"".join(_bencode(k) + _bencode(value[k]) for k in sorted(value)) + b"e"
    if isinstance(value, list):
        return b"l" + b"".join(map(_bencode, value)) + b"e"
    if isinstance(value, str):
        return b"%d:%s" % (len(value.encode()), value.encode())
    return b"i%de" % value


def index_checksum(index):
    return crc32c(_bencode({key: value for key, value in index.items() if key != "checksum"}))


def write_index(folder, index):
    """Writes an index with a checksum that matches it."""
    (Path(folder) / INDEX).write_text(json.dumps(index | {"checksum": index_checksum(index)}))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])
