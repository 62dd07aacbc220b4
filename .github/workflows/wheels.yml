name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist

  wheel:
    strategy:
      fail-fast: false
      matrix:
        torch: [2.11.0, 2.12.1, 2.13.0, 2.14.1, 2.15.0, 2.16.0]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        flavour: [cpu, cuda]
        include:
          - { torch: 2.15.0, python: "3.15", flavour: cpu }
          - { torch: 2.15.0, python: "3.15", flavour: cuda }
          - { torch: 2.16.0, python: "3.15", flavour: cpu }
          - { torch: 2.16.0, python: "3.15", flavour: cuda }
        exclude:
          - { torch: 2.15.0, python: "3.10" }
          - { torch: 2.16.0, python: "3.10" }
    # A wheel needs a glibc and a libstdc++ as new as those that built it, so this is the oldest image.
    runs-on: ubuntu-22.04
    timeout-minutes: 180
    env:
      CXX: g++-12
      TORCH: ${{ matrix.torch }}
      # The torch of PyPI has CUDA, and the build then fetches nvcc.
      INDEX: ${{ matrix.flavour == 'cpu' && 'https://download.pytorch.org/whl/cpu' || '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: PIP_EXTRA_INDEX_URL=$INDEX pip install --no-cache-dir "torch==$TORCH" scikit-learn tqdm
      - run: pip wheel --verbose --no-deps --wheel-dir dist .
      - run: pip install --no-index dist/*.whl
      - run: python -m gradops info && python examples/digits.py --steps 200 --rounds 1
      - uses: actions/upload-artifact@v4
        with:
          name: torch${{ matrix.torch }}-${{ matrix.flavour }}-python${{ matrix.python }}
          path: dist
