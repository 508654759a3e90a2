"""Has PyTorch run an op that meshcast has no counterpart for, on gathered tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import _go
from ._host import from_plain, plainly
from ._storage import Bits, Store, like, placed_in
from ._tensor import Tensor, become, value_of, wrap_if_it_fits, write


def written_by(op: torch._ops.OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Lists the tensors that a call writes to."""
    found: list[Any] = []
    for place, argument in enumerate(op._schema.arguments):
        # The schemas of the batch norms do not say that they update their statistics.
        is_statistic = argument.name in ("running_mean", "running_var")
        if is_statistic or (argument.alias_info is not None and argument.alias_info.is_write):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            found += given if isinstance(given, list | tuple) else [given]
    return [tensor for tensor in found if tensor is not None]


class _Copies:
    """The plain stand-ins for one call's tensors."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Tensor, torch.Tensor]] = {}
        self.wholes: dict[int, torch.Tensor] = {}
        self.device = "cpu"

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        if id(tensor) not in self.by_id:
            self.by_id[id(tensor)] = tensor, self._copy(tensor)
        return self.by_id[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> torch.Tensor:
        store = tensor._store
        if store.value.device != "cpu":
            self.device = store.value.device
        if isinstance(tensor._view, Bits):
            if id(store) not in self.wholes:
                self.wholes[id(store)] = store.on_host()
            return placed_in(self.wholes[id(store)], tensor._form, tensor._offset)
        # Strides count: det's backward asks whether its forward had a contiguous matrix.
        plain = Store(value_of(tensor), tensor._form).on_host()
        with plainly():
            # Some kernels return what backward needs only if it will be run.
            return plain.requires_grad_(tensor.requires_grad)

    def write_back(self, tensor: Tensor) -> None:
        plain, store = self.by_id[id(tensor)][1], tensor._store
        if isinstance(tensor._view, Bits):
            store.write(like(store.value, from_plain(self.wholes[id(store)])))
        elif tuple(plain.shape) == tensor._form.shape:
            write(tensor, like(value_of(tensor), from_plain(plain)))
        else:
            become(tensor, wrap_if_it_fits(plain, self.device))


def fall_back(op: torch._ops.OpOverload, args: Any, kwargs: Any) -> Any:
    """Returns the op's results, dense, and passes its writes on."""
    _go.admit_fallback(str(op), "PyTorch")
    copies = _Copies()
    plain_args, plain_kwargs = tree_map_only(Tensor, copies, (args, kwargs))
    with torch._C.DisableTorchFunction():
        results = op(*plain_args, **plain_kwargs)
    written = written_by(op, args, kwargs)
    for tensor in written:
        if isinstance(tensor, Tensor):
            copies.write_back(tensor)
    same = {id(copies(t) if isinstance(t, Tensor) else t): t for t in written}

    def returned(plain: torch.Tensor) -> torch.Tensor:
        return same[id(plain)] if id(plain) in same else wrap_if_it_fits(plain, copies.device)

    with plainly():
        return tree_map_only(torch.Tensor, returned, results)
