# Every target installs what it needs into this folder, given Go, a C compiler and Python 3.11+.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EFFORT := plain
GOLANGCI_LINT ?= .tools/golangci-lint
PEERS ?= bench/.peers
OPENMPI ?= .tools/openmpi
TORCH ?= .tools/torch
PACKAGER ?= .tools/packager
CUDA ?= .tools/cuda
ARM ?= .tools/arm
# For a GPU: an interpreter with the cuda extra and pytest, and for the benchmark, CUDA's PyTorch and JAX.
GPU_PYTHON ?= $(PYTHON)
LIB ?= build/lib
PREFIX ?= /usr/local
# Absolute, or within PREFIX.
LIBDIR ?= lib
FUZZTIME ?= 5m
# Processes for pytest. With 0, it runs the tests in its own.
WORKERS ?= auto
PYTEST = -m pytest -q --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal
# Each setting of cgo has everything compiled again, so the tests keep to one. make race has the other, and make lint runs vet.
GO_TEST := CGO_ENABLED=0 go test -vet=off
# The compiler is quicker if it collects garbage less often. Tests keep the default, since some are about collecting.
GO := CGO_ENABLED=0 GOGC=400 go
GO_TEST_ON_XLA := PATH="$(abspath $(BIN)):$$PATH" MESHCAST_CACHE_DIR="$(CURDIR)/build/cache" $(GO_TEST) -count=1 -timeout 30m
JOBS_ON_XLA = MESHCAST_DEVICE=xla_cpu $(BIN)/python $(PYTEST) tests/processes/test_diagnosis.py tests/processes/test_jobs.py

.PHONY: demo test audit test-go test-static test-python test-xla test-sweeps test-torch test-install test-arm test-h100-compile test-gpu gpu-tests test-models test-serve test-openmpi test-namespaces race fuzz lint build build-pgo lib install uninstall generate profile wheel record-api bench clean

# Its build is not optimised, so that it starts sooner. The other targets replace it.
demo: EFFORT := draft
demo: export CGO_CFLAGS += -O0
demo: $(VENV)/minimal
	$(BIN)/python pyapi/build_extension.py --effort $(EFFORT)
	PYTHONPATH=python $(BIN)/python examples/quickstart.py

# The Go tests of one package take one core, so two parts run side by side, once what both need is compiled.
test: build $(VENV)/ready
	$(GO) build ./...
	$(MAKE) -o build -o $(VENV)/ready -j2 test-go test-xla test-static
	$(MAKE) -o build -o $(VENV)/ready test-python

test-go:
	$(GO) build ./...
	$(GO_TEST) ./...
	MESHCAST_KERNELS=avx2 $(GO_TEST) -count=1 ./tensor
	MESHCAST_KERNELS=portable $(GO_TEST) -count=1 ./tensor

test-python: build $(VENV)/ready
	$(BIN)/python $(PYTEST) -m "not sweep"

# The tag adds the Go tests that need XLA's CPU plugin, which Go finds through the python3 on the PATH.
test-xla: build $(VENV)/ready
	$(GO_TEST_ON_XLA) -tags xla -run XLA ./ops ./tests/dist ./compile ./checkpoint ./examples/train_gpt ./tests/audit/goapi
	$(JOBS_ON_XLA) -m "not sweep"

# The tag has everything compiled again.
test-static:
	$(GO) test -vet=off -tags meshcast_static ./tests/static ./examples/serve

# Repeats sweeps of make test under other settings, and at larger sizes. The two runs of Go take a core each.
test-sweeps: build $(VENV)/ready
	MESHCAST_KERNELS=portable $(GO_TEST) -count=1 ./ops & \
	MESHCAST_DEVICE_COUNT=4 $(GO_TEST_ON_XLA) -tags xla -run XLA ./ops; status=$$?; wait $$! && exit $$status
	MESHCAST_FUSION=0 $(BIN)/python $(PYTEST) tests/audit --ignore tests/audit/test_xla_audit.py
	MESHCAST_FUSION=all $(BIN)/python $(PYTEST) tests/audit --ignore tests/audit/test_xla_audit.py
	$(BIN)/python $(PYTEST) -m sweep
	$(JOBS_ON_XLA) -m sweep

# Checks meshcast.torch, and our ops, modules and tiny models against PyTorch and transformers. It needs micromamba, to install PyTorch's CPU build.
test-torch: build $(VENV)/ready $(TORCH)/ready
	MPIEXEC="$${MPIEXEC:-$(abspath $(BIN))/mpiexec}" $(TORCH)/bin/python $(PYTEST) tests/with_torch $(ARGS)

# The Arm kernels under qemu, on a processor without the dot-product extension and on one with it. Emulation is slow, so it samples the ops.
ARM_OPS := astype|gelu|sin|matmul|softmax|layer_norm|dropout
ARM_TEST = CGO_ENABLED=0 GOARCH=arm64 MESHCAST_TEST_KERNELS=$* go test -count=1 -timeout 30m -exec \
	'"$(abspath $(ARM))/bin/qemu-execve-aarch64" -L "$(abspath $(ARM))/aarch64-conda-linux-gnu/sysroot" -cpu $(ARM_CPU_$*)'
ARM_CPU_neon := cortex-a53
ARM_CPU_neon_dotprod := neoverse-n1

test-arm: $(ARM)/ready test-arm-neon test-arm-neon_dotprod
	OBJDUMP="$(abspath $(ARM))/bin/aarch64-conda-linux-gnu-objdump" go test -C internal/kernel/gen -count=1

test-arm-%: $(ARM)/ready
	$(ARM_TEST) ./internal/kernel ./tensor ./internal/weight
	$(ARM_TEST) -run '^TestEveryOp$$/^($(ARM_OPS))$$' ./ops
	$(ARM_TEST) -run 'KVCache|ClonedCache|CompiledDecoder|Example' ./compile . ./tests/goapi

# Compiles the example's programs for one H100 and for four. It needs no GPU, and downloads 230 MB.
test-h100-compile: $(CUDA)/ready
	MESHCAST_TEST_CUDA="$(abspath $(CUDA))" $(GO_TEST_ON_XLA) -tags h100 -run H100 ./examples/train_gpt
	MESHCAST_DEVICE_COUNT=4 MESHCAST_TEST_CUDA="$(abspath $(CUDA))" $(GO_TEST_ON_XLA) -tags h100 -run H100 ./examples/train_gpt

# Needs a GPU. Where gpu-tests has been built, python3 tests/gpu.py does the same with no Go and no network.
test-gpu: gpu-tests
	$(GPU_PYTHON) tests/gpu.py $(ARGS)

gpu-tests: build-pgo
	CGO_ENABLED=0 go test -c -tags xla -trimpath -ldflags=-s -o build/conformance.test ./ops

# The conversion audit alone, with its tables. The two targets above include it.
audit: build $(VENV)/ready
	$(BIN)/python -m pytest -q -s tests/audit
	go test -C tests/audit/goapi

# make test runs tests/processes on the mpich wheel, and this runs it on Open MPI.
test-openmpi: build $(VENV)/ready $(OPENMPI)/bin/mpiexec
	MPIEXEC="$(abspath $(OPENMPI))/bin/mpiexec" $(BIN)/python -m pytest -q tests/processes

# Downloads six models, 1.9 GB in all, and checks them against the transformers library.
test-models: build $(VENV)/ready $(TORCH)/ready
	MPIEXEC="$${MPIEXEC:-$(abspath $(BIN))/mpiexec}" $(TORCH)/bin/python -m pytest -q tests/models/real_weights.py tests/models/real_tokenizers.py $(ARGS)

# The example server, with 20,000 requests from 8 clients. make race sends 800.
test-serve:
	go test -race -v -count=1 -timeout 30m ./examples/serve -requests 20000

# Needs root and iproute2. Trains across two network namespaces of its own, over TCP.
test-namespaces: build $(VENV)/ready
	PYTHONPATH=python:tests $(BIN)/python tests/processes/namespaces.py

# Slow. Each of PYTHONS builds a wheel, and runs them all. The default is every supported version, from conda-forge.
PYTHONS ?= $(foreach version,3.11 3.12 3.13 3.14,$(CURDIR)/.tools/python$(version)/bin/python)
test-install: $(filter $(CURDIR)/.tools/%,$(PYTHONS))
	tests/install.sh $(PYTHONS)

# Under -short, the long sweeps take a seeded sample.
race:
	go test -race -vet=off $(if $(filter all,$(MESHCAST_TEST_SWEEP)),,-short) -timeout 45m ./...

# Go fuzzes one target at a time. It writes an input that fails to testdata/fuzz: commit that as a seed.
fuzz:
	git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 2s "./$$(dirname "$$file")" || exit 1; \
	done

# The code for Arm is only checked here, and never run.
UNOPTIMISED := -gcflags='all=-N -l -dwarf=false'
lint: $(VENV)/ready $(GOLANGCI_LINT)
	CGO_CFLAGS="-I$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" $(GOLANGCI_LINT) run
	GOARCH=arm64 $(GO) build $(UNOPTIMISED) ./...
	GOARCH=arm64 $(GO) vet $(UNOPTIMISED) ./internal/kernel
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the extension beside the Python sources, for use with PYTHONPATH=python.
build: $(VENV)/minimal
	$(BIN)/python pyapi/build_extension.py --effort plain

# The same, as a wheel has it: slower to build, and a little quicker over small ops.
build-pgo: $(VENV)/minimal
	$(BIN)/python pyapi/build_extension.py

# The C ABI as a shared library with no Python, with its header and the notices of what it links.
lib:
	sh pyapi/sdk/sdk.sh build "$(LIB)"

# make -o lib install does not build, and so needs no Go.
install: lib
	sh pyapi/sdk/sdk.sh install "$(LIB)" "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

uninstall:
	sh pyapi/sdk/sdk.sh uninstall "$(LIB)" "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

generate:
	go run ./internal/gen/bootstrap
	go run ./internal/gen/bindings
	go -C internal/kernel/gen run .

# An sdist, and a wheel built from it. auditwheel picks the oldest manylinux that this machine's libc allows.
wheel: $(PACKAGER)/ready
	rm -rf build/untagged build/meshcast-*.whl build/meshcast-*.tar.gz
	$(PACKAGER)/bin/python -m build --outdir build/untagged .
	PATH="$$(cd "$(PACKAGER)" && pwd)/bin:$$PATH" auditwheel repair --wheel-dir build build/untagged/*.whl
	mv build/untagged/*.tar.gz build
	rm -r build/untagged

# Adds new public names to tests/api, and fails if an old one is gone or has changed.
record-api: build $(VENV)/ready
	PYTHONPATH=python:tests $(BIN)/python -m api

# The profile that guides the extension's build. A stale one costs only speed.
profile:
	mkdir -p build
	go test -trimpath -run '^$$' -bench SmallOps -benchtime 20s -o build/profile.test -cpuprofile pyapi/small_ops.pgo ./pyapi/internal/handles

# ARGS=gpu needs a GPU. In a built tree, python3 -m bench.gpu does the same with no Go and no network.
ifeq ($(firstword $(ARGS)),gpu)
bench: build-pgo
	$(GPU_PYTHON) -m bench.$(strip $(ARGS))
else
bench: build-pgo $(VENV)/ready $(PEERS)/ready
	MPIEXEC="$${MPIEXEC:-$(abspath $(BIN))/mpiexec}" PYTHONPATH=python $(PEERS)/bin/python -m bench $(ARGS)
endif

clean:
	rm -rf $(VENV) .tools build $(PEERS) pyapi/_build python/meshcast/_c.abi3.so

# Enough to build and import meshcast. Go starts on the build while pip works.
# Installing pip takes longer than the rest, so the system's is used if it can be.
$(VENV)/minimal: NEEDED = install --quiet --no-compile numpy $(shell grep -om1 'pybindgen==[0-9.]*' pyproject.toml)
$(VENV)/minimal:
	$(PYTHON) -m venv --without-pip $(VENV)
	$(PYTHON) pyapi/build_extension.py --only-gopy --effort $(EFFORT) & \
	{ $(PYTHON) -m pip --python $(BIN)/python $(NEEDED) 2>/dev/null || \
	{ $(BIN)/python -m ensurepip --default-pip >/dev/null && $(BIN)/python -m pip $(NEEDED); }; } && wait $$!
	touch $@

$(VENV)/ready: pyproject.toml | $(VENV)/minimal
	$(BIN)/python -m ensurepip --default-pip >/dev/null
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --require-hashes --no-deps -r tests/xla-plugin.txt
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(PACKAGER)/ready: pyproject.toml
	$(PYTHON) -m venv $(PACKAGER)
	$(PACKAGER)/bin/python -m pip install --quiet "pip>=25.1"
	$(PACKAGER)/bin/python -m pip install --quiet --group package
	touch $@

$(CUDA)/ready: $(VENV)/ready
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target "$(CUDA)" jax-cuda13-pjrt==0.11.2 nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
	touch $@

$(ARM)/ready:
	@command -v micromamba >/dev/null || { echo "this target needs micromamba, to install qemu and Arm's binutils"; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath $(ARM))" --channel conda-forge qemu-execve-aarch64 sysroot_linux-aarch64 binutils_impl_linux-aarch64
	touch $@

.tools/golangci-lint:
	GOBIN="$(CURDIR)/.tools" GOGC=400 go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

.tools/openmpi/bin/mpiexec:
	@command -v micromamba >/dev/null || { echo "install micromamba, or set OPENMPI to Open MPI's prefix"; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/openmpi" --channel conda-forge openmpi

$(CURDIR)/.tools/python%/bin/python:
	@command -v micromamba >/dev/null || { echo "install micromamba, or set PYTHONS to a list of interpreters"; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/python$*" --channel conda-forge python=$* python-gil pip

# PyPI's PyTorch brings gigabytes of CUDA, so it comes from conda-forge.
define install_torch
	@command -v micromamba >/dev/null || { echo "this target needs micromamba, to install PyTorch's CPU build"; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" --channel conda-forge python=3.11 pytorch-cpu numpy pip
	$(@D)/bin/python -m pip install --quiet expecttest peft pytest pytest-xdist transformers
	$(@D)/bin/python -m pip install --quiet --require-hashes --no-deps -r tests/xla-plugin.txt
endef

$(TORCH)/ready:
	$(install_torch)
	touch $@

# conda-forge's NumPy loads an MKL that breaks Paddle's, and its llama.cpp has no vector instructions.
$(PEERS)/ready:
	$(install_torch)
	$(PEERS)/bin/python -m pip install --quiet cmake gguf jax matplotlib onnx onnxruntime paddlepaddle
	micromamba install --yes --quiet --prefix "$(abspath $(PEERS))" --channel conda-forge --no-deps 'libopenblas=*=openmp*' libgfortran5
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF" $(PEERS)/bin/python -m pip install --quiet --no-cache-dir llama-cpp-python==0.3.36
	[ "$$(uname -m)" != x86_64 ] || sh bench/llama/build_for_avx2.sh "$(PEERS)"
	$(PEERS)/bin/python -m pip install --quiet --force-reinstall --no-deps numpy
	touch $@
