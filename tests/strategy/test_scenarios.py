"""Every scenario on every configuration of CPU replicas."""

import pytest

import fastdist as fd
from tests.strategy.ranks import assert_scenario_passes
from tests.strategy.scenarios import LONG, SCENARIOS, SHORT
from tests.support.launch import launch

NAMES = [*SHORT, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG)]
ONE_PROCESS = {
    "default": fd.get_strategy,
    "one-device": fd.OneDeviceStrategy,
    "mirrored-2": lambda: fd.MirroredStrategy(["cpu"] * 2),
    "mirrored-3": lambda: fd.MirroredStrategy(["cpu"] * 3),
    "central-storage": lambda: fd.CentralStorageStrategy(["cpu"] * 2),
}
REPLICAS_ON_RANKS = {"2x1": [1, 1], "2x2": [2, 2], "4x1": [1, 1, 1, 1], "1+2": [1, 2]}

ONE_REPLICA_RAISES = """
import fastdist as fd

def step():
    context = fd.get_replica_context()
    if context.rank == context.size - 1:
        raise KeyError("the " + "original")
    context.barrier()

fd.MultiWorkerMirroredStrategy(["cpu"] * (1 + fd.world().rank)).run(step)
"""


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("configuration", ONE_PROCESS)
def test_in_one_process(configuration, name):
    SCENARIOS[name](ONE_PROCESS[configuration]())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("configuration", REPLICAS_ON_RANKS)
def test_under_mpirun(configuration, name):
    devices = [["cpu"] * count for count in REPLICAS_ON_RANKS[configuration]]
    assert_scenario_passes(name, devices, among=LONG if name in LONG else SHORT)


def test_an_uncaught_exception_in_one_replica_ends_every_rank():
    job = launch(2, "-c", ONE_REPLICA_RAISES, timeout=60)
    assert job.returncode != 0
    assert "KeyError: 'the original'" in job.stderr
    assert "in step" in job.stderr and "raised in replica 2" in job.stderr
