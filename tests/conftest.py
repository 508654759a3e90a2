"""Keeps the tests, and the programs that they start, out of the user's own cache."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    if not os.environ.get("MESHCAST_CACHE_DIR"):
        os.environ["MESHCAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
