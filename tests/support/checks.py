"""Runs on each rank: calls a module's `check_*` functions in order and records those that pass."""

import importlib
import json
import sys
import warnings
from pathlib import Path

import fastdist as fd
from tests.support.launch import checks_in

if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    module = importlib.import_module(sys.argv[1])
    report = Path(sys.argv[2]) / f"{fd.world().rank}.json"
    passed = []
    for name in checks_in(module):
        getattr(module, name)()
        passed.append(name)
        report.write_text(json.dumps(passed))
