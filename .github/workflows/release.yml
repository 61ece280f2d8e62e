name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch: # builds everything, and releases nothing

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/test.yml

  bundle:
    strategy:
      fail-fast: false
      matrix:
        # A Linux bundle needs the C library that it was built on, or a newer one.
        os: [ubuntu-22.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the libraries that Qt needs, so that they are bundled
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes libegl1 libgl1 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 \
            libxcb-shape0 libxcb-xkb1 libxkbcommon-x11-0
      - run: python -m pip install --editable '.[desktop,fleet,notify]' --requirement packaging/requirements.txt
      - run: python packaging/build.py --try
      - run: python packaging/build.py --try --tray
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*

  release:
    if: github.ref_type == 'tag'
    needs: [test, bundle]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Check that the tag is the version
        run: test -f "dist/actp-${GITHUB_REF_NAME#v}-py3-none-any.whl"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        working-directory: dist
        run: |
          sha256sum -- * > ../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes -- * ../SHA256SUMS
