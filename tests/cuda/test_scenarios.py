"""Every strategy scenario with GPU replicas."""

import pytest

import fastdist as fd
from tests.cuda import gpus
from tests.strategy.ranks import assert_scenario_passes
from tests.strategy.scenarios import LONG, SCENARIOS, SHORT

# A plain "gpu" takes the host's GPUs in turn, so one is enough and more are used.
ONE_PROCESS = {
    "one-device": lambda: fd.OneDeviceStrategy("gpu"),
    "mirrored": lambda: fd.MirroredStrategy(["gpu:0", "cpu"]),
    "central-storage": lambda: fd.CentralStorageStrategy(["gpu:0", "cpu"]),
}
ON_RANKS = {"2x1": [["gpu"]] * 2, "2x2": [["gpu", "gpu"]] * 2}

NAMES = [*SHORT, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("configuration", ONE_PROCESS)
def test_in_one_process(cupy, configuration, name):
    SCENARIOS[name](ONE_PROCESS[configuration]())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("configuration", ON_RANKS)
@pytest.mark.parametrize("kind", gpus.KINDS)
def test_under_mpirun(kind, configuration, name):
    among = LONG if name in LONG else SHORT
    assert_scenario_passes(name, ON_RANKS[configuration], gpus.environment_for(kind), among)
