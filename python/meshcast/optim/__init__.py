"""Optimizers and schedules, with PyTorch's names, defaults and state-dict keys."""

from . import lr_scheduler
from ._algorithms import SGD, Adam, AdamW
from ._muon import Muon
from ._optimizer import Optimizer
from ._schedule import WarmupCosineLR
from .lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR, StepLR

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "LambdaLR",
    "LinearLR",
    "Muon",
    "Optimizer",
    "SequentialLR",
    "StepLR",
    "WarmupCosineLR",
    "lr_scheduler",
]
