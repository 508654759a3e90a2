"""Building blocks of neural networks, with PyTorch's names, defaults and state-dict keys."""

from . import functional, init, utils
from ._cache import KVCache
from ._containers import ModuleDict, ModuleList, Sequential
from ._layers import GELU, Dropout, Embedding, Identity, LayerNorm, Linear, ReLU, RMSNorm, SiLU
from ._module import Module
from ._parameter import Parameter

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Identity",
    "KVCache",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "functional",
    "init",
    "utils",
]
