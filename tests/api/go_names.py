"""The exported names of the Go packages that another module can import."""

import json

from ckit import ROOT, run


def names():
    return json.loads(run("go", "run", "./tests/api/gonames", cwd=ROOT).stdout)
