#!/usr/bin/env bash
# Checks tdmer on this machine's GPU, without network, and writes build/gpu-check/report.md.
# Usage: tests/gpu_check.sh PYTHON [STEP...], from the repository's root.
set -euo pipefail
python=$1
shift

command -v nvidia-smi >/dev/null || {
  echo "gpu-check needs an NVIDIA GPU and its driver." >&2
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
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} TDMER_REQUIRE_GPU=1 TDMER_CUDA=auto
exec "$python" -m tests.gpu_report "$@"
