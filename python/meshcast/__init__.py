"""A tensor runtime in which dense and distributed tensors mix freely.

Write a program for one device, say where a few tensors live with ``meshcast.dist``,
and get the values and gradients of the dense program.
"""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from . import _c, _converting, _dtypes, _errors, _job, _lazy, _site, _tensor
from ._asarray import asarray, from_dlpack
from ._device import default_device, devices, get_default_device
from ._dtypes import (
    DType,
    bfloat16,
    bool,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from ._errors import (
    CheckpointError,
    ConversionError,
    ConversionWarning,
    DeviceError,
    DistributedError,
    Error,
    MeshError,
)
from ._generated.main import *  # noqa: F403
from ._generated.main import __all__ as _ops
from ._manipulation import broadcast_arrays
from ._random import Generator, manual_seed
from ._scope import (
    autocast,
    conversion_policy,
    enable_grad,
    fusion,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
)
from ._spellings import allclose, astype, einsum, median, meshgrid, tensordot
from ._tensor import Tensor
from ._version import __version__

# The rest would double the time of the import.
if TYPE_CHECKING:
    from . import autograd, dist, linalg, models, nn, optim, testing
    from ._compile import Compiled, compile
    from ._custom_op import CustomOp, custom_op
    from ._files import load, save
    from ._gpu import get_gpu_options, set_gpu_options
    from ._inspection import (
        __array_namespace_info__,
        broadcast_shapes,
        can_cast,
        finfo,
        iinfo,
        isdtype,
        result_type,
    )
    from ._local import recompute
    from ._op_library import get_include, load_op_library
    from ._runtime import (
        empty_cache,
        get_num_threads,
        memory_stats,
        reset_peak_memory,
        set_num_threads,
        sync,
    )
    from ._trace import Trace, trace
    from .autograd import grad

_lazy.defer(
    globals(),
    ["autograd", "dist", "linalg", "models", "nn", "optim", "testing", "_go"],
    {
        "_compile": ["Compiled", "compile"],
        "_custom_op": ["CustomOp", "custom_op"],
        "_files": ["load", "save"],
        "_gpu": ["get_gpu_options", "set_gpu_options"],
        "_inspection": [
            "__array_namespace_info__",
            "broadcast_shapes",
            "can_cast",
            "finfo",
            "iinfo",
            "isdtype",
            "result_type",
        ],
        "_local": ["recompute"],
        "_op_library": ["get_include", "load_op_library"],
        "_runtime": [
            "empty_cache",
            "get_num_threads",
            "memory_stats",
            "reset_peak_memory",
            "set_num_threads",
            "sync",
        ],
        "_trace": ["Trace", "trace"],
        "autograd": ["grad"],
    },
)

__array_api_version__ = _tensor.API_VERSIONS[-1]
newaxis = None

_c.configure(
    Tensor,
    _dtypes.ALL,
    _errors.make_error,
    _converting.coerce,
    _site.site,
    _site.warn,
    _site.warn_if_rebinding,
)
_job.join()

__all__ = [
    "CheckpointError",
    "Compiled",
    "ConversionError",
    "ConversionWarning",
    "CustomOp",
    "DType",
    "DeviceError",
    "DistributedError",
    "Error",
    "Generator",
    "MeshError",
    "Tensor",
    "Trace",
    "__array_api_version__",
    "__array_namespace_info__",
    "__version__",
    "allclose",
    "asarray",
    "astype",
    "autocast",
    "autograd",
    "bfloat16",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "can_cast",
    "compile",
    "conversion_policy",
    "custom_op",
    "default_device",
    "devices",
    "dist",
    "e",
    "einsum",
    "empty_cache",
    "enable_grad",
    "finfo",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "fusion",
    "get_default_device",
    "get_gpu_options",
    "get_include",
    "get_num_threads",
    "grad",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_autocast_enabled",
    "is_grad_enabled",
    "isdtype",
    "linalg",
    "load",
    "load_op_library",
    "manual_seed",
    "median",
    "memory_stats",
    "meshgrid",
    "models",
    "nan",
    "newaxis",
    "nn",
    "no_grad",
    "optim",
    "pi",
    "recompute",
    "reset_peak_memory",
    "result_type",
    "save",
    "set_gpu_options",
    "set_num_threads",
    "sync",
    "tensordot",
    "testing",
    "trace",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
__all__ += _ops
