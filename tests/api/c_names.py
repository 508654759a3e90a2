"""The names that meshcast.h declares, with every number and position that a binary depends on."""

import re

from ckit import HEADER

_PROTOTYPE = r"^(?:static inline |__attribute__\S+ )?((?:const )?\w+ \*?)(mc_\w+)(\([^;{]*\))"


def names(header=None):
    text = re.sub(r"/\*.*?\*/|\\\n", "", header or HEADER.read_text(), flags=re.S)
    found = {}
    for name, parameters, value in re.findall(r"^#define (MC_\w+)(\(.*?\))?(.*)", text, re.M):
        # The version is meant to grow.
        found[name] = f"macro {parameters or ('' if name == 'MC_ABI_VERSION' else value)}"
    for body in re.findall(r"^enum \{(.*?)\};", text, re.M | re.S):
        number = -1
        for name, given in re.findall(r"(\w+)(?: = (\w+))?", body):
            number = int(given, 0) if given else number + 1
            found[name] = f"constant {number}"
    for body, name in re.findall(r"^typedef struct \w+ (\{.*?^\}) (\w+);", text, re.M | re.S):
        found[name] = "struct" if name == "mc_api" else f"struct {body}"
    for position, name in enumerate(re.findall(r"\bX\((\w+)\)", text)):
        found[f"mc_api.{name}"] = f"entry {position}"
    for declaration in re.findall(r"^typedef (?!struct).*(?=;)", text, re.M):
        found[re.search(r"mc_\w+(?=\)\(|$)", declaration)[0]] = declaration
    for result, name, parameters in re.findall(_PROTOTYPE, text, re.M):
        found[name] = result + parameters
    return {name: " ".join(description.split()) for name, description in found.items()}
