name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The runners have no GPU, and the CUDA build of torch would fill their disks.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run --all

  layer:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        layer: [dtensor, kernels, collectives, context_parallel, fully_shard, storage, dsa, moe, models, train, integrations, planning, data, cli]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "hatch>=1.18"
      - run: hatch run layer.${{ matrix.layer }}:test

  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: tools/layers

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        # The oldest torch runs with the oldest transformers, accelerate and TRL.
        torch: ["2.11.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "hatch>=1.18"
      - run: hatch run versions.py${{ matrix.python }}-${{ matrix.torch }}:test --numprocesses 2
