"""Runs the examples in the manual. A page's blocks run in order, in a folder with only examples/.

python        runs, with the names of the earlier blocks; ``print(x)  # 3`` must print that literal
go            a program is built without cgo, in a module outside the repository, and run
c, other go   must be an excerpt of a file that the tests run
sh run        runs in bash; a plain ``sh`` block, which installs or needs other machines, does not
text output   must be what the block before it printed

A block whose first line is a comment with a file's name is saved for a later ``sh run`` to use.
"""

import re
from typing import NamedTuple

from mpikit import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The tests that have PyTorch run these pages.
TORCH_PAGES = [page for page in PAGES if page.name.startswith("pytorch")]


class Block(NamedTuple):
    kind: str
    line: int
    code: str


def blocks(text):
    for found in re.finditer(r"^```(.*)\n((?s:.*?))^```$", text, re.M):
        yield Block(found[1], text.count("\n", 0, found.start()) + 2, found[2])
