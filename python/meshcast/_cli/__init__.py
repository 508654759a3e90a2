"""The command line. Each subcommand is a module with ``describe(parser)`` and ``run(options)``."""

from __future__ import annotations

import argparse
import os
import sys

from .._version import __version__
from . import audit, checkpoint, devices, plan

_COMMANDS = {"audit": audit, "checkpoint": checkpoint, "devices": devices, "plan": plan}


def main() -> int:
    """Runs the subcommand that the command line names, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m meshcast")
    parser.add_argument("--version", action="version", version=f"meshcast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(refuse=command.error)
        module.describe(command)
    options = parser.parse_args()
    # An audit whose report is cut short has not passed.
    status = int(options.command == "audit")
    try:
        status = int(_COMMANDS[options.command].run(options))
        if sys.stdout and not sys.stdout.closed:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has all that it wants. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return status
