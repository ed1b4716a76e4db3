"""Takes the place of a run's process, without its slow imports. The seed chooses what it does."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

CRASHES, IS_KILLED, STOPS_THE_SWEEP = 101, 102, 103


def work(job):
    folder, seed = Path(job["values"]["out"]), job["values"]["seed"]
    print(json.dumps(job | {"pid": os.getpid()}), flush=True)
    if seed == CRASHES:
        sys.exit(3)
    if seed == IS_KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if seed == STOPS_THE_SWEEP:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    shutil.copy(os.environ["STAND_IN_RESULTS"], folder / "results.json")


if __name__ == "__main__":
    work(json.loads(sys.argv[1]))
