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
    (cd "$venv" && bin/python -c 'import importlib.metadata as m, meshcast; assert m.version("meshcast") == meshcast.__version__')
    echo "ok: $("$python" --version) from $source"
}

inspect() {
    local wheel=$1 contents libraries bytes
    [[ $wheel == *-cp311-abi3-manylinux* ]] || { echo "$wheel is not cp311-abi3-manylinux"; exit 1; }
    contents=$(mktemp -d "$work/wheel.XXXX")
    "$clone/.tools/packager/bin/python" -m zipfile --extract "$wheel" "$contents"
    ls "$contents"/meshcast/{py.typed,_c.pyi,include/meshcast.h} >/dev/null
    libraries=$(readelf --dynamic "$contents/meshcast/_c.abi3.so" | sed -n 's/.*NEEDED.*\[\(.*\)\]/\1/p')
    # The loader, and on older systems these three libraries, are parts of libc.
    if grep -Ev '^(libc|libdl|libpthread|libresolv)\.so|^ld-linux' <<<"$libraries"; then
        echo "$wheel links more than libc"
        exit 1
    fi
    bytes=$(wc -c <"$wheel")
    ((bytes < 15000000)) || { echo "$wheel has $bytes bytes, which is 15 MB or more"; exit 1; }
    echo "ok: ${wheel##*/} has $bytes bytes and links" $libraries
}

# The wheel is built from the sdist, so this tries both.
make --silent -C "$clone" wheel PYTHON="$1" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
inspect "$clone"/build/*.whl
for python in "$@"; do
    try "$python" "$clone"/build/*.whl
    try "$python" "git+file://$repository"
done
