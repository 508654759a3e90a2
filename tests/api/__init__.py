"""The promise that public names stay as they are.

python.txt, go.txt and c.txt have a line for each name: the name, a colon and what it is. The test
fails if a line is no longer true. ``make record-api`` adds the lines of new names.
"""

from pathlib import Path

from api import c_names, go_names, python_names

LANGUAGES = {"python": python_names, "go": go_names, "c": c_names}


def snapshot_path(language):
    return Path(__file__).with_name(f"{language}.txt")


def recorded(language):
    return dict(line.split(": ", 1) for line in snapshot_path(language).read_text().splitlines())


def broken(language, old, new):
    """Describes each name in old that is gone from new, or that its callers could tell apart."""
    extends = getattr(LANGUAGES[language], "extends", lambda was, now: False)
    return [
        f"{name} was {was}, and is {new.get(name, 'gone')}"
        for name, was in old.items()
        if name not in new or not (new[name] == was or extends(was, new[name]))
    ]
