#!/bin/sh
# Builds, installs and removes the C SDK. The Makefile runs it, from the repository's root:
#   sdk.sh build LIB
#   sdk.sh install|uninstall LIB DESTDIR PREFIX LIBDIR
set -eu
action=$1 built=$2

version=$(sed -n 's/^__version__ = "\(.*\)"$/\1/p' python/meshcast/_version.py)
abi=$(sed -n 's/^#define MC_ABI_VERSION //p' pyapi/include/meshcast.h)
# The ABI only grows, so the SONAME stays, and the file's name tells how far it has grown.
soname=libmeshcast.so.1
library=$soname.$abi
notices=THIRD-PARTY-NOTICES.txt

add_links() {
    ln -sf "$library" "$1/$soname"
    ln -sf "$soname" "$1/libmeshcast.so"
}

if [ "$action" = build ]; then
    CGO_ENABLED=1 go build -buildmode=c-shared -trimpath -buildvcs=false -gcflags=all=-dwarf=false \
        -ldflags="-s -extldflags=-Wl,-soname,$soname" -o "$built/$library" ./pyapi/libmeshcast
    # The real header replaces the one that cgo writes.
    rm -f "$built/$soname.h"
    cp pyapi/include/meshcast.h "$built"
    add_links "$built"
    go tool notices -o "$built/$notices" ./pyapi/libmeshcast
    exit
fi

# Spells a path from the root with no "." or "..", and no slash at its end. The root itself is empty.
absolute() (
    case $1 in /*) path=$1 ;; *) path=$2/$1 ;; esac
    set -f
    IFS=/ plain=
    for part in $path; do
        case $part in "" | .) ;; ..) plain=${plain%/*} ;; *) plain=$plain/$part ;; esac
    done
    printf %s "$plain"
)

# Gives the way from one such path to another.
relative() (
    from=$1 way=
    until case $2/ in "$from"/*) true ;; *) false ;; esac; do
        from=${from%/*} way=$way/..
    done
    way=$way${2#"$from"}
    printf %s "${way#/}"
)

# A shell leaves the tilde in PREFIX=~/.local to make, which leaves it too.
expanded() {
    case $1 in "~" | "~/"*) printf %s "$HOME${1#"~"}" ;; *) printf %s "$1" ;; esac
}

prefix=$(absolute "$(expanded "${4:-/}")" "$PWD")
libdir=$(absolute "$(expanded "$5")" "$prefix")
stage=$(expanded "$3")
lib=$stage$libdir include=$stage$prefix/include doc=$stage$prefix/share/doc/meshcast
cmake=$lib/cmake/meshcast

if [ "$action" = uninstall ]; then
    rm -f "$lib/libmeshcast.so" "$lib/$soname" "$lib/$soname".[0-9]* "$lib/pkgconfig/meshcast.pc" \
        "$cmake/meshcast-config.cmake" "$cmake/meshcast-config-version.cmake" "$include/meshcast.h" "$doc/$notices"
    rmdir "$cmake" "$doc" 2>/dev/null || true
    exit
fi

for file in "$library" meshcast.h "$notices"; do
    [ -f "$built/$file" ] || { echo "$built/$file is missing; run make lib" >&2; exit 1; }
done

# The package files know only the way from the library to the prefix, so the whole tree can move.
to_prefix=$(relative "$libdir" "$prefix" | sed 's/[\\&|]/\\&/g')
fill() {
    sed -e "s|@VERSION@|$version|" -e "s|@ABI@|$abi|" -e "s|@SONAME@|$soname|" -e "s|@TO_PREFIX@|${to_prefix:-.}|" "pyapi/sdk/$1.in" >"$2/$1"
    chmod 644 "$2/$1"
}

umask 022
mkdir -p "$lib/pkgconfig" "$cmake" "$include" "$doc"
# A program that has the old library mapped must not see it change, nor a new one find half of it.
install -m 755 "$built/$library" "$lib/.$library.new"
mv -f "$lib/.$library.new" "$lib/$library"
add_links "$lib"
install -m 644 "$built/meshcast.h" "$include"
install -m 644 "$built/$notices" "$doc"
fill meshcast.pc "$lib/pkgconfig"
fill meshcast-config.cmake "$cmake"
fill meshcast-config-version.cmake "$cmake"
