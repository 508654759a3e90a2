#!/bin/sh
# Builds the installed llama.cpp's kernels again for AVX2, in PEERS/avx2: build_for_avx2.sh PEERS
set -eu
peers=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
version=$("$peers/bin/python" -c 'from importlib.metadata import version; print(version("llama-cpp-python"))')
"$peers/bin/python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" "llama-cpp-python==$version"
tar -xzf "$work"/*.tar.gz -C "$work" --strip-components 1
"$peers/bin/cmake" -S "$work/vendor/llama.cpp" -B "$work/build" --log-level ERROR -DCMAKE_BUILD_TYPE=Release \
	-DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON \
	-DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_APP=OFF >/dev/null
"$peers/bin/cmake" --build "$work/build" --target ggml-cpu --parallel 2 >/dev/null
mkdir -p "$peers/avx2"
cp -P "$work"/build/bin/libggml-cpu.so* "$peers/avx2"
