#!/usr/bin/env bash
# Builds in place without network, then runs on this machine's GPU: the tests, compute-sanitizer,
# the benchmarks and the demo. Usage: tests/gpu_check.sh PYTHON, from the repository's root.
set -euo pipefail
python=$1

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || {
  echo "gpu-check needs an NVIDIA GPU and its driver." >&2
  exit 2
}
command -v compute-sanitizer >/dev/null || {
  echo "gpu-check needs the CUDA toolkit's compute-sanitizer on the PATH." >&2
  exit 2
}
"$python" - <<'PYTHON'
import importlib.util
import sys

needed = "hypothesis pyarrow pybind11 pytest safetensors skimage tensorly threadpoolctl torchvision typer"
if missing := [name for name in needed.split() if not importlib.util.find_spec(name)]:
    sys.exit(f"gpu-check installs nothing. Install these first: {', '.join(missing)}")
PYTHON

PATH=$(dirname "$(command -v "$python")"):$PATH
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} TDMER_REQUIRE_GPU=1
TDMER_CUDA=on "$python" setup.py --quiet build_ext --inplace

# Every step runs even if an earlier one fails, within limits that leave a minute for the build.
failed=()
step() {
  local name=$1 seconds=$2
  shift 2
  echo "== $name"
  timeout "$seconds" "$@" || failed+=("$name")
}

step tests 100 "$python" -m pytest -q -m gpu
for tool in memcheck racecheck synccheck; do
  # Without torch's cache each tensor is an allocation of its own, so overruns show.
  step "$tool" 40 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
    --kernel-name kns=tdmer --error-exitcode 1 "$python" -m tests.every_kernel cuda
done
# Scaling is left to `make bench`. Without TorchCodec, nvJPEG's rows say that it is missing.
step benchmarks 160 "$python" -m bench --device cuda --json build/bench-gpu.json \
  ceilings encode decode batch policy jpeg tensorly
step training 120 "$python" -m bench --device cuda --json build/bench-gpu-training.json training
step demo 40 "$python" -m tdmer demo --device cuda --out build/gpu-demo

if ((${#failed[@]})); then
  echo "gpu-check failed: ${failed[*]}" >&2
  exit 1
fi
echo "gpu-check passed in $SECONDS s at $(git describe --always --dirty 2>/dev/null || echo 'an unknown commit')"
