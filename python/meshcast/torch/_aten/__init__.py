"""Translates ATen's ops, a file for each family."""

from . import (
    bags,
    creation,
    elementwise,
    indexing,
    layers,
    products,
    ranks,
    reductions,
    sampling,
    shapes,
    volumes,
)

__all__ = [
    "bags",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "products",
    "ranks",
    "reductions",
    "sampling",
    "shapes",
    "volumes",
]
