"""Runs a PyTorch model in ONNX Runtime."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch


def exported(model: torch.nn.Module, inputs: dict[str, torch.Tensor], threads: int = 2) -> Any:
    """Returns a session for inputs with these names and shapes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run as usual, but not on into the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (*inputs.values(),), path, input_names=[*inputs], dynamo=False)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
