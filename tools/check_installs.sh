#!/usr/bin/env bash
# Installs gradops as users do, each time into a fresh environment outside the checkout, and runs the main example.
# usage: tools/check_installs.sh RELEASE_OF_TORCH [WAY...], where `./dev installs` provides the `build` package.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
release=$1
shift
[ $# -gt 0 ] || set -- sdist sdist-unisolated git git-unisolated wheel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
# pip builds in a new folder under TMPDIR each time. These let ccache see that the sources are the same.
mkdir tmp
export TMPDIR=$work/tmp CCACHE_BASEDIR=$work/tmp CCACHE_NOHASHDIR=1
python -m build --sdist --outdir . "$root" >build.log 2>&1 || { cat build.log; exit 1; }

describe_torch() { venv/bin/python -c 'import os, torch; print(torch.__version__, os.stat(torch.__file__).st_ctime_ns)'; }
install() { PATH="$work/venv/bin:$PATH" pip install --quiet --no-cache-dir "$@"; }

for way in "$@"; do
  echo "Installing from: $way"
  python -m venv --clear venv
  venv/bin/pip install --quiet "torch==$release" scikit-learn tqdm
  before=$(describe_torch)
  options=()
  if [[ $way == *-unisolated ]]; then
    install --upgrade setuptools wheel cmake ninja pybind11
    options=(--no-build-isolation)
  fi
  case ${way%-unisolated} in
    sdist) install "${options[@]}" gradops-*.tar.gz ;;
    git) install "${options[@]}" "git+file://$root" ;;
    wheel) venv/bin/pip wheel --quiet --no-deps gradops-*.tar.gz && install gradops-*.whl ;;
    *) echo "unknown way: $way" >&2; exit 2 ;;
  esac
  [ "$(describe_torch)" = "$before" ] || { echo "torch was replaced" >&2; exit 1; }
  package=$(venv/bin/python -c 'import gradops; print(*gradops.__path__)')
  ls "$package/py.typed" "$package/include/gradops/formulas.h" >/dev/null
  venv/bin/python "$root/examples/digits.py" --steps 200 --rounds 1 2>example.log | grep 'gradops  *finite' ||
    { cat example.log; exit 1; }
done
