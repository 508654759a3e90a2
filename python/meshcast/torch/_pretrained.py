"""Writes the files of transformers and peft, through those libraries."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import dist
from .._errors import wrong_type
from ._tensor import Tensor, plain_of


def save_pretrained(model: nn.Module, save_directory: Any, **options: Any) -> None:
    """Calls the model's own ``save_pretrained`` with its global weights.

    Every process must call it. The first holds the whole model meanwhile, and it alone writes.
    """
    save = getattr(type(model), "save_pretrained", None)
    if save is None:
        raise wrong_type("save_pretrained", "model", "a model of transformers or peft", model)
    is_first = dist.process_index() == 0
    given = options.pop("state_dict", None) or model.state_dict()
    gathered: dict[object, torch.Tensor] = {}
    state = {}
    for name, tensor in given.items():
        if isinstance(tensor, Tensor):
            if (tie := (tensor._store, tensor._view)) not in gathered:
                whole = plain_of(tensor)
                gathered[tie] = whole if is_first else whole.new_empty(0)
            tensor = gathered[tie]
        state[name] = tensor
    if is_first:
        save(model, save_directory, state_dict=state, **options)
    dist.barrier()
