"""Records the public names as they are now, unless that would break the promise of an old one."""

import sys

from api import LANGUAGES, broken, recorded, snapshot_path

current = {language: module.names() for language, module in LANGUAGES.items()}
faults = [f for each in current for f in broken(each, recorded(each), current[each])]
if faults:
    sys.exit("\n".join([*faults, "nothing was recorded"]))
for language, names in current.items():
    snapshot_path(language).write_text("".join(f"{n}: {names[n]}\n" for n in sorted(names)))
