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
      - uses: actions/upload-artifact@v6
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
    runs-on: ubuntu-24.04
    # The platform of torch's own wheels. The actions' Node 24 needs glibc 2.28 too, so no older image would run them.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    env:
      # The image's own GCC moves on, and may pass the newest that nvcc takes. The tests run on this one.
      CXX: /opt/rh/gcc-toolset-12/root/usr/bin/g++
      PYTHON_VERSION: ${{ matrix.python }}
      TORCH: ${{ matrix.torch }}
      # The torch of PyPI has CUDA, and the build then fetches nvcc.
      INDEX: ${{ matrix.flavour == 'cpu' && 'https://download.pytorch.org/whl/cpu' || '' }}
    steps:
      - uses: actions/checkout@v5
      - name: Choose the compiler and the Python
        # The Pythons of setup-python need a newer glibc.
        run: |
          dnf install -y gcc-toolset-12-gcc-c++
          tag=cp${PYTHON_VERSION/./}
          "/opt/python/$tag-$tag/bin/python" -m venv /opt/venv
          printf '%s\n' "${CXX%/*}" /opt/venv/bin >>"$GITHUB_PATH"
      - run: PIP_EXTRA_INDEX_URL=$INDEX pip install --no-cache-dir "torch==$TORCH" scikit-learn tqdm
      - run: pip wheel --verbose --no-deps --wheel-dir untagged .
      - name: Check the symbols, and tag the wheel
        # The extension must use the libraries that torch has loaded, so the wheel may hold no copy of any.
        run: |
          auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist untagged/*.whl \
            --exclude 'libtorch*' --exclude 'libc10*' --exclude 'libcudart*' --exclude 'libgomp*'
          python -m zipfile --list dist/*.whl >contents.txt
          if grep '\.libs/.*\.so' contents.txt; then exit 1; fi
      - run: pip install --no-index dist/*.whl
      - run: python -m gradops info && python examples/digits.py --steps 200 --rounds 1
      - uses: actions/upload-artifact@v6
        with:
          name: torch${{ matrix.torch }}-${{ matrix.flavour }}-python${{ matrix.python }}
          path: dist
