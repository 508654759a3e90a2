"""Runs PyTorch's own modules, tensors and optimizers on meshcast.

    import meshcast.torch as mct
    mct.parallelize(model, mesh)

The rest of a script stays as it is. Plain tensors are converted on the way in.
"""

from . import _requirement  # noqa: F401

# isort: split
from ..dist import auto_plan, pipeline
from ..dist._front import FRONTS as _FRONTS
from . import _auto, _dispatch, _foreach, _intercept, _writes  # noqa: F401
from ._checkpoint import load_state_dict, save_state_dict
from ._compile import Compiled, compile
from ._estimate import estimate
from ._optim import shard_optimizer
from ._place import reshard, shard_dataloader, shard_tensor, unshard, unwrap, wrap
from ._plan import parallelize
from ._pretrained import save_pretrained
from ._tensor import Tensor

Tensor.__torch_dispatch__ = classmethod(_dispatch.dispatch)
Tensor.__torch_function__ = classmethod(_intercept.intercept)
Tensor.__module__ = __name__
_FRONTS.append(_auto.TorchFront)

__all__ = [
    "Compiled",
    "Tensor",
    "auto_plan",
    "compile",
    "estimate",
    "load_state_dict",
    "parallelize",
    "pipeline",
    "reshard",
    "save_pretrained",
    "save_state_dict",
    "shard_dataloader",
    "shard_optimizer",
    "shard_tensor",
    "unshard",
    "unwrap",
    "wrap",
]
