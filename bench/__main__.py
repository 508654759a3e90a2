"""Runs the suites that are named, or all of them, and writes a table of ratios and a chart."""

import argparse
import importlib
import os
import subprocess
import sys

from . import report
from .row import HEADER
from .suites import SUITES

# OpenMP's threads would otherwise spin for 200 ms, into meshcast's turn. NumPy only checks results.
os.environ.update(KMP_BLOCKTIME="5", OPENBLAS_NUM_THREADS="1")


def run(name: str) -> None:
    suite = importlib.import_module(f".suites.{name}", __package__)
    title, _, method = str(suite.__doc__).strip().partition("\n\n")
    table = report.Table(title.rstrip("."), method, [])
    print(f"\n### {table.title}\n\n{HEADER}")
    for row in suite.rows():
        print(row, flush=True)
        table.rows.append(row)
    report.keep(name, table)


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
    # A process for each, so that one suite's memory and process groups cannot affect the next.
    names = args.suites if args.suites or args.publish else SUITES
    child = [sys.executable, "-m", "bench", "--child"]
    for name in names:
        report.forget(name)
    if failed := [name for name in names if subprocess.call([*child, name])]:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    print(f"\nwrote {report.publish() if args.publish else report.write()}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
