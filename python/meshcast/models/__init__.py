"""BERT and GPT-2 in plain ``nn``, with weights from Hugging Face checkpoints."""

from ._bert import Bert
from ._gpt2 import GPT2

__all__ = ["GPT2", "Bert"]
