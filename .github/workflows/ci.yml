name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # On Linux, PyPI's torch brings gigabytes of CUDA that no runner can use.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  make-test:
    name: Linters, docs and tests
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m venv .venv && .venv/bin/pip install -c constraints.txt torch --index-url "$TORCH_INDEX"
      - run: make test
      - uses: actions/upload-artifact@v4
        with:
          name: docs
          path: build/docs

  pytest:
    name: ${{ matrix.os }}, ${{ matrix.versions }} versions
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10", versions: oldest }
          - { os: ubuntu-latest, python: "3.13", versions: newest }
          - { os: macos-latest, python: "3.13", versions: newest }
          - { os: windows-latest, python: "3.13", versions: newest }
    steps:
      - name: Let git make the link sb3_double_dueling/envs
        if: runner.os == 'Windows'
        run: git config --global core.symlinks true
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Pin each dependency to its lower bound in setup.cfg
        if: matrix.versions == 'oldest'
        run: |
          sed -n '/^install_requires/,/^$/ s/^ *\([a-z0-9_-]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg | tee "$RUNNER_TEMP/oldest.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/oldest.txt" >> "$GITHUB_ENV"
      - if: runner.os == 'Linux'
        run: python -m pip install torch --index-url "$TORCH_INDEX"
      - run: python -m pip install -e ".[dev]"
      - run: python -m pytest -n auto --dist loadfile
