#!/usr/bin/env bash
# Installs the last commit as users do, with each interpreter given, and runs the quickstart.
set -euo pipefail
unset PYTHONPATH
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
clone="$work/a clone"
git clone --quiet "$repository" "$clone"

# Installs into a new environment, and uses the package from a folder without the sources.
try() {
    local python=$1 source=$2 venv
    venv=$(mktemp -d "$work/venv.XXXX")
    "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet "$source"
    (cd "$venv" && bin/python "$clone/examples/quickstart.py" | grep "losses agree")
    echo "ok: $("$python" --version) from $source"
}

inspect() {
    local wheel=$1 contents libraries
    [[ $wheel == *-cp311-abi3-* ]] || { echo "$wheel is not cp311-abi3"; exit 1; }
    contents=$(mktemp -d "$work/wheel.XXXX")
    "$builder" -m zipfile --extract "$wheel" "$contents"
    ls "$contents"/meshcast/{py.typed,_c.pyi,include/meshcast.h} >/dev/null
    libraries=$(readelf --dynamic "$contents/meshcast/_c.abi3.so" | sed -n 's/.*NEEDED.*\[\(.*\)\]/\1/p')
    # The loader, and on older systems these three libraries, are parts of libc.
    if grep -Ev '^(libc|libdl|libpthread|libresolv)\.so|^ld-linux' <<<"$libraries"; then
        echo "$wheel links more than libc"
        exit 1
    fi
    echo "ok: ${wheel##*/} links" $libraries
}

"$1" -m venv "$work/builder"
builder="$work/builder/bin/python"
"$builder" -m pip wheel --quiet --no-deps --wheel-dir "$work/wheel" "$clone"
inspect "$work"/wheel/*.whl
for python in "$@"; do
    try "$python" "$work"/wheel/*.whl
    try "$python" "git+file://$repository"
done

"$builder" -m pip install --quiet hatchling
(cd "$clone" && "$builder" -m hatchling build --target sdist --directory "$work/sdist")
"$builder" -m pip wheel --quiet --no-deps --wheel-dir "$work/rebuilt" "$work"/sdist/*.tar.gz
inspect "$work"/rebuilt/*.whl
