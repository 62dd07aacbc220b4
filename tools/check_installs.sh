#!/usr/bin/env bash
# Installs gradops as users do, each time into a fresh environment outside the checkout, and runs the main example.
# usage: [CXX=COMPILER] tools/check_installs.sh RELEASE_OF_TORCH [WAY...], where `./dev installs` provides `build`.
# The way nvcc-wheel runs only when it is named, since it needs a release whose torch has CUDA 13 or later.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
release=$1
shift
[ $# -gt 0 ] || set -- sdist sdist-unisolated git git-unisolated wheel by-name-unisolated venv-isolation uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
# pip builds in a new folder under TMPDIR each time. These let ccache see that the sources are the same.
mkdir tmp
export TMPDIR=$work/tmp CCACHE_BASEDIR=$work/tmp CCACHE_NOHASHDIR=1
python -m build --sdist --outdir . "$root" >build.log 2>&1 || { cat build.log; exit 1; }

fail() { echo "$*" >&2; exit 1; }
describe_torch() { venv/bin/python -c 'import os, torch; print(torch.__version__, os.stat(torch.__file__).st_ctime_ns)'; }
install() { venv/bin/pip install --quiet --no-cache-dir "$@"; }

# uv hides torch, so the build must stop, and the commands in its message must work.
install_with_uv() (
  install uv
  tar -xf gradops-*.tar.gz -C tmp
  cd tmp/gradops-*
  rm PKG-INFO  # like a clone
  export VIRTUAL_ENV=$work/venv PATH=$work/venv/bin:$PATH
  if uv pip install . 2>refusal.log; then fail "uv built for a torch of its own"; fi
  grep -o 'uv pip install .*' refusal.log >cure.sh || fail "$(cat refusal.log)"
  UV_NO_PROGRESS=1 bash -e cure.sh
)

install_with_nvcc_hidden() {
  local folder path=
  while read -r -d : folder; do [ -x "$folder/nvcc" ] || path+=$folder:; done <<<"$PATH:"
  PATH=${path%:} CUDA_HOME=$work/nowhere CUDA_PATH='' install gradops-*.tar.gz
  venv/bin/python -c 'from gradops import _build_info; assert _build_info.CUDA'
}

for way in "$@"; do
  echo "Installing from: $way, with ${CXX:-c++}"
  python -m venv --clear venv
  venv/bin/pip install --quiet "torch==$release" scikit-learn tqdm
  before=$(describe_torch)
  options=()
  if [[ $way == *-unisolated ]]; then
    install --upgrade setuptools cmake ninja pybind11
    options=(--no-build-isolation)
  fi
  case $way in
    sdist | sdist-unisolated) install "${options[@]}" gradops-*.tar.gz ;;
    git | git-unisolated) install "${options[@]}" "git+file://$root" ;;
    wheel)
      venv/bin/pip wheel --quiet --no-deps gradops-*.tar.gz
      install gradops-*torch"$release"*.whl
      ;;
    # As from an index, where pip holds the version in the metadata to that in the file's name.
    by-name-unisolated) install "${options[@]}" --no-index --find-links . --no-binary gradops gradops ;;
    venv-isolation)
      install --upgrade pip
      install --use-feature=venv-isolation gradops-*.tar.gz
      ;;
    uv) install_with_uv ;;
    nvcc-wheel) install_with_nvcc_hidden ;;
    *) echo "unknown way: $way" >&2; exit 2 ;;
  esac
  [ "$(describe_torch)" = "$before" ] || fail "torch was replaced"
  grep -q "^Requires-Dist: torch==$release" venv/lib/*/site-packages/gradops-*.dist-info/METADATA || fail "no pin of torch"
  package=$(venv/bin/python -c 'import gradops; print(*gradops.__path__)')
  ls "$package/py.typed" "$package/include/gradops/formulas.h" >/dev/null
  venv/bin/python -c 'import gradops; print(open("/proc/self/maps").read())' | grep -oE '/\S*/lib(g|i|)omp\S*' | sort -u >openmp
  [ "$(wc -l <openmp)" = 1 ] || fail "not one OpenMP runtime: $(cat openmp)"
  venv/bin/python -m gradops selftest >selftest.log || fail "$(cat selftest.log)"
  venv/bin/python "$root/examples/digits.py" --steps 200 --rounds 1 2>example.log | grep 'gradops  *finite' ||
    fail "$(cat example.log)"
done
