"""Runs the examples in the manual. CONTRIBUTING.md says what is done with each kind of block."""

import re
from typing import NamedTuple

from mpikit import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Block(NamedTuple):
    kind: str
    line: int
    code: str

    @property
    def imports_torch(self):
        return self.kind == "python" and bool(re.search(r"^import torch\b", self.code, re.M))


def blocks(text):
    for found in re.finditer(r"^```(.*)\n((?s:.*?))^```$", text, re.M):
        yield Block(found[1], text.count("\n", 0, found.start()) + 2, found[2])


# The tests that have PyTorch run these pages whole.
TORCH_PAGES = [page for page in PAGES if any(b.imports_torch for b in blocks(page.read_text()))]
# The others run these, without the blocks that import it.
PLAIN_PAGES = [page for page in PAGES if not page.name.startswith("pytorch")]
