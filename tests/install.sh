#!/usr/bin/env bash
# Installs the last commit as users do. Each interpreter given builds a wheel, and all of them run each wheel.
set -euo pipefail
unset PYTHONPATH
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
clone="$work/a clone"
git clone --quiet "$repository" "$clone"

# Each interpreter has one environment, in which the package is used from a folder without the sources.
try() {
    local python=$1 source=$2 origin=$3 venv
    venv=$work/venv-$("$python" -c 'import sys; print(sys.hexversion)')
    [[ -d $venv ]] || "$python" -m venv "$venv"
    "$venv/bin/pip" uninstall --quiet --quiet --yes meshcast
    "$venv/bin/pip" install --quiet "$source"
    (
        cd "$venv"
        bin/python "$clone/examples/quickstart.py" | grep "losses agree" >/dev/null
        bin/python "$clone/examples/train_gpt.py" --mesh 2x2 --steps 3 --sample 3 | grep "3/3" >/dev/null
        bin/python -c 'import importlib.metadata as m, meshcast; assert m.version("meshcast") == meshcast.__version__'
        bin/python "$clone/tests/reference_counts.py" >/dev/null
    )
    echo "ok: $("$python" --version) runs $origin"
}

# The extra xla alone must be enough for that device.
try_xla() {
    local python=$1 requirement=$2 origin=$3 venv
    venv=$(mktemp -d "$work/xla.XXXX")
    "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet "$requirement"
    (
        cd "$venv"
        MESHCAST_CACHE_DIR=$venv/cache bin/python "$clone/examples/train_gpt.py" --device xla_cpu --steps 1 --sample 1 | grep "1/1" >/dev/null
    )
    echo "ok: $origin trains on xla_cpu"
}

inspect() {
    local wheel=$1 contents libraries bytes
    [[ $wheel == *-cp311-abi3-manylinux* ]] || { echo "$wheel is not cp311-abi3-manylinux"; exit 1; }
    contents=$(mktemp -d "$work/wheel.XXXX")
    "$clone/.tools/packager/bin/python" -m zipfile --extract "$wheel" "$contents"
    ls "$contents"/meshcast/{py.typed,_c.pyi,include/meshcast.h,THIRD-PARTY-NOTICES.txt} >/dev/null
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

for builder in "$@"; do
    # The wheel is built from the sdist, so this tries both.
    rm -rf "$clone/.tools/packager"
    make --silent -C "$clone" wheel PYTHON="$builder" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
    inspect "$clone"/build/*.whl
    for python in "$@"; do
        try "$python" "$clone"/build/*.whl "the wheel of $("$builder" --version)"
    done
done
try "$1" "git+file://$repository" "an install from git"
try_xla "$1" "$(echo "$clone"/build/*.whl)[xla]" "the wheel"
# With a name and an extra, older versions of pip want a host in the URL.
try_xla "$1" "meshcast[xla] @ git+file://localhost$repository" "an install from git"
