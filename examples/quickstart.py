"""Trains a character model twice, on one device and on a 2x2 mesh.

It shows that the losses agree, and what was converted and moved.
"""

from pydoc_data.topics import topics

import numpy as np

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F

VOCABULARY, CONTEXT, WIDTH, HIDDEN = 128, 8, 16, 128
BATCH = 127  # Shards need not be even.
STEPS, RATE = 200, 0.3

Weights = dict[str, mc.Tensor]


@mc.custom_op("row_scale", signature="bh,h->bh", split="bh")
def row_scale(x: mc.Tensor, gain: mc.Tensor) -> np.ndarray:
    """The kernel sees one rank's pieces, and may use NumPy."""
    return np.asarray(x.numpy() * gain.numpy())


@row_scale.register_backward
def _(grad: mc.Tensor, x: mc.Tensor, gain: mc.Tensor) -> tuple[mc.Tensor, mc.Tensor]:
    """The gradient sees whole tensors."""
    return row_scale(grad, gain), (grad * x).sum(axis=0)


def new_weights() -> Weights:
    mc.manual_seed(0)
    weights = {
        "table": mc.randn((VOCABULARY, WIDTH)),
        "up": mc.randn((CONTEXT * WIDTH, HIDDEN)) * 0.1,
        "gain": mc.ones(HIDDEN),
        "down": mc.randn((HIDDEN, VOCABULARY)) * 0.01,
        "bias": mc.zeros(VOCABULARY),
    }
    return {name: w.requires_grad_() for name, w in weights.items()}


def train_step(weights: Weights, ids: mc.Tensor, following: mc.Tensor) -> float:
    """This is written for one device, and never mentions a mesh."""
    h = F.embedding(ids, weights["table"]).reshape((BATCH, -1))
    h = row_scale(F.gelu(h @ weights["up"]), weights["gain"])
    loss = F.cross_entropy(h @ weights["down"] + weights["bias"], following)
    grads = mc.grad(loss, list(weights.values()))
    with mc.no_grad():
        for w, grad in zip(weights.values(), grads, strict=True):
            w -= RATE * grad
    return float(loss)


def main() -> None:
    manual = " ".join(" ".join(topics.values()).split())
    text = np.frombuffer(manual.encode("ascii", "ignore"), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    rng = np.random.default_rng(0)

    # Two weights and the batch are placed. The other weights stay dense.
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
    dense, sharded = new_weights(), new_weights()
    sharded["up"] = dist.shard_tensor(sharded["up"], mesh, {"tp": dist.Shard(1)})
    sharded["down"] = dist.shard_tensor(sharded["down"], mesh, {"tp": dist.Shard(0)})

    print("step   dense   2x2 mesh")
    for step in range(STEPS):
        batch = windows[rng.integers(len(windows), size=BATCH)]
        ids, following = mc.asarray(batch[:, :-1]), mc.asarray(batch[:, -1])
        want = train_step(dense, ids, following)
        with mc.trace() as trace:
            got = train_step(
                sharded, dist.shard_tensor(ids, mesh, {"dp": dist.Shard(0)}), following
            )
        np.testing.assert_allclose(got, want, rtol=1e-4)
        if step % 40 == 0 or step == STEPS - 1:
            print(f"{step:4}  {want:.4f}  {got:.4f}")
    print(f"\nAll {STEPS} losses agree. The last step on the mesh:\n{trace.summary()}")


if __name__ == "__main__":
    main()
