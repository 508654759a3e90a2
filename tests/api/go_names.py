"""The exported names of the Go packages that another module can import."""

import json

from ckit import ROOT, run


def names():
    command = "env", "CGO_ENABLED=0", "go", "run", "./tests/api/gonames"
    return json.loads(run(*command, cwd=ROOT).stdout)
