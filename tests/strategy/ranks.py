"""Runs every scenario under `mpirun`, in one launch for each assignment of devices to ranks."""

import functools
import json
import sys
import tempfile
import warnings
from pathlib import Path

import fastdist as fd
from tests.strategy.scenarios import SCENARIOS
from tests.support.launch import launch


@functools.cache
def _launch(devices, env, names):
    with tempfile.TemporaryDirectory() as folder:
        words = ("-m", "tests.strategy.ranks", devices, folder, *names)
        job = launch(len(json.loads(devices)), *words, env=dict(env), timeout=300)
        return job, [json.loads(path.read_text()) for path in Path(folder).iterdir()]


def assert_scenario_passes(name, devices, env=None, among=SCENARIOS):
    """`devices` has a list of names for each rank. The scenarios `among` share a launch."""
    job, passed = _launch(json.dumps(devices), tuple((env or {}).items()), tuple(among))
    assert sum(name in names for names in passed) == len(devices), job.stdout + job.stderr
    if name == list(among)[-1]:
        assert job.returncode == 0, job.stdout + job.stderr


def _run_on_this_rank(devices, folder, names):
    warnings.simplefilter("error", RuntimeWarning)
    world, passed = fd.world(), []
    for name in names:
        comm = world.split(0) if name.startswith("fault_") else "auto"
        SCENARIOS[name](fd.MultiWorkerMirroredStrategy(devices[world.rank], comm))
        passed.append(name)
        (folder / f"{world.rank}.json").write_text(json.dumps(passed))


if __name__ == "__main__":
    _run_on_this_rank(json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
