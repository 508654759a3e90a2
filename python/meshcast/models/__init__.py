"""BERT, GPT-2 and Llama in plain ``nn``, with weights from Hugging Face checkpoints."""

from ._bert import Bert
from ._gpt2 import GPT2
from ._llama import Llama

__all__ = ["GPT2", "Bert", "Llama"]
