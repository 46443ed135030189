name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The CUDA kernels must compile, although there is no GPU to run them on.
      - uses: ./.github/actions/nvcc
      # Only ccache's part, since XLA's programs are for one processor and runners differ.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/jaxops15-ci/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
