"""What a captured step takes from PyTorch's generators, which each replay takes again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _api, _go
from .._random import Generator
from .._tensor import Tensor as Value
from ._aten.sampling import Source, next_seed
from ._host import plainly, twin


def state_of(generator: torch.Generator) -> bytes:
    with plainly():
        return generator.get_state().numpy().tobytes()


class Draw:
    """A seed for our generators, or a tensor that PyTorch drew."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.value = make, make()
        self.generators: list[Generator] = []

    def again(self) -> None:
        self.value = self.make()
        for generator in self.generators:
            generator.manual_seed(self.value)

    def forget(self) -> None:
        self.value = None

    def generator(self) -> Generator:
        made = Generator.__new__(Generator)
        made._take(_go.step_generator(self.value))
        self.generators.append(made)
        return made


class Draws:
    """The draws of one capture, in order."""

    def __init__(self, sources: Iterable[torch.Generator], refuse: Callable[[str], None]) -> None:
        self.sources, self._refuse = {each._cdata: each for each in sources}, refuse
        self.made: list[Draw] = []
        self._latest = {key: state_of(each) for key, each in self.sources.items()}
        self._by_state: dict[tuple[int, bytes], Draw] = {}

    def _draw(self, make: Callable[[], Any], source: Source) -> Draw:
        """A checkpoint's second pass puts the generator back, and so gets the first pass's draw."""
        source = source or torch.default_generator
        key, before = source._cdata, state_of(source)
        draw = Draw(make)
        if (key, before) in self._by_state:
            return self._by_state[key, before]
        if before != self._latest.get(key):
            self._refuse("the call makes or seeds a random generator")
        self._by_state[key, before], self._latest[key] = draw, state_of(source)
        self.made.append(draw)
        return draw

    def seed(self, source: Source) -> Callable[[], Generator]:
        return self._draw(lambda: next_seed(source), source).generator

    def tensor(self, make: Callable[[], Value], source: Source) -> Value:
        draw = self._draw(make, source)
        if not _go.step_is_capturing():
            return draw.value
        return _go.step_input(_api.callback(lambda _: [twin(draw.value)]))

    def finish(self) -> None:
        if any(state_of(each) != self._latest[key] for key, each in self.sources.items()):
            self._refuse("the call seeds a random generator, or draws from it unseen")
        self._by_state.clear()
