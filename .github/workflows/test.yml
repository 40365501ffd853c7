name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/fewbits-tests
          key: llama-cpp-${{ github.run_id }}
          restore-keys: llama-cpp-
      # Kernels of other sources are of no use, so they are not restored.
      - uses: actions/cache@v4
        with:
          path: build/test-cache
          key: kernels-${{ hashFiles('src/fewbits/_kernels/**', 'src/fewbits/_formats/**') }}-${{ github.run_id }}
          restore-keys: kernels-${{ hashFiles('src/fewbits/_kernels/**', 'src/fewbits/_formats/**') }}-
      # The tests need a CPU build of torch. Set this variable of the repository to an index that has one.
      - run: make test test-all dist
        env:
          FEWBITS_TEST_CACHE: ${{ github.workspace }}/build/test-cache
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  kernels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: >-
          pip install --constraint tests/locked/main.txt
          . gfloat hypothesis pytest pytest-xdist scipy torch
      - run: fewbits doctor
      - run: fewbits analyze examples/tiny-llama -o report.html
      - run: fewbits quantize examples/tiny-llama -f int4 -o int4
      - run: fewbits quantize examples/tiny-llama -f q4_0 -o q4_0.gguf
      - run: >-
          pytest -q -n auto -k "not triton"
          tests/kernels/test_conformance.py tests/ops/test_layouts.py tests/ops/test_search.py tests/ops/test_more_formats.py
          tests/ops/test_cast.py tests/ops/test_statistics.py tests/ops/test_random.py tests/ops/test_torch_storage.py
