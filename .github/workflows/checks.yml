# The nox sessions of CONTRIBUTING.md, on each system.
name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        session: [check, demo, runtimes(ncnn), runtimes(mnn)]
        include:
          - { os: ubuntu-latest, session: lint }
          - { os: ubuntu-latest, session: docs }
          # QNN's emulator and RKNN's simulator are for Linux.
          - { os: ubuntu-latest, session: runtimes(qnn) }
          - { os: ubuntu-latest, session: runtimes(rknn) }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install llama.cpp, without which the tests of GGUF files skip
        id: llama
        if: matrix.session == 'check'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama
          create-args: -c conda-forge llama.cpp
          init-shell: none
      - name: Put llama.cpp on PATH
        if: matrix.session == 'check'
        env:
          PROGRAMS: ${{ steps.llama.outputs.environment-path }}/${{ runner.os == 'Windows' && 'Library/bin' || 'bin' }}
        run: echo "$PROGRAMS" >> "$GITHUB_PATH"
      - run: python -m pip install nox
      - run: python -m nox --session "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
