"""The counterparts of PyTorch's OpInfo entries, as functions of PyTorch's arguments."""

import itertools
import operator

import meshcast as mc
from meshcast import nn
from meshcast.nn import functional as F

COUNTERPARTS = {}


class NotOffered(Exception):
    """A sample needs an option that the counterpart lacks."""


def lacks(**options):
    if any(value not in (None, False) for value in options.values()):
        raise NotOffered


def same_name(module, names, prefix=""):
    COUNTERPARTS.update({prefix + name: getattr(module, name) for name in names.split()})


same_name(
    mc,
    """abs acos acosh allclose asin asinh atan atan2 atanh bincount bitwise_and bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor ceil conj copysign cos cosh diagonal erf erfinv exp
    expm1 floor floor_divide hypot index_add isclose isfinite isin isinf isnan lerp log log10 log1p
    log2 logaddexp logical_and logical_not logical_or logical_xor masked_fill matmul maximum median
    minimum nan_to_num nextafter outer positive pow real reciprocal remainder reshape round rsqrt
    scatter scatter_add sigmoid sign signbit sin sinh sqrt square tan tanh trunc broadcast_to""",
)
same_name(
    F,
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
    avg_pool2d batch_norm binary_cross_entropy_with_logits conv1d conv2d conv_transpose1d
    conv_transpose2d cosine_similarity elu gelu glu group_norm hardsigmoid hardswish hardtanh
    interpolate kl_div layer_norm leaky_relu linear logsigmoid max_pool1d
    max_pool2d nll_loss normalize one_hot pad relu relu6 rms_norm silu softplus""",
    "nn.functional.",
)
RENAMED = {"neg": "negative", "mul": "multiply", "true_divide": "divide", "eq": "equal"}
RENAMED |= {"ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
RENAMED |= {"ge": "greater_equal", "bitwise_not": "bitwise_invert", "clamp": "clip"}
RENAMED |= {"clamp_max": "minimum", "clamp_min": "maximum", "mT": "matrix_transpose"}
RENAMED |= dict.fromkeys(["mm", "bmm", "mv", "dot"], "matmul") | {"movedim": "moveaxis"}
RENAMED |= {"max.binary": "maximum", "min.binary": "minimum", "div.no_rounding_mode": "divide"}
RENAMED |= {"transpose": "swapaxes", "view": "reshape", "unsqueeze": "expand_dims"}
RENAMED |= {"permute": "permute_dims", "repeat": "tile", "tile": "tile", "unbind": "unstack"}
COUNTERPARTS |= {theirs: getattr(mc, ours) for theirs, ours in RENAMED.items()}
for name in "add", "sub", "mul", "pow", "mod", "matmul", "and", "or", "xor":
    COUNTERPARTS[f"__r{name}__"] = lambda a, b, name=name: getattr(operator, f"__{name}__")(b, a)


def counterpart(*names):
    def register(function):
        COUNTERPARTS.update(dict.fromkeys(names, function))
        return function

    return register


def reduction(function, **fixed):
    def call(x, dim=None, keepdim=False, **options):
        return function(x, None if dim == () else dim, keepdims=keepdim, **fixed, **options)

    return call


for name in ["all", "any", "argmax", "argmin", "count_nonzero", "logsumexp", "prod", "sum"]:
    COUNTERPARTS[name] = reduction(getattr(mc, name))
for name in "max", "min":
    COUNTERPARTS[f"a{name}"] = COUNTERPARTS[f"{name}.reduction_no_dim"] = reduction(
        getattr(mc, name)
    )
for name in "var", "std":

    @counterpart(name)
    def _(x, dim=None, unbiased=True, correction=None, keepdim=False, name=name):
        correction = int(unbiased) if correction is None else correction
        return getattr(mc, name)(x, dim, keepdims=keepdim, correction=correction)


for name in "mse_loss", "l1_loss", "smooth_l1_loss":

    @counterpart(f"nn.functional.{name}")
    def _(x, target, name=name, size_average=None, reduce=None, **options):
        lacks(size_average=size_average is not None, reduce=reduce is not None)
        lacks(broadcasting=x.shape != target.shape)
        return getattr(F, name)(x, target, **options)


for name in "zeros", "ones":
    COUNTERPARTS[f"{name}_like"] = lambda x, dtype=None, name=name, **_: getattr(
        mc, f"{name}_like"
    )(x, dtype=dtype)

COUNTERPARTS |= {
    "__getitem__": operator.getitem,
    "__rdiv__": lambda a, b: b / a,
    "add": lambda a, b, alpha=1: a + b * alpha if alpha != 1 else a + b,
    "sub": lambda a, b, alpha=1: a - b * alpha if alpha != 1 else a - b,
    "addcmul": lambda x, a, b, value=1: (x + 0 * a * b).addcmul_(a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: (x + 0 * a * b).addcdiv_(a, b, value=value),
    "arange": lambda *bounds, end=None, dtype=None, device=None: mc.arange(
        *bounds, *([] if end is None else [end]), dtype=dtype
    ),
    "argsort": lambda x, dim=-1, descending=False, stable=True: mc.argsort(
        x, dim, descending=descending
    ),
    "broadcast_tensors": mc.broadcast_arrays,
    "cat": lambda parts, dim=0: mc.concat(parts, dim),
    "clone": lambda x, **_: x.clone(),
    "cumprod": lambda x, dim, dtype=None: mc.cumulative_prod(x, dim, dtype=dtype),
    "cumsum": lambda x, dim, dtype=None: mc.cumulative_sum(x, dim, dtype=dtype),
    "diff": lambda x, n=1, dim=-1, prepend=None, append=None: mc.diff(
        x, axis=dim, n=n, prepend=prepend, append=append
    ),
    "einsum": lambda operands, subscripts: mc.einsum(subscripts, *operands),
    "eye": lambda *lengths, dtype, **_: mc.eye(*lengths, dtype=dtype),
    "flatten": lambda x, start_dim=0, end_dim=-1: x.flatten(start_dim, end_dim),
    "flip": lambda x, dims: mc.flip(x, dims),
    "full": lambda shape, value, dtype, **_: mc.full(shape, value, dtype=dtype),
    "full_like": lambda x, value, dtype=None, **_: mc.full_like(x, value, dtype=dtype),
    "index_select": lambda x, dim, index: mc.take(x, index, dim),
    "linalg.diagonal": lambda x, offset=0, dim1=-2, dim2=-1: mc.diagonal(x, offset, dim1, dim2),
    "linalg.vecdot": lambda a, b, dim=-1: mc.vecdot(*mc.broadcast_arrays(a, b), dim),
    "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False: mc.linalg.vector_norm(
        x, dim, keepdims=keepdim, ord=ord
    ),
    "linspace": lambda *args, dtype=None, **_: mc.linspace(*args, dtype=dtype),
    "log_softmax": lambda x, dim, dtype=None: F.log_softmax(x, dim, dtype=dtype),
    "mean": lambda x, dim=None, keepdim=False, dtype=None: reduction(mc.mean)(
        x.astype(dtype or x.dtype), dim, keepdim
    ),
    "meshgrid.variadic_tensors": mc.meshgrid,
    "nonzero": lambda x, as_tuple=False: x.nonzero() if as_tuple else mc.stack(x.nonzero(), 1),
    "ones": lambda shape, dtype, **_: mc.ones(shape, dtype=dtype),
    "repeat_interleave": lambda x, repeats, dim=None, output_size=None: mc.repeat(x, repeats, dim),
    "roll": mc.roll,
    "softmax": lambda x, dim, dtype=None: F.softmax(x, dim, dtype=dtype),
    "squeeze": lambda x, dim=None: (
        mc.squeeze(x, dim) if dim is None or not x.ndim or x.shape[dim] == 1 else x
    ),
    "stack": lambda parts, dim=0: mc.stack(parts, dim),
    "take": mc.take,
    "take_along_dim": lambda x, index, dim=None: (
        mc.take(x, index.flatten()) if dim is None else mc.take_along_axis(x, index, dim)
    ),
    "tensor_split": lambda x, at, dim=0: mc.split(
        x, at.tolist() if isinstance(at, mc.Tensor) else at, dim
    ),
    "tensordot": lambda a, b, dims=2: mc.tensordot(a, b, dims),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: mc.topk(x, k, dim, largest=largest),
    "tril": lambda x, diagonal=0: mc.tril(x, k=diagonal),
    "triu": lambda x, diagonal=0: mc.triu(x, k=diagonal),
    "where": lambda x, condition, other: mc.where(condition, x, other),
    "zeros": lambda shape, dtype, **_: mc.zeros(shape, dtype=dtype),
}


@counterpart("sort")
def _(x, dim=-1, descending=False, stable=True):
    return mc.sort(x, dim, descending=descending), mc.argsort(x, dim, descending=descending)


@counterpart("gather")
def _(x, dim, index):
    lacks(other_shapes=index.ndim != x.ndim)
    kept = tuple(slice(None if i == dim % x.ndim else n) for i, n in enumerate(index.shape))
    return mc.take_along_axis(x[kept], index, dim)


@counterpart("searchsorted")
def _(ordered, x, out_int32=False, right=False, side=None, sorter=None):
    lacks(out_int32=out_int32, rows=ordered.ndim > 1)
    return mc.searchsorted(ordered, x, side=side or ("right" if right else "left"), sorter=sorter)


@counterpart("unique")
def _(x, sorted, return_inverse, return_counts, dim):
    lacks(dim=dim is not None)
    found = mc.unique_all(x)
    return found.values, *[found.inverse_indices] * return_inverse, *[found.counts] * return_counts


@counterpart("nn.functional.cross_entropy")
def _(x, target, **options):
    if x.ndim > 2:
        is_soft = target.shape == x.shape
        x, target = mc.moveaxis(x, 1, -1), mc.moveaxis(target, 1, -1) if is_soft else target
    return F.cross_entropy(x, target, **options)


@counterpart("nn.functional.embedding")
def _(table, ids, padding_idx=None, **others):
    lacks(**{name: value for name, value in others.items() if name != "norm_type"})
    return F.embedding(ids, table, padding_idx)


@counterpart("nn.functional.scaled_dot_product_attention")
def _(*args, dropout_p=0.0, **options):
    lacks(other_random_numbers=dropout_p > 0)
    return F.scaled_dot_product_attention(*args, **options)


@counterpart("nn.functional.dropout")
def _(x, p=0.5, training=True):
    lacks(other_random_numbers=training and 0 < p < 1)
    return nn.Dropout(p).train(training)(x)


@counterpart("nn.functional.linear_cross_entropy")
def _(x, head, target, options=None, **settings):
    lacks(several_heads=head.ndim > 2)
    return F.linear_cross_entropy(x, head, target, **settings)


def _extreme(values, indices):
    return lambda x, dim, keepdim=False: [f(x, dim, keepdims=keepdim) for f in (values, indices)]


def _unbiased(function):
    return lambda x, unbiased: function(x, correction=int(unbiased))


def _split(x, lengths, dim=0):
    if isinstance(lengths, int):
        return mc.split(x, [*range(lengths, x.shape[dim], lengths or 1)], dim)
    return mc.split(x, [*itertools.accumulate(lengths)][:-1], dim)


COUNTERPARTS |= {
    "T": lambda x: lacks(other_dims=x.ndim != 2) or x.T,
    "item": lambda x: x.item(),
    "max.reduction_with_dim": _extreme(mc.max, mc.argmax),
    "min.reduction_with_dim": _extreme(mc.min, mc.argmin),
    "meshgrid.list_of_tensors": lambda parts, **options: mc.meshgrid(*parts, **options),
    "split": _split,
    "squeeze.multiple": lambda x, dims: mc.squeeze(
        x, tuple(dim for dim in dims if x.ndim and x.shape[dim] == 1)
    ),
    "std.unbiased": _unbiased(mc.std),
    "var.unbiased": _unbiased(mc.var),
    "zero_": lambda x: x.clone().zero_(),
}

# Their values are not PyTorch's. Each takes the sample's arguments and the dtype that it asks for.
DRAWS = {
    "bernoulli": lambda *args, dtype: mc.bernoulli(*args),
    "multinomial": lambda *args, dtype, **options: mc.multinomial(*args, **options),
    "rand_like": mc.rand_like,
    "randint_like": mc.randint_like,
    "randn_like": mc.randn_like,
}
