"""Building blocks of neural networks, with PyTorch's names, defaults and state-dict keys."""

from . import functional, init, utils
from ._cache import KVCache
from ._containers import ModuleDict, ModuleList, Sequential
from ._functions import (
    GELU,
    CrossEntropyLoss,
    Flatten,
    Identity,
    MSELoss,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from ._layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm
from ._module import Module
from ._parameter import Parameter
from ._quantize import quantize

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "init",
    "quantize",
    "utils",
]
