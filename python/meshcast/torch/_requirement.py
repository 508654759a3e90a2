"""Says so if PyTorch is missing or too old, before anything else can fail less clearly."""

import re

OLDEST = (2, 11)
_REMEDY = 'in a clone of meshcast, run pip install ".[torch]"'

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"meshcast.torch needs PyTorch; {_REMEDY}", name="torch") from None

if tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2])) < OLDEST:
    raise ImportError(
        f"meshcast.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or newer, "
        f"but this is {torch.__version__}; {_REMEDY}"
    )
