"""Public names stay as they are, and each Python one has a docstring and a type."""

import inspect
import os
import re
import sys

import pytest

from api import LANGUAGES, broken, c_names, python_names, recorded
from ckit import HEADER, ROOT, run


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_recorded_name_is_gone_or_changed(language):
    old = recorded(language)
    assert len(old) > 100
    assert broken(language, old, LANGUAGES[language].names()) == []


@pytest.mark.parametrize(
    ("now", "allowed"),
    [
        ("def (x: int, n: int = 1, m: int = 2, *, on: bool = True) -> int", True),
        ("def (x: int, n: int = 1, *, off: bool = False, on: bool = True) -> int", True),
        ("def (x: int | None = None, n: int = 1, *, on: bool = True) -> int", True),
        ("def (x: str | None = None, n: int = 1, *, on: bool = True) -> int", False),
        ("def (x: int, n: int = 1, *, on: bool | None = True) -> int", True),
        ("def (x: int, n: int = 1, *, on: str = True) -> int", False),
        ("def (x: int, m: int = 2, n: int = 1, *, on: bool = True) -> int", False),
        ("def (x: int, n: int = 1, *, on: bool = True, needed: int) -> int", False),
        ("def (x: int, /, n: int = 1, *, on: bool = True) -> int", False),
        ("def (y: int, n: int = 1, *, on: bool = True) -> int", False),
        ("def (x: int, n: int = 2, *, on: bool = True) -> int", False),
        ("def (x: int, n: int = 1, *, on: bool = True) -> str", False),
        ("def (x: int, n: int = 1) -> int", False),
        ("attribute", False),
    ],
)
def test_a_python_function_may_only_gain_optional_parameters(now, allowed):
    old = {"f": "def (x: int, n: int = 1, *, on: bool = True) -> int"}
    assert (broken("python", old, {"f": now, "g": "module"}) == []) == allowed
    assert broken("python", old, {}) == [f"f was {old['f']}, and is gone"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("MC_ERROR_DEVICE,\n", "MC_ERROR_DEVICE, MC_ERROR_NEW,\n", None),
        (")\n\n/* ======== It ends", ") X(new)\n\n/* ======== It ends", None),
        ("MC_ABI_VERSION 2", "MC_ABI_VERSION 3", None),
        ("MC_ERROR_OS,", "MC_ERROR_NEW, MC_ERROR_OS,", "MC_ERROR_OS"),
        ("X(trace_save)", "X(new) X(trace_save)", "mc_api.trace_save"),
        ("(uint64_t seed)", "(int32_t seed)", "mc_manual_seed"),
        ("int64_t bytes;", "int32_t bytes;", "mc_collective"),
        ("int64_t mc_handle;", "int32_t mc_handle;", "mc_handle"),
        ("MC_MAX_DIMS 32", "MC_MAX_DIMS 64", "MC_MAX_DIMS"),
    ],
)
def test_the_c_abi_may_only_grow_at_its_ends(old, new, named):
    header = HEADER.read_text()
    assert old in header
    faults = broken("c", c_names.names(), c_names.names(header.replace(old, new)))
    assert (faults[0].split()[0] if faults else None) == named


def test_every_name_in_the_header_is_seen():
    assert set(re.findall(r"\b(?:mc|MC)_\w+", HEADER.read_text())) - set(c_names.names()) == {
        "MC_IMPLEMENTATION"
    }


def test_every_python_name_has_a_docstring():
    def lacks_one(name, value):
        is_field = inspect.ismemberdescriptor(value) or type(value).__name__ == "_tuplegetter"
        # A constant is described by its class, and a special method by Python.
        return not (is_field or name.endswith("__") or value is None or value.__doc__)

    assert [name for name, value in python_names.objects().items() if lacks_one(name, value)] == []


def test_every_python_function_is_annotated():
    def untyped(function):
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
        return signature.empty in [signature.return_annotation, *(p.annotation for p in parameters)]

    functions = {n: getattr(v, "fget", v) for n, v in python_names.objects().items()}
    # Dataclasses and named tuples generate some.
    written = {n: f for n, f in functions.items() if inspect.isfunction(f)}
    written = {n: f for n, f in written.items() if f.__code__.co_filename.startswith(str(ROOT))}
    assert len(written) > 300
    assert [name for name, function in written.items() if untyped(function)] == []


def test_the_types_agree_with_the_running_package():
    stubtest = sys.executable, "-m", "mypy.stubtest", "meshcast", "--concise"
    options = "--mypy-config-file=pyproject.toml", "--allowlist=tests/api/stubtest_allowlist.txt"
    run(*stubtest, *options, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(ROOT / "python")})
