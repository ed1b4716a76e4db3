#!/usr/bin/env bash
# Installs tdmer in each way that users do, and runs it from outside the checkout.
# Usage: tests/package_check.sh PYTHON [wheel] [git] [no-compiler], from the repository's root.
# PYTHON lends its dependencies, so that torch is not installed again.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
shift
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install() {
  "$python" -m venv --clear env
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$python" -c "$packages" >"$(env/bin/python -c "$packages")/dependencies.pth"
  env/bin/python -m pip install --quiet --ignore-installed --no-deps "$1"
  env/bin/python -c 'import sys, torch, tdmer
assert tdmer.__file__.startswith(sys.prefix)
tdmer.compress(torch.zeros(1, 3, 8, 8, dtype=torch.uint8), tdmer.SparseTucker())' # needs its tables
}

run_demo() {
  OMP_NUM_THREADS=1 env/bin/tdmer demo --out "$1" # on a busy machine, threads wait for each other
  test -s "$1/demo.png"
  if grep -q '"backend": "reference"' "$1/cp/results.json"; then
    echo "The $1 install has no native kernels." >&2
    exit 1
  fi
}

(($#)) || set -- wheel git no-compiler
for way in "$@"; do
  echo "== $way"
  case $way in
    wheel) # from the sdist, for every CUDA architecture, and on Linux with the nvcc of NVIDIA's wheels
      cuda=$([[ $OSTYPE == linux* ]] && echo on || echo off)
      TDMER_CUDA=$cuda TDMER_CUDA_ARCHS='' CUDACXX=$work/absent \
        "$python" -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
      install dist/*.whl
      if [[ $cuda == on ]]; then
        grep 'CUDA kernels: .*/nvidia/cu13/bin/nvcc$' build.log
        env/bin/python -c 'import torch, tdmer._native as native; assert native.has_cuda'
      fi
      run_demo wheel
      ;;
    git)
      TDMER_CUDA=off install "git+file://$root"
      run_demo git
      ;;
    no-compiler)
      CXX=$work/absent install "git+file://$root"
      env/bin/python -c 'import torch, tdmer
white = torch.full((1, 3, 8, 8), 255, dtype=torch.uint8)
assert tdmer.compress(white).decode().equal(white)' 2>warning
      grep 'C++ compiler' warning
      ;;
    *)
      echo "Unknown way to install: $way" >&2
      exit 2
      ;;
  esac
done
