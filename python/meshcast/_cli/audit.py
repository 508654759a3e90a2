"""Runs a script and reports what it converted and moved, by source line."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TextIO

from .. import _c, _go, dist
from .._runtime import sync
from .._trace import Trace
from .script import run_script


def describe(parser: argparse.ArgumentParser) -> None:
    """Adds the options."""
    parser.usage = "%(prog)s [options] script.py [args ...]"
    parser.add_argument(
        "--json", action="store_true", help="report in JSON; the script then prints to stderr"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail on any implicit conversion, or gather for lack of a sharding rule",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report to a file")
    parser.add_argument("--timeline", type=Path, metavar="FILE", help="save a Perfetto timeline")
    parser.add_argument("argv", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(options: argparse.Namespace) -> int:
    """Audits the script, and returns the exit status."""
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        options.refuse("name the script to run")
    # The script may change folder, and a bad path should not cost a whole run.
    timeline = options.timeline and options.timeline.absolute()
    try:
        source = Path(argv[0]).read_bytes()
        for path in filter(None, [options.output, timeline]):
            if path.exists() and path.samefile(argv[0]):
                options.refuse(f"{path} is the script, which would be overwritten")
            path.open("a").close()
        destination = _open_destination(options)
    except OSError as error:
        options.refuse(str(error))

    trace = Trace()
    _go.trace_every_thread(trace._trace)
    status = run_script(source, argv)
    if _c.forked():
        return status
    if status == 0:
        sync()
    # Every process of a job has the same trace.
    if dist.process_index() > 0:
        return status
    for stream in (sys.stdout, sys.__stdout__):
        if stream and not stream.closed:
            stream.flush()
    with destination:
        print(_as_json(trace, status) if options.json else trace.summary(), file=destination)
    if timeline:
        trace.save(timeline)
    return status or int(options.strict and _complain(trace))


def _open_destination(options: argparse.Namespace) -> TextIO:
    if options.output:
        return open(options.output, "w", encoding="utf-8")
    # The report gets a descriptor of its own, whatever the script does to sys.stdout.
    destination = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    if options.json:
        os.dup2(2, 1)
    return destination


def _as_json(trace: Trace, status: int) -> str:
    conversions = [
        {**c._asdict(), "mesh": {"shape": c.mesh.shape, "process_ids": c.mesh.process_ids}}
        for c in trace.conversions
    ]
    return json.dumps(
        {
            "exit_status": status,
            "conversions": conversions,
            "collectives": [c._asdict() for c in trace.collectives],
            "fallbacks": [f._asdict() for f in trace.fallbacks],
            "launches": trace.launches,
        }
    )


def _complain(trace: Trace) -> bool:
    """Prints each distinct finding, and returns whether there is one."""
    findings = [f"{c.site}: {c.op}: {c.argument} was converted" for c in trace.conversions]
    findings += [
        f"{c.site}: {c.op}: {c.kind} for lack of a sharding rule"
        for c in trace.collectives
        if c.no_rule
    ]
    findings += [f"{f.site}: {f.op}: run by PyTorch" for f in trace.fallbacks]
    for finding in dict.fromkeys(findings):
        print(finding if finding.isprintable() else repr(finding), file=sys.stderr)
    return bool(findings)
