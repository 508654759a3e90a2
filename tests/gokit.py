"""Talks to Go's models, which run in a process of their own. Their benchmark uses this too."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def driver(**variables: str) -> Iterator[Callable[..., Any]]:
    """Yields what sends the fields of a request in internal/testkit/modeldriver, for its reply."""
    with tempfile.TemporaryDirectory() as folder:
        build = ["go", "build", "-o", f"{folder}/driver", "./internal/testkit/modeldriver"]
        subprocess.run(["env", "CGO_ENABLED=0", *build], cwd=ROOT, check=True)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(f"{folder}/driver", env=os.environ | variables, **pipes) as running:

            def ask(**request: Any) -> Any:
                assert running.stdin
                assert running.stdout
                running.stdin.write(json.dumps(request, default=str).encode() + b"\n")
                running.stdin.flush()
                reply = json.loads(running.stdout.readline())
                if reply["Error"] and "CancelAfter" not in request:
                    raise RuntimeError(reply["Error"])
                return reply

            yield ask
