"""Moves the arguments and results of ``_go`` between Python and memory in C's layout."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from . import _c

# A C string cannot hold a NUL, so text spells one with two bytes that UTF-8 never uses.
_SPELLED_NUL = b"\xc0\x80"


class Memory(list[object]):
    """Holds what one call's arguments point at. A list becomes an address and a count."""

    __slots__ = ()

    def hold(self, data: bytes) -> int:
        self.append(data)
        return _c.address(data)

    def text(self, text: str) -> int:
        return self.hold(text.encode(errors="backslashreplace").replace(b"\0", _SPELLED_NUL))

    def numbers(self, code: str, items: Sequence[float]) -> tuple[int, int]:
        return self.hold(struct.pack(f"{len(items)}{code}", *items)), len(items)

    def record(self, layout: struct.Struct, words: tuple[Any, ...]) -> int:
        return self.hold(layout.pack(*words))

    def records(self, layout: struct.Struct, rows: list[tuple[Any, ...]]) -> tuple[int, int]:
        return self.hold(b"".join([layout.pack(*words) for words in rows])), len(rows)

    def value(self, value: object) -> int:
        return self.values((value,))[0]

    def values(self, values: Sequence[object]) -> tuple[int, int]:
        address, owner = _c.pack(*values)
        self.append(owner)
        return address, len(values)


def text(address: int) -> str:
    return _c.items(address, 1).replace(_SPELLED_NUL, b"\0").decode()


def numbers(code: Any, address: int) -> Sequence[Any]:
    return memoryview(_c.items(address, struct.calcsize(code))).cast(code)


def record(layout: struct.Struct, address: int) -> tuple[Any, ...]:
    return layout.unpack(_c.items(address, layout.size))


def records(layout: struct.Struct, address: int) -> Iterator[tuple[Any, ...]]:
    return layout.iter_unpack(_c.items(address, layout.size))
