"""Runs a trainer unchanged, and notes when its first step ended and the most memory that it held.

python -m bench.probe FOLDER STEPPER_CLASS TRAINER_MODULE [ARGUMENT ...]
"""

import json
import os
import pkgutil
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    folder, name, *sys.argv = sys.argv[1:]
    stepper = pkgutil.resolve_name(name)
    plain_step, ends = stepper.step, []

    def step(*arguments: Any) -> Any:
        result = plain_step(*arguments)
        ends.append(time.time())
        return result

    stepper.step = step
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    finally:
        if ends:
            facts = {"first_step": ends[0], "peak_bytes": peak_bytes()}
            Path(folder, f"{os.getpid()}.probe").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
