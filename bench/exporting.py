"""Runs a PyTorch model in ONNX Runtime."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch


def exported(model: torch.nn.Module, example: torch.Tensor, name: str = "ids") -> Any:
    """Returns a session on two threads, whose one input has that name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    # Its threads spin within a run as usual, but not on into the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (example,), path, input_names=[name], dynamo=False)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
