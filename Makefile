PYTHON ?= python3
MODEL ?= examples/tiny-llama
BIN := .venv/bin
LLAMA := .venv/llama.cpp
VLLM := .venv/vllm
export PATH := $(PATH):$(CURDIR)/$(LLAMA)/bin

.PHONY: demo test test-vllm benchmark browser llama.cpp

demo: .venv/.has-fewbits
	$(BIN)/fewbits analyze "$(MODEL)" -o report.json -o report.html

test: .venv/.has-test-tools browser llama.cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-vllm: .venv/.has-test-tools $(VLLM)/.has-vllm
	VLLM_PYTHON="$(CURDIR)/$(VLLM)/bin/python" $(BIN)/pytest -q -n auto --maxprocesses 8 tests/in_vllm.py

benchmark: .venv/.has-test-tools
	$(BIN)/python benchmarks/quantize.py
	$(BIN)/python benchmarks/analyze.py
	$(BIN)/python benchmarks/diff.py
	$(BIN)/python benchmarks/search_and_losses.py
	$(BIN)/python benchmarks/samplers.py
	$(BIN)/python benchmarks/scale.py

# The HTML is tested in the Chromium on PATH, else Debian's where we may install it, else Playwright's own.
browser: .venv/.has-test-tools
	command -v chromium || command -v chromium-browser \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| $(BIN)/playwright install chromium

# GGUF exports are run in conda-forge's CPU build. Without micromamba those tests skip, and say so.
llama.cpp: | $(BIN)/pip
	command -v llama-debug || ! command -v micromamba \
		|| micromamba create --yes --quiet --prefix "$(CURDIR)/$(LLAMA)" --channel conda-forge 'llama.cpp=*=cpu*'

# vLLM's official wheel beside a CPU torch, about 2 GB. Its own requirements would bring CUDA, so only what its loader
# imports is installed.
$(VLLM)/.has-vllm: INSTALL = $(VLLM)/bin/pip install -qq --disable-pip-version-check --no-compile --no-warn-conflicts
$(VLLM)/.has-vllm: | $(BIN)/pip
	$(PYTHON) -m venv $(VLLM)
	$(INSTALL) torch==2.13.0
	$(INSTALL) torch==2.13.0 'transformers>=5.16.1,<5.21' compressed-tensors==0.17.0 'fastapi<0.137' 'llguidance<1.8' \
		aiohttp blake3 cachetools cbor2 cloudpickle einops ijson jsonschema lark mistral_common msgspec openai orjson \
		oss-harmony partial-json-parser pillow prometheus_client protobuf psutil py-cpuinfo pybase64 pydantic \
		python-json-logger pyzmq regex requests sentencepiece tiktoken uvicorn uvloop
	$(INSTALL) --no-deps --only-binary :all: vllm==0.33.0 xgrammar==0.2.8 apache-tvm-ffi==0.1.11
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-fewbits: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.has-test-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	touch $@ .venv/.has-fewbits
