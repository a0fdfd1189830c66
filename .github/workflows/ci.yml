# The same targets as .ci/run, side by side.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target:
          - test
          - docs
          - test-slow
          - test-integration ARGS="-k 'ddp or fabric'"
          - test-gpu-double TORCH="$(sed -n 's/^torch==//p' .ci/requirements.txt)" ARGS="-m 'not survey'"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
