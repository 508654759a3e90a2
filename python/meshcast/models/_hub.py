"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from .. import _api
from .._errors import CheckpointError, Error, NothingSavedError, renamed, wrong_type
from .._files import load
from .._tensor import Tensor

_OP = "from_pretrained"
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


class MissingPackageError(Error, ImportError):
    """An optional package is not installed."""


class Files:
    """Fetches each file when it is needed, so that a refused config costs no download."""

    def __init__(self, name_or_folder: object, revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise wrong_type(_OP, "name_or_folder", "a string or a path", name_or_folder)
        self.name = os.fsdecode(name_or_folder)
        self.revision = revision if revision is None else _api.text(_OP, "revision", revision)
        self.is_local = os.path.isdir(self.name)
        is_name = isinstance(name_or_folder, str) and self.name[:1].isalnum()
        if not self.is_local and (not is_name or os.path.lexists(self.name)):
            raise NothingSavedError(f"{_OP}: {self.name!r} is not a folder")

    def _find(self, file: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, file)).exists() else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise MissingPackageError(
                f"{_OP}: {self.name!r} is not a folder, and loading by name needs the "
                "huggingface_hub package, which meshcast's extra [models] installs"
            ) from None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_offline:
                return None
            raise NothingSavedError(
                f"{_OP}: {self.name!r} is not a folder, and the Hub did not give {file}: {error}"
            ) from error

    def config(self) -> dict[str, Any]:
        """Returns what config.json holds."""
        if (path := self._find(_CONFIG)) is None:
            raise NothingSavedError(f"{_OP}: {self.name} has no {_CONFIG}")
        return _read_object(path)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights, from one safetensors file or from several."""
        if self.is_local:
            path = Path(self.name)
        elif whole := self._find(_WEIGHTS):
            path = whole
        elif index := self._find(_INDEX):
            path, parts = index.parent, _read_object(index).get("weight_map")
            for part in set(map(str, parts.values())) if isinstance(parts, dict) else ():
                self._find(part)
        else:
            raise NothingSavedError(f"{_OP}: {self.name} has no {_WEIGHTS}; pickles are not read")
        try:
            return load(path)
        except CheckpointError as error:
            raise renamed(error, _OP) from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{_OP}: {path} cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{_OP}: {path} must hold a JSON object")
    return found
