"""Runs the suites that are named, or all of them, and writes a table of ratios and a chart."""

import argparse
import importlib
import os
import subprocess
import sys
import time

from . import peers, processor, report
from .row import HEADER, Table
from .suites import CAPPED, SUITES, UNTUNED

# OpenMP's threads would otherwise spin for 200 ms, into meshcast's turn. NumPy only checks results.
os.environ.update(KMP_BLOCKTIME="5", OPENBLAS_NUM_THREADS="1")


def run(name: str) -> None:
    suite = importlib.import_module(f".suites.{name.removesuffix(CAPPED)}", __package__)
    title, _, method = str(suite.__doc__).strip().partition("\n\n")
    title = title.rstrip(".")
    if processor.is_capped():
        title, method = f"{title}, held to AVX2", ""
    print(f"\n### {title}\n\n{HEADER}", flush=True)
    rows = []
    for row in suite.rows():
        print(row, flush=True)
        rows.append(row)
    report.keep(name, Table(title, method, processor.name(), peers.blas(), rows))


def run_apart(name: str) -> bool:
    """Runs a suite in a new process, so that its memory and process groups affect no other."""
    report.forget(name)
    variables = {} if name in UNTUNED else peers.fastest(name.endswith(CAPPED))
    start, command = time.monotonic(), [sys.executable, "-m", "bench", "--child", name]
    passed = subprocess.call(command, env=os.environ | variables) == 0
    print(f"\n{name} took {time.monotonic() - start:.0f} s", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(SUITES))
    parser.add_argument(
        "--publish",
        action="store_true",
        help="run only the suites named, then put every suite's latest results in the manual",
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    if args.child:
        run(*args.suites)
        return 0
    names = args.suites if args.suites or args.publish else SUITES
    if failed := [name for name in names if not run_apart(name)]:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    print(f"\nwrote {report.publish() if args.publish else report.write()}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
