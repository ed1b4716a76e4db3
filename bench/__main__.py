"""python -m bench [PART...]: measures the speed goals, prints one table and saves it as JSON."""

import sys

import bench.environment  # noqa: F401
from bench.command import main

if __name__ == "__main__":
    sys.exit(main())
