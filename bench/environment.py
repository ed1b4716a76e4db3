"""Variables that libraries read as they load. Import this before NumPy and torch."""

import os

# Some machines pin OpenBLAS to slow kernels, which would handicap TensorLy.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures work space is chatty
