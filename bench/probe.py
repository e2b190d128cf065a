"""Runs a trainer unchanged, and notes when its first step ended and the most memory that it held.

python -m bench.probe FOLDER OPTIMIZERS_MODULE TRAINER_MODULE [ARGUMENT ...]
"""

import importlib
import json
import os
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    folder, optimizers, *sys.argv = sys.argv[1:]
    adam = importlib.import_module(optimizers).Adam
    plain_step, ends = adam.step, []

    def step(*arguments: Any) -> Any:
        result = plain_step(*arguments)
        ends.append(time.time())
        return result

    adam.step = step
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    finally:
        if ends:
            facts = {"first_step": ends[0], "peak_bytes": peak_bytes()}
            Path(folder, f"{os.getpid()}.probe").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
