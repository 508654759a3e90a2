"""Asks PyTorch what a call returns, so that errors, dtypes and strides are its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ._host import OURS, fits, plainly
from ._storage import Form
from ._tensor import Tensor

# A word of a key, with its share of the answer, takes under 512 bytes: this is 64 MiB at most.
_MAX_WORDS = 1 << 17
_NUMBERS = (int, float, bool)


class Answer(NamedTuple):
    """What a kind of call returns."""

    # A Form, None or a number, or a list or a tuple of those.
    results: Any
    # The same for the results' offsets, from that of the first argument.
    offsets: Any = 0
    # Whether meshcast has every dtype that the call takes and returns.
    fits: bool = True
    # What the operands promote to, where the call compares them.
    common: torch.dtype | None = None


class _Answers(dict[tuple[Any, ...], Answer]):
    words = 0

    def add(self, key: tuple[Any, ...], answer: Answer) -> None:
        size = len(key) + (len(answer.results) if type(answer.results) is list else 0)
        if self.words + size > _MAX_WORDS:
            self.clear()
            self.words = 0
        self[key] = answer
        self.words += size


_known = _Answers()


def _describe(values: Any, key: list[Any], *, by_type: bool) -> None:
    for value in values:
        kind = type(value)
        if kind is Tensor:
            key.append(value._form)
        elif kind in _NUMBERS:
            key.append(kind)
            if not by_type:
                key.append(value)
        elif isinstance(value, list | tuple):
            key.append(len(value))
            _describe(value, key, by_type=by_type)
        elif isinstance(value, torch.Tensor):
            with torch._C.DisableTorchFunction():
                key.append(Form.of(value) if fits(value) else _UNFIT)
        else:
            key.append(kind if kind is torch.Generator else value)


_UNFIT = Form((), (), torch.complex64)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Form.of(value).empty("meta")
    if isinstance(value, list | tuple):
        return (
            [_on_meta(each) for each in value]
            if type(value) is list
            else tuple(map(_on_meta, value))
        )
    return None if isinstance(value, torch.Generator) else value


def _each(function: Callable[[torch.Tensor], Any], results: Any) -> Any:
    if isinstance(results, list | tuple):
        return [_each(function, each) for each in results]
    return function(results) if isinstance(results, torch.Tensor) else results


def _all_fit(parts: Any) -> bool:
    if type(parts) is Form:
        return parts.dtype in OURS
    if type(parts) is list:
        return all(map(_all_fit, parts))
    if isinstance(parts, torch.dtype):
        return parts in OURS
    return parts is not complex and not isinstance(parts, complex)


def ask(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    by_type: bool = False,
    compares: bool = False,
) -> Answer:
    """Runs a call on meta tensors, once for each kind. With by_type, no number's value counts."""
    key: list[Any] = [function, torch.get_default_dtype()]
    _describe(args, key, by_type=by_type)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, by_type=by_type)
    if (answer := _known.get(found := tuple(key))) is not None:
        return answer
    if not _all_fit(key[2:]):
        answer = Answer(None, fits=False)
    else:
        answer = _run_on_meta(function, args, kwargs, compares)
    _known.add(found, answer)
    return answer


def ask_of_view(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Answer:
    """Is ask for a view of any dtype, and remembers nothing."""
    return _run_on_meta(function, args, kwargs, False)


def _run_on_meta(function: Callable[..., Any], args: Any, kwargs: Any, compares: bool) -> Answer:
    with plainly():
        args = _on_meta(list(args))
        kwargs = {name: _on_meta(value) for name, value in kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        try:
            results = function(*args, **kwargs)
        except NotImplementedError:
            return Answer(None, fits=False)
        forms = _each(lambda t: Form.of(t) if t.layout is torch.strided else _UNFIT, results)
        if not _all_fit(forms) and _UNFIT in (forms if type(forms) is list else [forms]):
            return Answer(None, fits=False)
        common = torch.result_type(*args[:2]) if compares else None
        return Answer(forms, _each(torch.Tensor.storage_offset, results), _all_fit(forms), common)
