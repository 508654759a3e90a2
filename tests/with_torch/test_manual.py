"""The manual's examples that need PyTorch run."""

import sys

import pytest

from docs import TORCH_PAGES
from mpikit import launch


@pytest.mark.parametrize("page", TORCH_PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    launch([sys.executable, "-m", "docs", page], 0, cwd=tmp_path, timeout=600).succeeded()
