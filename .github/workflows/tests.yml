name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

env:
  # For torch's CPU wheels, which spare each job several GB.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ./dev lint
      - run: ./dev docs

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, cxx: g++-11, packages: g++-11, torch: 2.11.0, python: "3.10" }
          # Inductor compiles with CXX too, and needs its omp.h.
          - { os: ubuntu-24.04, cxx: clang++-15, packages: clang-15 libomp-15-dev, torch: 2.13.0, python: "3.11" }
          - { os: ubuntu-24.04, cxx: g++-12, packages: g++-12, torch: 2.16.0, python: "3.14" }
          - { os: ubuntu-24.04-arm, cxx: g++-12, packages: g++-12, torch: 2.13.0, python: "3.11" }
    runs-on: ${{ matrix.os }}
    # Debian 12 has all three compilers. On the runner itself, Clang 15 would take the headers of a far newer GCC.
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 90
    env:
      CXX: ${{ matrix.cxx }}
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install -y ccache ${{ matrix.packages }}
      - uses: actions/cache@v5
        with:
          path: ~/.cache/ccache
          key: ${{ matrix.os }}-${{ matrix.cxx }}-${{ github.sha }}
          restore-keys: ${{ matrix.os }}-${{ matrix.cxx }}-
      - run: ./dev test
