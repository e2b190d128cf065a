"""`fit` runs a module as it is written: on one rank here, and on several in `module_checks.py`."""

import pytest

pytest.importorskip("torch")

import torch

from bench.contenders.resnet import resnet50
from bench.contenders.train_network import Autocast
from tests.support.launch import checks_in, launch
from tests.torch import architecture_checks, module_cases, module_checks, module_parts, module_promises
from tests.torch.fit_networks import assert_matches_plain_loop
from tests.torch.launch import run_checks
from tests.torch.test_distributed import require


@pytest.mark.parametrize("name", module_cases.CASES)
def test_on_one_rank_it_has_a_plain_loops_result(name):
    module_cases.check_case(name, None)


@pytest.mark.parametrize("promise", module_promises.PROMISES, ids=lambda promise: promise.__name__)
def test_on_one_rank(promise):
    promise(None)


ALONE_UNDER_MPIRUN = """
import torch, fastdist as fd
from fastdist._util.threads import usable_cores

class Counting(torch.nn.Linear):
    def forward(self, x):
        print("threads", fd.get_num_threads() == len(usable_cores()))
        return super().forward(x)

fd.fit(Counting(2, 2), (torch.zeros(8, 2), torch.arange(8) % 2), epochs=1)
"""


@pytest.mark.slow
def test_one_rank_under_mpirun_has_all_its_cores():
    job = launch(1, "-c", ALONE_UNDER_MPIRUN, env={"OMP_NUM_THREADS": ""})
    assert "threads True" in job.stdout and "threads False" not in job.stdout, job.stdout + job.stderr


@pytest.mark.slow
def test_a_deep_networks_rounding_under_autocast_is_not_taken_for_mixing():
    torch.manual_seed(0)
    x, labels = torch.randn(8, 3, 128, 128), torch.arange(8)
    module_checks.digest_of(Autocast(resnet50(1000)), (x, labels), max_steps=1)  # it asserts the promise


@pytest.mark.parametrize("seed", range(7))
def test_on_one_rank_a_random_module_matches_a_plain_loop(seed):
    data, batch_size = module_parts.examples(seed)
    module = module_parts.network(seed, 0.0, torch.float64)
    with module_cases.as_if_large():
        assert_matches_plain_loop(module, data, module_checks.gently, 1e-8, epochs=1, batch_size=batch_size)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [pytest.param("mpirun", marks=pytest.mark.ci), "torchrun"])
@pytest.mark.parametrize("name", checks_in(module_checks))
def test_on_several_ranks(launcher, name):
    job, passed = run_checks(launcher, 5, module_checks.__name__)
    assert sum(name in names for names in passed) == 5, job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", checks_in(architecture_checks))
def test_a_published_architecture_matches_a_plain_loop_and_has_one_digest(name):
    require("timm", "transformers")
    job, passed = run_checks("mpirun", 5, architecture_checks.__name__)
    assert sum(name in names for names in passed) == 5, job.stdout + job.stderr
