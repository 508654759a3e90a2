"""Draws a tensor's layout."""

from __future__ import annotations

import sys

from .. import _go
from .._errors import wrong_type
from .._tensor import Tensor


def visualize(x: Tensor) -> None:
    """Draws which rank holds which block of x, in a terminal or a notebook. It moves no data."""
    if not isinstance(x, Tensor):
        raise wrong_type("visualize", "x", "a tensor", x)
    text = _go.tensor_visualize(x)
    # A notebook has imported IPython already.
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        html = _go.tensor_visualize_html(x)
        ipython.display.display({"text/plain": text, "text/html": html}, raw=True)
    else:
        print(text)
