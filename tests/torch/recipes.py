"""Runs a script in examples/ on this rank: whole, and stopped and resumed."""

import contextlib
import runpy
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fastdist.torch as fdt
from tests.support.launch import ROOT


class StoppedError(Exception):
    pass


@contextlib.contextmanager
def in_one_folder():
    """The ranks move to a new folder, and compute in float64."""
    comm, dtype = fdt.communicator(), torch.get_default_dtype()
    with tempfile.TemporaryDirectory() as mine:
        name = comm.broadcast(np.frombuffer(mine.encode(), np.uint8)).tobytes()
        torch.set_default_dtype(torch.float64)
        with contextlib.chdir(name):
            yield
        torch.set_default_dtype(dtype)
        comm.barrier()


def run(example, *words, last_step=None):
    """The script's variables and its number of optimizer steps. It fails in `last_step`."""
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == last_step:
            raise StoppedError

    script = str(ROOT / "examples" / f"torch_{example}.py")
    with (
        register_optimizer_step_post_hook(count),
        mock.patch.object(sys, "argv", [script, *words]),
        # The launch's process group serves every script.
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
    ):
        return runpy.run_path(script), len(steps)


def unbroken(example):
    with in_one_folder():
        return run(example)[0]


def resumed(example, last_step, steps_left):
    """The script's variables after a run that failed in `last_step`, and another with `--resume`."""
    with in_one_folder():
        with pytest.raises(StoppedError):
            run(example, last_step=last_step)
        fdt.communicator().barrier()
        found, steps = run(example, "--resume")
    assert steps == steps_left
    return found
