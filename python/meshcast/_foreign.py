"""What PyTorch and Paddle call by another name, so that the error can give ours."""

from typing import NoReturn

from ._errors import MissingAttributeError

REMEDIES = {
    "chunk": "use x.split(parts, axis=axis)",
    "clamp": "use mc.clip",
    "contiguous": "leave it out, since every op takes any strides",
    "cpu": "leave it out, since every tensor is on the CPU",
    "cumsum": "use mc.cumulative_sum",
    "dim": "use x.ndim",
    "double": "use x.astype(mc.float64)",
    "expand": "use mc.broadcast_to",
    "float": "use x.astype(mc.float32)",
    "full_tensor": "use dist.unshard_dtensor",
    "gather": "use mc.take_along_axis for PyTorch's, and mc.take for Paddle's",
    "index_select": "use mc.take",
    "long": "use x.astype(mc.int64)",
    "masked_fill": "use mc.where(mask, value, x)",
    "norm": "use mc.linalg.vector_norm",
    "numel": "use x.size",
    "permute": "use mc.permute_dims",
    "redistribute": "use dist.reshard",
    "relu": "use F.relu",
    "repeat": "use mc.tile for PyTorch's, and mc.repeat for NumPy's",
    "set_value": "use x.copy_ under mc.no_grad()",
    "sigmoid": "use mc.sigmoid",
    "softmax": "use F.softmax",
    "t": "use x.T",
    "to": "use x.astype",
    "to_local": "use x.local_shards()",
    "unbind": "use mc.unstack",
    "view": "use x.reshape",
}

FUNCTION_REMEDIES = {
    **{name: REMEDIES[name] for name in ("clamp", "cumsum", "gather", "norm", "permute", "unbind")},
    **{name: REMEDIES[name] for name in ("chunk", "index_select", "relu", "softmax")},
    **dict.fromkeys(("array", "as_tensor", "from_numpy", "tensor", "to_tensor"), "use mc.asarray"),
    **dict.fromkeys(("cat", "concatenate"), "use mc.concat"),
    **dict.fromkeys(("bmm", "dot", "mm"), "use mc.matmul"),
    "cumprod": "use mc.cumulative_prod",
    "seed": "use mc.manual_seed",
    "transpose": "use mc.swapaxes for PyTorch's, and mc.permute_dims for NumPy's",
    "unsqueeze": "use mc.expand_dims",
}


def missing_function(name: str) -> NoReturn:
    """Serves as the package's ``__getattr__``."""
    remedy = f": {FUNCTION_REMEDIES[name]}" if name in FUNCTION_REMEDIES else ""
    raise MissingAttributeError(f"module 'meshcast' has no attribute {name!r}{remedy}")


class _Missing:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise MissingAttributeError(f"{owner.__name__} has no {self.name}: {REMEDIES[self.name]}")


class Foreign:
    """Has a descriptor for each name, since a __getattr__ would slow every attribute down."""

    __slots__ = ()


for _name in REMEDIES:
    setattr(Foreign, _name, _Missing(_name))
