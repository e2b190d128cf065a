"""Runs on each rank: calls some modules' `check_*` functions in order and records those that pass.

A module's name may be followed by those of the only checks to call, each after a colon.
"""

import importlib
import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from tests.support.launch import checks_in

if __name__ == "__main__":
    launcher, folder, *names = sys.argv[1:]
    if launcher == "torchrun":
        sys.modules["mpi4py"] = None  # importing it now fails, as on a machine with no MPI
        dist.init_process_group("gloo")
    fdt = importlib.import_module("fastdist.torch")
    warnings.simplefilter("error", RuntimeWarning)
    report = Path(folder) / f"{fdt.communicator().rank}.json"
    passed = []
    for name, *chosen in (name.split(":") for name in names):
        module = importlib.import_module(name)
        for check in chosen or checks_in(module):
            getattr(module, check)()
            passed.append(check)
            report.write_text(json.dumps(passed))
    if dist.is_initialized():
        dist.destroy_process_group()
