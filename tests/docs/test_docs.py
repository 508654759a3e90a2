"""The manual's examples run, and what it points at exists."""

import re
import sys

import pytest

from docs import PAGES, ROOT, TORCH_PAGES, blocks
from mpikit import launch

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_page(page, folder):
    return launch([sys.executable, "-Werror", "-m", "docs", page], 0, cwd=folder, timeout=600)


@pytest.mark.parametrize("page", sorted({*PAGES} - {*TORCH_PAGES}), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_page(page, tmp_path).succeeded()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n```python\nprint(x)  # 2\n```", "page.md:5"),
        ("```python\nprint(1)\n```\n```text output\n2\n```", "it printed"),
        ("```c\nmc_unknown();\n```", "no excerpt"),
        ("```sh run\nfalse\ntrue\n```", "status 1"),
        ("```py\n```", "no such kind"),
    ],
)
def test_a_wrong_example_is_noticed(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    run_page(tmp_path / "page.md", tmp_path).failed(complaint)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
    commands = "\n".join(block.code for block in blocks(text) if block.kind == "sh")
    named = re.findall(r"^make ([\w-]+)", commands, re.M) + re.findall(r"`make ([\w-]+)", text)
    assert set(named) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
