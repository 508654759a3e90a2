"""Runs the suites that are named, or all of them, and prints a table for each."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

# OpenMP's threads would otherwise spin for 200 ms, into meshcast's turn. NumPy only checks results.
os.environ.update(KMP_BLOCKTIME="5", OPENBLAS_NUM_THREADS="1")

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def run(name: str) -> None:
    from .harness import HEADER

    suite = importlib.import_module(f".suites.{name}", __package__)
    print(f"\n### {str(suite.__doc__).splitlines()[0].rstrip('.')}\n\n{HEADER}")
    for row in suite.rows():
        print(row, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(SUITES))
    names = parser.parse_args().suites or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    if len(names) == 1:
        run(names[0])
        return 0
    # A process for each, so that one suite's memory and process groups cannot affect the next.
    return max(subprocess.call([sys.executable, "-m", "bench", name]) for name in names)


if __name__ == "__main__":
    sys.exit(main())
