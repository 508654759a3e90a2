"""Inspects, verifies or merges a checkpoint, a model folder or a safetensors file."""

from __future__ import annotations

import argparse
import sys

from .. import _api, _go
from .._errors import Error
from .._paths import encoded_path

_ACTIONS = {
    "inspect": "list the tensors, plain values and files, without reading the data",
    "verify": "read everything, and check every checksum",
    "merge": "write the tensors as one plain safetensors file",
}


def describe(parser: argparse.ArgumentParser) -> None:
    """Adds the subcommand's arguments."""
    actions = parser.add_subparsers(dest="action", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("path")
        if name == "merge":
            action.add_argument("output")
            action.add_argument("--key", default="", help="take only what is under it, as in model")


def run(options: argparse.Namespace) -> int:
    """Returns 1, with the cause on stderr, if the files cannot be used."""
    try:
        report = _report(options).rstrip()
    except Error as error:
        print(error, file=sys.stderr)
        return 1
    # A name may have letters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _report(options: argparse.Namespace) -> str:
    path = encoded_path(options.action, options.path)
    if options.action == "inspect":
        return _go.checkpoint_inspect(path)
    if options.action == "verify":
        return _go.checkpoint_verify(path)
    output, key = encoded_path("merge", options.output), _api.text("merge", "key", options.key)
    return _go.checkpoint_merge(path, output, key)
