"""What every rank runs, under both launchers: `fd.fit` on modules, beside one process and a plain loop."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import fastdist.torch as fdt
from fastdist._comm.agreement import gather_json
from tests.torch.fit_networks import assert_matches_plain_loop, bits_of, mlp, quietly, rows, transformer, unet


@contextlib.contextmanager
def shared_folder():
    group = fdt.communicator()
    path = gather_json(group, group.rank == 0 and tempfile.mkdtemp())[0]
    yield Path(path)
    group.barrier()
    if group.rank == 0:
        shutil.rmtree(path)


def check_fit_has_the_bits_of_one_process_with_dropout_and_augmentation():
    for make in unet, transformer:
        found = []
        for comm in None, "auto":
            module, data, validation = make(True)
            model = quietly(module, data, validation=validation, epochs=1, batch_size=16, comm=comm)
            found.append(bits_of(model))
        assert found[0] == found[1]


def check_fit_matches_a_plain_loop_when_ranks_have_no_examples():
    class NeverEmpty(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(len(x), -1))

    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64))
    for reproducible in True, False:  # the last batch has two examples
        assert_matches_plain_loop(NeverEmpty(*mlp()), rows(18), loss=loss, reproducible=reproducible)


def check_fit_leaves_out_a_parameter_that_no_rank_has_used():
    module, data, _ = transformer(False)
    assert_matches_plain_loop(module.double(), data, epochs=1, reproducible=False)


def check_a_module_that_a_signal_stops_resumes_on_other_ranks():
    def stop(step, steps):
        if step == 0 and rank == 0:
            signal.raise_signal(signal.SIGUSR1)
        return 1.0

    rank, options = fdt.communicator().rank, {"epochs": 2, "batch_size": 8, "validation": rows(7, 1)}
    with shared_folder() as folder:
        stopped = quietly(mlp(0.3).float(), rows(), schedule=stop, out=folder, **options)
        assert stopped.history[-1]["step"] == 1
        if rank == 0:
            options |= {"schedule": lambda step, steps: 1.0, "comm": None}
            resumed = quietly(mlp(0.3).float(), rows(), out=folder, resume=True, **options)
            assert bits_of(resumed) == bits_of(quietly(mlp(0.3).float(), rows(), **options))


def check_fit_starts_from_the_first_ranks_module_and_refuses_another_shape():
    group, module = fdt.communicator(), mlp()
    nn.init.constant_(module[0].bias, group.rank)
    nn.init.zeros_((alone := mlp())[0].bias)
    assert bits_of(quietly(module, rows(), epochs=1)) == bits_of(quietly(alone, rows(), epochs=1, comm=None))
    if group.size > 1:
        module[0].bias.requires_grad_(group.rank > 0)
        with pytest.raises(ValueError, match="the network is .* on rank 0, but .* on rank 1"):
            quietly(module, rows())
