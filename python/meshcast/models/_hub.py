"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import posixpath
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .. import _api, _go
from .._errors import CheckpointError, Error, FileError, NothingSavedError, renamed, wrong_type
from .._paths import encoded_path
from ._config import MAX_CONFIG_BYTES

_Result = TypeVar("_Result")

_OP = "from_pretrained"
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"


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
        self._out_of_reach: Exception | None = None
        is_name = isinstance(name_or_folder, str) and self.name[:1].isalnum()
        if not self.is_local and (not is_name or os.path.lexists(self.name)):
            raise NothingSavedError(f"{_OP}: {self.name!r} is not a folder")

    def _find(self, file: str) -> Path | None:
        """Returns None if there is no such file, or the Hub is out of reach and none is cached."""
        if self.is_local:
            return path if (path := Path(self.name, file)).exists() else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise MissingPackageError(
                f"{_OP}: {self.name!r} is not a folder, and loading by name needs the "
                "huggingface_hub package, which meshcast's extra [models] installs"
            ) from None
        self._out_of_reach = None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            self._out_of_reach = error
        except errors.EntryNotFoundError:
            pass
        except (OSError, ValueError) as error:
            raise self._not_given(file, error) from error
        return None

    def _not_given(self, file: str, cause: Exception) -> NothingSavedError:
        return NothingSavedError(
            f"{_OP}: {self.name!r} is not a folder, and the Hub did not give {file}: {cause}"
        )

    def _first(self, *files: str, hint: str = "") -> Path:
        for file in files:
            if path := self._find(file):
                return path
        if self._out_of_reach:
            raise self._not_given(" or ".join(files), self._out_of_reach) from self._out_of_reach
        raise NothingSavedError(f"{_OP}: {self.name} has no {files[0]}{hint}")

    def config(self) -> dict[str, Any]:
        """Returns what config.json holds."""
        try:
            path = self._first(_CONFIG)
        except NothingSavedError as error:
            if error.__cause__ is None:
                self._refuse_adapter()
            raise
        self._refuse_adapter()
        return _read_object(path)

    def _refuse_adapter(self) -> None:
        if self._find(_ADAPTER):
            raise CheckpointError(
                f"{_OP}: {self.name} has an {_ADAPTER}, and adapters are not supported; "
                "merge it into the weights, and save those to a folder without it"
            )

    def weights(self, file: str) -> bytes:
        """Returns the path of the file or the index that is named, or else of the usual one."""
        if self.is_local and not file:
            path = Path(self.name)
        else:
            files = [file] if file else [_WEIGHTS, _INDEX]
            path = self._first(*files, hint="; pickles are not read")
        where = encoded_path(_OP, path)
        if not self.is_local and path.name.endswith(".json"):
            for part in _in_our_name(lambda: _go.model_files(where)):
                self._first(posixpath.join(posixpath.dirname(file), part))
        return where


def write_config(op: str, folder: str, config: dict[str, Any]) -> None:
    """Replaces config.json whole. Each process of a job may do so."""
    temporary = Path(folder, f".{_CONFIG}.{uuid.uuid4().hex}")
    try:
        temporary.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        temporary.replace(Path(folder, _CONFIG))
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise FileError(f"{op}: cannot write {Path(folder, _CONFIG)}: {error.strerror}") from error


def _in_our_name(read: Callable[[], _Result]) -> _Result:
    try:
        return read()
    except CheckpointError as error:
        raise renamed(error, _OP) from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        # A pipe would wait for ever.
        if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it must be an ordinary file of at most {MAX_CONFIG_BYTES} bytes")
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{_OP}: {path} cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{_OP}: {path} must hold a JSON object")
    return found
