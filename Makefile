PYTHON ?= python3
MODEL ?= examples/tiny-llama
BIN := .venv/bin
LLAMA := .venv/llama
# CI starts from a fresh clone each time, so there the build of llama.cpp is kept outside the checkout.
LLAMA_CACHE ?= $(if $(CI),$(HOME)/.cache/fewbits-tests,.venv/llama-builds)
# So are the kernels that the tests compile.
export FEWBITS_TEST_CACHE ?= $(if $(CI),$(HOME)/.cache/fewbits-tests,$(CURDIR)/build/test-cache)
VLLM := .venv/vllm
FLOORS := .venv/floors
ARM := .venv/arm
OUT ?= gpu-check
GPU_HOST ?= x86_64
GPU_PACKAGES := gguf==0.19.0 ml_dtypes==0.7.0 psutil
LOCK := tests/locked/main.txt
FLOOR_TESTS := calibration/test_calibration cli/test_cli checkpoints/test_hub report/test_reports text/test_text \
	analysis/test_graphs targets/gguf/test_gguf_tokenizer targets/compressed_tensors/test_older_loaders
PARALLEL := -q -n auto --maxprocesses 8 --dist worksteal
export PATH := $(CURDIR)/$(LLAMA)/bin:$(PATH)
# The tests start hundreds of interpreters, and each would compile our sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow test-gpu-compile test-floors test-vllm test-arm gpu-check gpu-wheels benchmark dist \
	figures lock workflows browser llama.cpp qemu

demo: .venv/.has-fewbits
	$(BIN)/fewbits analyze "$(MODEL)" -o report.json -o report.html

test: .venv/.has-test-tools browser llama.cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(PARALLEL) -m "not slow and not gpu_compile"

# Each test is in one of the three.
test-all: test test-slow test-gpu-compile

test-slow: .venv/.has-test-tools browser llama.cpp
	$(BIN)/pytest $(PARALLEL) -m "slow and not gpu_compile"

# Compiles the Triton kernels for GPUs that need not be here. Naming the folder spares importing the other tests.
test-gpu-compile: .venv/.has-test-tools
	$(BIN)/pytest $(PARALLEL) -m gpu_compile tests/kernels

# The wheel is built from the sdist, which so proves whole.
dist: .venv/.has-test-tools
	rm -rf dist
	$(BIN)/hatchling build --target sdist
	$(BIN)/pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation --wheel-dir dist dist/*.tar.gz
	ls dist

workflows: | $(BIN)/pip
	test -x .venv/actionlint/bin/actionlint \
		|| micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" --channel conda-forge actionlint=1.7
	.venv/actionlint/bin/actionlint .github/workflows/*.yml

# Moves the test environment to the newest versions that pyproject.toml allows.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --disable-pip-version-check --editable ".[test]"
	build/lock/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > $(LOCK)

# A part of the tests, on the lowest versions that pyproject.toml allows.
test-floors: $(FLOORS)/.has-fewbits llama.cpp
	ln -sfn ../llama $(FLOORS)/llama
	$(FLOORS)/bin/python tests/programs/install_llama_binding.py $(LLAMA)
	$(FLOORS)/bin/pytest $(PARALLEL) $(FLOOR_TESTS:%=tests/%.py)

$(FLOORS)/.has-fewbits: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) tests/programs/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install -qq --disable-pip-version-check --constraint $(FLOORS)/floors.txt \
		--editable ".[torch,onnx,tflite,circle,cluster]" gfloat hypothesis pydot pytest pytest-xdist scipy
	touch $@

test-vllm: .venv/.has-test-tools $(VLLM)/.has-vllm
	VLLM_PYTHON="$(CURDIR)/$(VLLM)/bin/python" $(BIN)/pytest -q -n auto --maxprocesses 8 tests/targets/compressed_tensors/in_vllm.py

test-arm: .venv/.has-test-tools $(ARM)/.has-python qemu
	$(MAKE) --jobs 2 --output-sync on-arm/kernels/test_conformance.py on-arm/arm/particular.py

on-arm/%:
	HOST_PYTHON="$(CURDIR)/$(BIN)/python" PYTHONPATH=.:src:tests/arm FEWBITS_CACHE_DIR="$(FEWBITS_TEST_CACHE)/kernels" \
		qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/aarch64-conda-linux-gnu/sysroot $(ARM)/bin/python \
		-m pytest -q -x --noconftest -p under_qemu -p no:cacheprovider --assert=plain tests/$*

# On a machine that has torch, Triton, Numba, NumPy and transformers. With `gpu-wheels` made beforehand, it is offline.
gpu-check: gpu-wheels/.ready
	$(PYTHON) -m pip install -qq --disable-pip-version-check --no-index --no-deps --find-links gpu-wheels \
		--upgrade --target build/gpu-packages $(GPU_PACKAGES)
	PYTHONPATH=src:build/gpu-packages HF_HUB_OFFLINE=1 $(PYTHON) benchmarks/gpu_check.py --out "$(OUT)"

gpu-wheels: gpu-wheels/.ready

gpu-wheels/.ready:
	for version in 3.11 3.12 3.13 3.14; do \
		$(PYTHON) -m pip download -qq --disable-pip-version-check --no-deps --only-binary :all: --dest gpu-wheels \
			--python-version $$version --platform manylinux_2_28_$(GPU_HOST) --platform manylinux2014_$(GPU_HOST) \
			$(GPU_PACKAGES) || exit; \
	done
	touch $@

benchmark: .venv/.has-test-tools
	$(BIN)/python benchmarks/gpu_bounds.py
	$(BIN)/python benchmarks/quantize.py
	$(BIN)/python benchmarks/analyze.py
	$(BIN)/python benchmarks/diff.py
	$(BIN)/python benchmarks/search_and_losses.py
	$(BIN)/python benchmarks/samplers.py
	$(BIN)/python benchmarks/scale.py
	$(MAKE) figures

# Copies the tables that the benchmarks saved into docs/performance.md.
figures: .venv/.has-test-tools
	$(BIN)/python benchmarks/figures.py

# $(call apt_install,PACKAGE) changes the system, so outside CI it asks first. It fails if it may not, or cannot.
apt_install = [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null \
	&& { [ -n "$(CI)" ] || { [ -t 0 ] && printf 'Install %s with apt-get? [y/N] ' $(1) && read -r reply && [ "$$reply" = y ]; }; } \
	&& apt-get update -qq && apt-get install -y -qq $(1) >/dev/null

# The HTML is tested in the Chromium on PATH, else Debian's, else Playwright's own, which goes into .venv.
browser: .venv/.has-test-tools
	@command -v chromium || command -v chromium-browser || { $(call apt_install,chromium); } \
		|| PLAYWRIGHT_BROWSERS_PATH=0 $(BIN)/playwright install --only-shell chromium

# Its library, programs and converter are the oracles of GGUF. It needs a C++ compiler.
llama.cpp: .venv/.has-test-tools
	$(BIN)/python tests/programs/build_llama_cpp.py "$(LLAMA_CACHE)" $(LLAMA)
	$(BIN)/python tests/programs/install_llama_binding.py $(LLAMA)

# vLLM's official wheel beside a CPU torch, about 2 GB. Its own requirements would bring CUDA, so only what its loader
# imports is installed.
$(VLLM)/.has-vllm: INSTALL = $(VLLM)/bin/pip install -qq --disable-pip-version-check --no-compile --no-warn-conflicts \
	--constraint tests/locked/vllm.txt
$(VLLM)/.has-vllm: | $(BIN)/pip
	$(PYTHON) -m venv $(VLLM)
	$(INSTALL) torch==2.13.0
	$(INSTALL) torch==2.13.0 'transformers>=5.16.1,<5.21' compressed-tensors==0.17.0 'fastapi<0.137' 'llguidance<1.8' \
		aiohttp blake3 cachetools cbor2 cloudpickle einops ijson jsonschema lark mistral_common msgspec openai orjson \
		oss-harmony partial-json-parser pillow prometheus_client protobuf psutil py-cpuinfo pybase64 pydantic \
		python-json-logger pyzmq regex requests sentencepiece tiktoken uvicorn uvloop
	$(INSTALL) --no-deps --only-binary :all: vllm==0.33.0 xgrammar==0.2.8 apache-tvm-ffi==0.1.11
	touch $@

qemu:
	@command -v qemu-aarch64 || { $(call apt_install,qemu-user); } || { echo "Install qemu-user first."; false; }

# conda-forge's Python for aarch64, with the same packages as the host.
$(ARM)/.has-python: VERSION = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
$(ARM)/.has-python: .venv/.has-test-tools
	CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --no-pyc --prefix "$(CURDIR)/$(ARM)" --channel conda-forge \
		--platform linux-aarch64 python=$(VERSION) sysroot_linux-aarch64=2.28 libstdcxx
	$(BIN)/pip install -qq --disable-pip-version-check --target $(ARM)/lib/python$(VERSION)/site-packages \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
		--constraint $(LOCK) numba numpy ml_dtypes psutil pytest hypothesis
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-fewbits: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.has-test-tools: pyproject.toml $(LOCK) | $(BIN)/pip
	$(BIN)/pip install -qq --disable-pip-version-check --constraint $(LOCK) hatchling editables
	$(BIN)/pip install -qq --disable-pip-version-check --constraint $(LOCK) --no-build-isolation --editable ".[test]"
	touch $@ .venv/.has-fewbits
