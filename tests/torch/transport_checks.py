"""What every rank runs under torchrun: the transports of a process group, and how they fail."""

import contextlib
import os
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastdist as fd
import fastdist.torch as fdt
from fastdist._comm import memory
from fastdist.torch._comm import messages, topology
from tests.torch.checks import exercise, fails_with_company, spare_group
from tests.torch.support import normal

RANK, SIZE = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def connected(circumstances=None):
    comm = spare_group()
    with circumstances or contextlib.nullcontext():
        comm.barrier()
    return comm


def on_two_hosts():
    """Even ranks on one, and odd ranks on the other."""
    return connected(mock.patch.object(topology, "host_name", lambda: f"host {RANK % 2}"))


def without_shared_memory():
    return connected(mock.patch.dict(os.environ, FASTDIST_SHARED_MEMORY=str(int(RANK > 0))))


def uses_gloo(comm):
    run = messages.C10d._run
    with mock.patch.object(messages.C10d, "_run", autospec=True, side_effect=run) as spy:
        exercise(comm)
    return spy.called


def check_one_host_needs_neither_gloo_nor_mpi():
    assert sys.modules["mpi4py"] is None
    assert uses_gloo(connected()) == (SIZE == 1)


def check_only_the_hosts_leaders_use_gloo():
    comm = on_two_hosts()
    assert uses_gloo(comm) == (RANK < 2)
    for root in range(SIZE):
        assert comm.broadcast(np.array([RANK]), root) == root


def check_gloo_serves_when_one_rank_declines_or_there_is_no_room():
    assert uses_gloo(without_shared_memory())
    for obstacle in (
        mock.patch.object(memory, "_memfd_create", return_value=-1),
        mock.patch.object(os, "ftruncate", side_effect=OSError("no space")),
        mock.patch.object(os, "lockf", side_effect=OSError("no locks") if RANK == SIZE - 1 else None),
    ):
        comm = connected(obstacle)
        assert comm.all_reduce(np.array([1.0])) == SIZE
        assert isinstance(comm._connection.transport, messages.C10d)


def check_hosts_that_disagree_are_an_error_on_every_rank():
    comm = on_two_hosts()
    story = r"ranks? 0.*\(1,\).*ranks? 1.*\(2,\)" if RANK < 2 else "another rank has left or failed"
    with fails_with_company(story):
        comm.all_reduce(np.ones(1 + RANK % 2))


def check_the_hook_averages_half_precision_without_overflow():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).half())
    model.register_comm_hook(dist.group.WORLD, fdt.all_reduce_hook)
    model(torch.full((1, 1), 49152.0).half()).sum().backward()
    assert model.module.weight.grad.item() == 49152


def steps_in_join(model, steps, **options):
    with model.join(**options):
        for _ in range(steps):
            model(normal(4, 2).float()).sum().backward()


def check_join_finishes_when_no_rank_misses_a_batch_norm():
    model = nn.parallel.DistributedDataParallel(
        fdt.convert(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    )
    steps_in_join(model, 2)
    assert model.module[1].num_batches_tracked == 2

    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    model.register_comm_hook(None, fdt.all_reduce_hook)
    steps_in_join(model, 2 + (RANK == 0))
    assert RANK > 0 or model.module.bias.grad.item() == pytest.approx(3 * 4 / SIZE)
    time.sleep(0.7 * (RANK > 0))  # late, but no longer joined
    fdt.communicator().barrier()


def check_join_says_at_once_that_a_rank_is_out_of_inputs():
    if SIZE == 1:
        return
    group = dist.new_group()
    network = fdt.convert(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), group)
    model, start = nn.parallel.DistributedDataParallel(network, process_group=group), time.monotonic()
    if RANK == 0:
        steps_in_join(model, 2)
    else:
        with model.join():
            for _ in range(2):
                model(normal(4, 2).float()).sum().backward()
            # The first rank to raise counts as failed for the rest.
            with pytest.raises(fd.CollectiveError, match="rank 0 ran out of inputs.*ShardedSampler|failed"):
                model(normal(4, 2).float())
            model._match_all_reduce_for_bwd_pass()  # in place of ending the job
    assert time.monotonic() - start < 30
    failures = fdt.communicator().all_gather(np.array("ran out" in str(fdt.communicator(group)._failure)))
    assert failures.any()


def check_failures_become_collective_errors():
    if SIZE == 1:
        return
    new, over_gloo, shared = spare_group(timeout=0.1), without_shared_memory(), connected()
    over_gloo._connection.transport._timeout = shared._connection.transport._timeout = 0.1
    for impatient in (new, over_gloo, shared) if RANK == 0 else ():
        with pytest.raises(fd.CollectiveError, match="deadline has passed.*(barrier|first collective)"):
            impatient.barrier()
    groups = without_shared_memory(), on_two_hosts(), fdt.communicator()
    fdt.communicator().barrier()
    for comm in groups if RANK == 0 else ():  # the others now leave
        start = time.monotonic()
        with pytest.raises(fd.CollectiveError, match="global_mean.*another rank has left"):
            fdt.global_mean(torch.ones(1), comm)
        assert time.monotonic() - start < 60
