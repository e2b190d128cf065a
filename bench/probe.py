"""Runs a trainer unchanged, and notes when its steps ended and the most memory that it held.

python -m bench.probe FOLDER STEPPER_CLASS TRAINER_MODULE [ARGUMENT ...]
"""

import json
import os
import pkgutil
import resource
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

UNTIMED_STEPS = 3  # of every contender: memory is first touched, kernels are compiled, and DDP makes buckets


def samples_per_second(ends: Sequence[float], batch_size: int) -> float:
    """Return the speed of the steps that follow the untimed ones, from the times at which all ended."""
    timed = ends[min(UNTIMED_STEPS, len(ends) - 1) - 1 :]
    return batch_size * (len(timed) - 1) / (timed[-1] - timed[0])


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
            facts = {"ends": ends, "peak_bytes": peak_bytes()}
            Path(folder, f"{os.getpid()}.probe").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
