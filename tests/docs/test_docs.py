"""The manual's examples run, and what it points at exists."""

import functools
import re
import subprocess
import sys
import tomllib

import pytest

import meshcast as mc
from docs import PAGES, PLAIN_PAGES, ROOT, TORCH_PAGES, blocks
from docs.commands import NOT_RUN, STAND_INS, commands
from docs.tiny_models import fill_hub_cache
from mpikit import launch

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Two of Paddle's, and a placeholder.
OTHER_NAMES = {"nn.Layer", "nn.LayerList", "mc_its_name"}


def run_page(page, folder, **variables):
    command = [sys.executable, "-Werror", "-m", "docs", page, "--without-torch"]
    return launch(command, 0, cwd=folder, timeout=600, **variables)


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    fill_hub_cache(folder := tmp_path_factory.mktemp("hub"))
    return folder


@pytest.mark.parametrize("page", PLAIN_PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, hub_cache, tmp_path, request):
    installs = any(each.startswith("make install") for each in commands_of(page))
    library = request.getfixturevalue("plain") if installs else ""
    run_page(page, tmp_path, HF_HUB_CACHE=str(hub_cache), BUILT_LIB=str(library)).succeeded()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n```python\nprint(x, x)  # 1 2\n```", "page.md:5"),
        ("```python\nif 0:\n    print(1)  # 1\n```", "never printed"),
        ("```python\nprint(1)\n```\n```text output\n2\n```", "it printed"),
        ("```python\nprint(1)\n```\n```text part\n2\n```", "it printed"),
        ("```python\n# a.py\n```", "no command uses"),
        ("```c\nmc_unknown();\n```", "no excerpt"),
        ("```sh\nmake demo\nfalse\ntrue\n```", "status 1"),
        ("```text\n```", "no such kind"),
    ],
)
def test_a_wrong_example_is_noticed(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    run_page(tmp_path / "page.md", tmp_path).failed(complaint)


def commands_of(page):
    shell = (block.code for block in blocks(page.read_text()) if block.kind == "sh")
    return [command for code in shell for command in commands(code)]


def test_each_exception_is_for_a_command_of_the_manual():
    written = [command for page in PAGES for command in commands_of(page)]
    for pattern in [*NOT_RUN, *STAND_INS]:
        assert any(re.search(pattern, command) for command in written), pattern
    subprocess.run(["bash", "-n"], input="\n".join(written), text=True, check=True)


@each_page
def test_no_code_escapes_the_runner(page):
    assert page in PLAIN_PAGES or page in TORCH_PAGES
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)
    assert not re.findall(r"```.*|~~~.*|(?<=\n\n)(?:    |\t).*", prose)


@functools.cache
def source_code():
    patterns = "python/**/*.py", "tests/**/*.py", "[!.]*/**/*.go", "*.go", "pyapi/include/*.h"
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@each_page
def test_the_names_exist(page):
    text, code = page.read_text(), source_code()
    for name in set(re.findall(r"\b(?:MESHCAST|MC|mc)_\w+", text)):
        assert name in code or name in OTHER_NAMES, name
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"pip install .*?\[(.*?)\]", text):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    modules = {"mc": mc, "dist": mc.dist, "nn": mc.nn, "F": mc.nn.functional, "optim": mc.optim}
    in_go = "".join(path.read_text() for path in ROOT.glob("*.go"))
    for module, name in set(re.findall(rf"`({'|'.join(modules)})\.(\w+)", text)):
        is_go = module == "mc" and name[0].isupper() and re.search(rf"\b{name}\b", in_go)
        is_foreign = f"{module}.{name}" in OTHER_NAMES
        assert hasattr(modules[module], name) or is_go or is_foreign, f"{module}.{name}"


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
    shell = "\n".join(commands_of(page))
    named = re.findall(r"^make ([\w-]+)", shell, re.M) + re.findall(r"`make ([\w-]+)", text)
    assert set(named) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
