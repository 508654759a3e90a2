"""The exported names of the root Go package, and of the types that it exposes."""

import json

from ckit import ROOT, run


def names():
    return json.loads(run("go", "run", "./tests/api/gonames", cwd=ROOT).stdout)
