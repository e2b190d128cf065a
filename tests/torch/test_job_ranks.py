"""Whole jobs, with a collator, a scheduler and a metric, on several ranks."""

import signal
import sys
import tempfile

import pytest

pytest.importorskip("torch")

import torch

import fastdist as fd
from tests.support.launch import assert_check_passes, checks_in
from tests.torch import jobs
from tests.torch.fit_networks import bits_of, quietly
from tests.torch.job_parts import SHORT, Counting, linear
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import Tagger, texts, warmed_up


def whole_job(pools, **options):
    module, fraction = Tagger(pools, dropout=0.2).float(), lambda outputs, y: outputs.logits.sum() / len(y)
    optimizer, scheduler = warmed_up(module)
    options |= {"optimizer": optimizer, "schedule": scheduler, "metrics": {"sum": fraction}, **SHORT}
    options |= {"validation": texts(11, 1, pools), "collate": jobs.pad_and_drop_words}
    return bits_of(quietly(module, texts(19, 0, pools), **options))


def check_a_whole_job_has_the_bits_of_one_rank():
    for pools in False, True:
        assert whole_job(pools) == whole_job(pools, comm=None)
    each = {"loss": jobs.loss_of_each_token}
    assert whole_job(False, **each) == whole_job(False, comm=None, **each)


def check_a_job_that_a_signal_stops_resumes_on_one_rank():
    def stop(progress):
        if fd.world().rank == 1:
            signal.raise_signal(signal.SIGUSR1)

    with tempfile.TemporaryDirectory() as folder:  # only rank 0's is used
        with pytest.raises(SystemExit):
            whole_job(False, on_step=stop, out=folder)
        if fd.world().rank == 0:
            assert fd.load_checkpoint(f"{folder}/checkpoint.safetensors")["step"] == 1
            assert whole_job(False, out=folder, resume=True, comm=None) == whole_job(False, comm=None)


def check_a_rank_reads_only_its_share_and_transforms_it_alike():
    def train(comm):
        data, options = Counting(960), {"epochs": "auto", "max_steps": 9, "batch_size": 96, "comm": comm}
        model = quietly(linear(), data, transform=lambda x, _: x + torch.rand(x.shape).numpy(), **options)
        return bits_of(model), data.reads

    (together, own_reads), (alone, all_reads) = train("auto"), train(None)
    assert together == alone and own_reads < 0.7 * all_reads


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_three_ranks_under_mpirun(name):
    assert_check_passes(sys.modules[__name__], name, 3)
