"""Translates ATen's ops, a file for each family."""

from . import creation, elementwise, indexing, layers, products, reductions, sampling, shapes

__all__ = [
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "products",
    "reductions",
    "sampling",
    "shapes",
]
