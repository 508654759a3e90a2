"""Fails if calls into the extension lose or gain references to the objects that all code shares.

Python 3.11 counts those. Later ones do not, and there this shows only that the calls run.
"""

import contextlib
import gc
import operator
import sys

import numpy as np

import meshcast as mc
from meshcast import dist

SHARED = None, NotImplemented, True, False, Ellipsis, (), 0, 1, ""
MESH = dist.ProcessMesh([0, 1])


def use_the_extension(x):
    with mc.no_grad():
        y = x + 1
    y += 1
    y[0] = 2
    y.copy_(y[..., None][:, 0])
    for unknown in operator.add, operator.iadd, operator.lt, operator.pow:
        with contextlib.suppress(TypeError):
            unknown(y, object())
    assert operator.ne(y, None) is True
    z = x * 2
    z.register_hook(lambda grad: None)
    z.sum().backward()
    x.grad = None
    assert (x.grad, x.requires_grad, x.is_dist(), x.placements) == (None, True, False, None)
    assert dist.shard_tensor(y, MESH, [dist.Shard(0)]).is_dist()
    mc.from_dlpack(np.from_dlpack(y[::-1]))
    gc.collect(0)


def counts_after(rounds, x):
    for _ in range(rounds):
        use_the_extension(x)
    gc.collect()
    if sys.version_info < (3, 12):
        # Each free entry of this cache holds None.
        sys._clear_type_cache()
    return [sys.getrefcount(shared) for shared in SHARED]


def main(rounds=5000):
    x = mc.ones((3,), requires_grad=True)
    before, after = counts_after(50, x), counts_after(rounds, x)
    changes = [(shared, b - a) for shared, a, b in zip(SHARED, before, after, strict=True)]
    # An extension that was built for 3.11 moves the counts that later Pythons ignore.
    if sys.version_info < (3, 12):
        assert all(abs(change) < rounds / 10 for _, change in changes), changes
    print("reference counts hold")


if __name__ == "__main__":
    main()
