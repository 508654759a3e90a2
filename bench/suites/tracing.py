"""What tracing costs the smallest op.

With tracing off, an op only tests that its scope has no traces. The first rows show that nothing
lingers after a trace, and that one thread's trace costs the others nothing. The last is for scale.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from timeit import Timer

import meshcast as mc
from meshcast import dist

from ..harness import Row, best_times


class Around(Timer):
    """Times a statement between two untimed calls."""

    def __init__(self, names: dict[str, object], before: object, after: object) -> None:
        super().__init__("kept = a + b", globals=names)
        self.before, self.after = before, after

    def timeit(self, number: int = 1) -> float:
        trace = mc.trace()
        self.before(trace)
        try:
            return super().timeit(number)
        finally:
            self.after(trace)


def rows() -> Iterator[Row]:
    b = mc.randn((8, 8))
    names = {"a": dist.shard_tensor(b, dist.ProcessMesh([0, 1]), [dist.Shard(0)]), "b": b}

    def use(trace: mc.Trace) -> None:
        with trace:
            names["a"] + b

    with ThreadPoolExecutor(1) as other:
        plain, after, beside, inside = best_times(
            Timer("kept = a + b", globals=names),
            Around(names, use, id),
            Around(
                names,
                lambda trace: other.submit(trace.__enter__).result(),
                lambda trace: other.submit(trace.__exit__).result(),
            ),
            Around(names, mc.Trace.__enter__, mc.Trace.__exit__),
            rounds=30,
        )
    yield Row("sharded plus dense 8x8, just after a trace", after, plain, "no trace", 1.05)
    yield Row("the same, while another thread traces", beside, plain, "no trace", 1.05)
    yield Row("the same, inside a trace", inside, plain, "no trace", None)
