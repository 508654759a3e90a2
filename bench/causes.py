"""Why targets are missed, as profiles show it. Publishing refuses a miss that has no cause."""

import re

from .row import Row

# For each suite: a pattern for "work | peer", and the cause.
CAUSES: dict[str, dict[str, str]] = {}


def cause_of(suite: str, row: Row) -> str:
    causes, text = CAUSES.get(suite, {}), f"{row.work} | {row.peer_name}"
    return next((cause for pattern, cause in causes.items() if re.search(pattern, text)), "")
