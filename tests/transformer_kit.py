"""A small transformer that can be spelled in many ways."""

import math
from dataclasses import dataclass

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F

HEADS, HEAD_WIDTH, HIDDEN = 3, 4, 22
WIDTH = HEADS * HEAD_WIDTH


@dataclass(frozen=True)
class Style:
    pre_norm: bool = False
    qkv: str = "separate"
    attention: str = "call"
    mask: str = "none"
    activation: str = "gelu"
    plain: bool = False
    flaw: str = ""


CHOICES = {
    "pre_norm": [False, True],
    "qkv": ["separate", "split", "sliced", "interleaved"],
    "attention": ["call", "scale_q", "scale_scores", "einsum"],
    "mask": ["none", "padding", "added", "causal", "both"],
    "activation": ["relu", "gelu", "tanh"],
    "plain": [False, True],
}


class PlainLinear(nn.Module):
    def __init__(self, inputs, outputs):
        self.weight = nn.Parameter(mc.randn((inputs, outputs)) * 0.3)
        self.bias = nn.Parameter(mc.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Norm(nn.Module):
    def __init__(self, plain):
        self.plain = plain
        self.gain, self.offset = nn.Parameter(mc.randn(WIDTH)), nn.Parameter(mc.randn(WIDTH))

    def forward(self, x):
        if not self.plain:
            return F.layer_norm(x, (WIDTH,), self.gain, self.offset, 1e-3)
        mean = x.mean(axis=-1, keepdims=True)
        variance = ((x - mean) ** 2).mean(axis=-1, keepdims=True)
        return (x - mean) / mc.sqrt(variance + 1e-3) * self.gain + self.offset


def activate(x, style):
    if style.flaw == "activation":
        return 0.5 * x * (1 + mc.tanh(0.8 * (x + 0.044715 * x**3)))
    if style.activation == "relu":
        return mc.maximum(x, 0) if style.plain else F.relu(x)
    if not style.plain:
        return F.gelu(x, "none" if style.activation == "gelu" else "tanh")
    if style.activation == "gelu":
        return x * 0.5 * (1.0 + mc.erf(x / math.sqrt(2)))
    return 0.5 * x * (1 + mc.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class Layer(nn.Module):
    def __init__(self, style):
        self.style = style
        linear = PlainLinear if style.plain else nn.Linear
        if style.qkv == "separate":
            self.q, self.k, self.v = (linear(WIDTH, WIDTH) for _ in range(3))
        else:
            self.qkv = linear(WIDTH, 3 * WIDTH)
        self.out, self.up = linear(WIDTH, WIDTH), linear(WIDTH, HIDDEN)
        self.down, self.drop = linear(HIDDEN, WIDTH), nn.Dropout(0.5)
        self.first, self.second = Norm(style.plain), Norm(style.plain)

    def heads(self, x):
        batch, tokens, _ = x.shape
        match self.style.qkv:
            case "separate":
                parts = self.q(x), self.k(x), self.v(x)
            case "split":
                parts = mc.split(self.qkv(x), 3, axis=-1)
            case "sliced":
                joint = self.qkv(x)
                parts = [joint[..., i * WIDTH : (i + 1) * WIDTH] for i in (2, 0, 1)]
            case _:
                joint = self.qkv(x).reshape((batch, tokens, HEADS, 3, HEAD_WIDTH))
                return mc.unstack(mc.permute_dims(joint, (3, 0, 2, 1, 4)))
        if self.style.flaw == "heads":
            return [part.reshape((batch, HEADS, tokens, HEAD_WIDTH)) for part in parts]
        shape = (batch, tokens, HEADS, HEAD_WIDTH)
        return [mc.permute_dims(part.reshape(shape), (0, 2, 1, 3)) for part in parts]

    def weigh(self, q, k, v, keep):
        style, tokens = self.style, q.shape[2]
        padding, causal = keep[:, None, None, :], mc.tril(mc.ones((tokens, tokens), dtype=mc.bool))
        added = (1.0 - padding.astype(mc.float32)) * -1e4
        if style.attention == "call":
            mask = {"padding": padding, "added": added, "both": padding & causal}.get(style.mask)
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=style.mask == "causal")
        if style.attention == "scale_q":
            scores = (q * HEAD_WIDTH**-0.5) @ k.mT
        elif style.attention == "einsum":
            scores = mc.einsum("bkhd,bhqd->bhqk", mc.swapaxes(k, 1, 2), q) / math.sqrt(HEAD_WIDTH)
        else:
            scores = q @ mc.permute_dims(k, (0, 1, 3, 2)) / math.sqrt(HEAD_WIDTH)
        if style.mask in ("added", "both"):
            scores += added
        if style.mask == "padding":
            scores = mc.where(~padding, -3.0, scores)
        if style.mask in ("causal", "both"):
            scores = mc.where(causal, scores, -math.inf)
        if style.plain:
            weights = mc.exp(scores - scores.max(axis=-1, keepdims=True))
            weights = weights / weights.sum(axis=-1, keepdims=True)
        else:
            weights = F.softmax(scores, axis=-2 if style.flaw == "axis" else -1)
        self.inner.append(weights)
        if style.attention == "einsum":
            return mc.swapaxes(mc.einsum("bhqk,bhkd->bqhd", self.drop(weights), v), 1, 2)
        return self.drop(weights) @ v

    def attend(self, x, keep, cache):
        q, k, v = self.heads(x)
        mixed = self.weigh(q, k, v, keep) if cache is None else cache.attend(q, k, v)
        return self.drop(self.out(mc.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape)))

    def forward(self, x, keep, cache, inner):
        self.inner = inner
        if self.style.pre_norm:
            h = x + self.attend(self.first(x), keep, cache)
            residual = x if self.style.flaw == "residual" else h
            return residual + self.down(activate(self.up(self.second(h)), self.style))
        h = self.first(self.attend(x, keep, cache) + x)
        return self.second(h + self.down(activate(self.up(h), self.style)))


class Transformer(nn.Module):
    def __init__(self, *styles):
        mc.manual_seed(1)
        self.layers = nn.ModuleList([Layer(style) for style in styles])
        self.eval()

    def forward(self, x, keep=None, caches=None):
        inner = []
        for i, layer in enumerate(self.layers):
            x = layer(x, keep, caches and caches[i], inner)
        return (x, inner[-1]) if self.layers[-1].style.flaw == "leak" else x

    def shard(self, mesh):
        """Cuts the first projection of each half by its outputs, and the second by its inputs."""

        def place(name, module, mesh):
            if isinstance(module, PlainLinear | nn.Linear):
                by_output = not name.endswith(("out", "down"))
                axis = int(by_output == isinstance(module, PlainLinear))
                module.weight = dist.shard_tensor(module.weight, mesh, {"tp": dist.Shard(axis)})
                if by_output:
                    module.bias = dist.shard_tensor(module.bias, mesh, {"tp": dist.Shard(0)})

        return dist.shard_layer(self, mesh, place)
