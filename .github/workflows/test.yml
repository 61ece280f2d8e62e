name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: python:3.11-bookworm
      # The sandbox's tests make namespaces, and --init collects the processes that tests orphan.
      options: --init --privileged
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # the upgrade tests run the last release
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  # Most tests drive Linux's programs. These do not, and smoke.py uses the real commands.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . --requirement requirements/dev.txt
      - run: python packaging/smoke.py "$(python -c 'import shutil; print(shutil.which("actp"))')"
      - run: python -m pytest -m "not full" tests/test_{channel,conversation,switchboard,simulation}.py
