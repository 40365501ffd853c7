PYTHON ?= python3
MODEL ?= examples/tiny-llama
BIN := .venv/bin
LLAMA := .venv/llama.cpp
export PATH := $(PATH):$(CURDIR)/$(LLAMA)/bin

.PHONY: demo test benchmark browser llama.cpp

demo: .venv/.has-fewbits
	$(BIN)/fewbits analyze "$(MODEL)" -o report.json -o report.html

test: .venv/.has-test-tools browser llama.cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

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

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-fewbits: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.has-test-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	touch $@ .venv/.has-fewbits
