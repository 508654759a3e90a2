"""Optimizers, with PyTorch's names, defaults and state-dict keys, and their schedule."""

from ._algorithms import SGD, Adam, AdamW
from ._optimizer import Optimizer
from ._schedule import WarmupCosineLR

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "WarmupCosineLR"]
