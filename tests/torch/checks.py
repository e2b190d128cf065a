"""What every rank runs, under torchrun and under mpirun. Ranks beyond a case's list get empty shards."""

import contextlib
import copy
import os
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fastdist as fd
import fastdist.torch as fdt
from tests.torch.support import assert_same, cnn, gradients_of, normal, pair, randomized

# The rows of each rank at each step.
SHARDS = {
    1: [[9], [7], [12], [5], [8]],
    2: [[2, 7], [7, 0], [0, 12], [1, 4], [4, 4]],
    3: [[2, 6, 1], [4, 0, 3], [0, 0, 12], [4, 1, 0], [3, 3, 2]],
    4: [[1, 5, 2, 1], [4, 0, 3, 0], [0, 0, 0, 12], [0, 1, 2, 2], [2, 2, 2, 2]],
}


def shard(*parts):
    rank = fdt.communicator().rank
    return torch.tensor(parts[rank] if rank < len(parts) else [], dtype=torch.float64).reshape(-1, 1)


def spare_group(timeout=60):
    """Every rank again, in a group that a check may break."""
    if not dist.is_initialized():
        return fd.world().split(0)
    with mock.patch.dict(os.environ, FASTDIST_TIMEOUT=str(timeout)):
        return fdt.communicator(dist.new_group())


def train_beside_plain_torch(wrap, tuned=False):
    comm, theirs = fdt.communicator(), cnn()
    ours = fdt.convert(copy.deepcopy(theirs), fuse=tuned)
    if comm.rank > 0:
        nn.init.zeros_(ours[0].weight)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(ours, static_graph=tuned, gradient_as_bucket_view=tuned)
        if tuned:
            model.register_comm_hook(None, fdt.all_reduce_hook)
    else:
        model = ours
        fdt.broadcast_state(ours)
    model = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (ours, theirs)]
    for seed, sizes in enumerate(SHARDS[comm.size]):
        x, labels = normal(sum(sizes), 2, 8, 8, seed=seed), torch.arange(sum(sizes)) % 3
        logits = model(x.split(sizes)[comm.rank])
        loss = fdt.global_mean(cross_entropy(logits, labels.split(sizes)[comm.rank], reduction="none"))
        loss.backward()
        if not dist.is_initialized():
            fdt.average_gradients(ours)
        expected = cross_entropy(theirs(x), labels)
        expected.backward()
        assert_close(loss, expected, rtol=0, atol=1e-9)
        assert_close(gradients_of(ours), gradients_of(theirs), rtol=0, atol=1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-9)


def check_training_matches_one_process_on_the_whole_batch():
    train_beside_plain_torch(lambda model: model)


def check_so_does_training_with_fused_layers_and_the_hook():
    train_beside_plain_torch(lambda model: model, tuned=True)


def check_statistics_are_those_of_all_ranks():
    for parts, mean, variance in [
        (([1, 3], [5, 7]), 4, 5),
        (([1, 2, 3], [10]), 4, 12.5),
        (([1, 3], []), 2, 1),
    ]:
        if fdt.communicator().size == 1:
            parts = ([*parts[0], *parts[1]],)
        layer, count = fdt.SyncBatchNorm(1, eps=0, momentum=1).double(), sum(map(len, parts))
        assert_same(layer(shard(*parts)), (shard(*parts) - mean) / variance**0.5)
        assert layer.running_mean.item() == pytest.approx(mean)
        assert layer.running_var.item() == pytest.approx(variance * count / (count - 1))


def check_an_empty_or_bad_batch_leaves_the_running_statistics():
    layer = fdt.SyncBatchNorm(1).double()
    before = copy.deepcopy(layer.state_dict())
    loss = fdt.global_mean(layer(shard().requires_grad_()))
    loss.backward()
    assert [loss.item(), layer.weight.grad.item(), layer.bias.grad.item()] == [0, 0, 0]
    with pytest.warns(RuntimeWarning, match="stay as they were"):
        layer(shard([1, np.inf], [2, 3]))
    assert_same(layer.state_dict(), before, 0)


def check_gradients_weigh_examples_and_not_ranks():
    model = nn.Linear(1, 1).double()
    x = shard([1, 2, 3], [10]) if fdt.communicator().size > 1 else shard([1, 2, 3, 10])
    fdt.global_mean(model(x)).backward()
    fdt.average_gradients(model)
    assert model.weight.grad.item() == pytest.approx(4)


def check_sparse_buffers_are_broadcast():
    rank, model = fdt.communicator().rank, nn.Module()
    own = torch.ones(4, 4).triu(rank) * (rank + 1)
    with warnings.catch_warnings(action="ignore"):  # torch calls the compressed layouts a beta
        sparse = own.to_sparse(), own.bfloat16().to_sparse(), own.to_sparse_csr(), own.to_sparse_bsr(2)
    for number, tensor in enumerate(sparse):
        model.register_buffer(f"sparse{number}", tensor)
    fdt.broadcast_state(model)
    assert [buffer.to_dense().tolist() for buffer in model.buffers()] == [
        torch.ones(4, 4).triu().tolist()
    ] * 4


def check_unused_parameters_count_as_zero():
    comm = fdt.communicator()
    tensors = {"all": torch.ones(3000), "first": torch.ones(2).bfloat16(), "none": torch.ones(2).double()}
    model = nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})
    (model["all"].sum() * comm.rank + (model["first"].sum() * 12 if comm.rank == 0 else 0)).backward()
    fdt.average_gradients(model)
    assert model["all"].grad.tolist() == [(comm.size - 1) / 2] * 3000
    assert model["first"].grad.tolist() == [12 / comm.size] * 2
    assert model["none"].grad is None


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.optional, self.head = nn.BatchNorm1d(1), nn.PReLU(), nn.Linear(1, 1)

    def forward(self, x, take_branch):
        return self.head((self.optional(x) if take_branch else 0) + self.norm(x))


def check_ddps_buckets_may_leave_before_or_after_a_batch_norm():
    """DDP sends an unused parameter's bucket early, so its collectives interleave differently with ours."""
    if not dist.is_initialized():
        return
    comm = fdt.communicator()
    for hook in (None, fdt.all_reduce_hook):
        ours, theirs = pair(randomized(Branching().double()))
        model = nn.parallel.DistributedDataParallel(ours, find_unused_parameters=True, bucket_cap_mb=1e-6)
        if hook is not None:
            model.register_comm_hook(None, hook)
        x = normal(comm.size * 2, 1).requires_grad_()
        fdt.global_mean(model(x.split(2)[comm.rank], comm.rank == 0).square()).backward()
        branch = theirs.optional(x) * (torch.arange(len(x)) < 2)[:, None]
        theirs.head(theirs.norm(x) + branch).square().mean().backward()
        assert_same(gradients_of(ours), gradients_of(theirs))


def check_broadcast_copies_every_dtype_and_layout():
    def build(seed):
        model = nn.Conv2d(16, 32, 3, bias=False).to(memory_format=torch.channels_last)
        model.weight.detach().copy_(normal(32, 16, 3, 3, seed=seed))
        for i, dtype in enumerate([torch.bfloat16, torch.bool, torch.int64, torch.complex64]):
            model.register_buffer(f"scalar{i}", torch.tensor(seed).to(dtype))
        model.register_buffer("nothing", torch.ones(0, 2))
        return model

    model = build(fdt.communicator().rank)
    fdt.broadcast_state(model)
    assert_same(model.state_dict(), build(0).state_dict(), 0, check_stride=True)


def check_loaders_give_every_example_once_and_every_rank_each_step():
    comm = fdt.communicator()
    dataset = TensorDataset(torch.arange(5), torch.tensor([True, False, False, False, False]))
    sampler = fd.ShardedSampler(5, 4, comm=comm)

    def collate(examples):
        return default_collate(examples) if examples else [t[:0] for t in default_collate([dataset[0]])]

    for options in (
        {"sampler": sampler, "batch_size": None},
        {"batch_sampler": sampler, "collate_fn": collate},
    ):
        batches = list(DataLoader(dataset, num_workers=1, **options))
        assert len(batches) == 2
        assert (len(batches[1][0]) == 0) == (comm.rank > 0)
        numbers, hits = (torch.cat(column) for column in zip(*batches, strict=True))
        assert sorted(comm.all_gather(numbers.numpy())) == [0, 1, 2, 3, 4]
        assert fdt.global_mean(hits).item() == 0.2


def check_evaluation_never_communicates():
    if fdt.communicator().rank == 0:
        ours, theirs = pair(
            nn.Sequential(cnn(), nn.BatchNorm1d(3, track_running_stats=False).double()).eval()
        )
        with fdt.ModelEma(ours, 0.9).swapped():
            assert_same(ours(normal(3, 2, 8, 8)), theirs(normal(3, 2, 8, 8)))
    fdt.communicator().barrier()


def check_a_subgroup_synchronizes_only_its_members():
    comm = fdt.communicator()
    members = list(range(comm.rank % 2, comm.size, 2))
    if dist.is_initialized():
        groups = [dist.new_group(list(range(first, comm.size, 2))) for first in range(min(2, comm.size))]
        layer = fdt.convert(nn.SyncBatchNorm(1, momentum=1, process_group=groups[comm.rank % 2]))
        if comm.size > 1:
            with pytest.raises(ValueError, match="this rank is not in"):
                fdt.communicator(groups[1 - comm.rank % 2])
    else:
        layer = fdt.SyncBatchNorm(1, momentum=1, comm=comm.split(comm.rank % 2))
    layer = copy.deepcopy(layer)
    layer(torch.full((2, 1), float(comm.rank)))
    assert layer.running_mean.item() == np.mean(members)


def exercise(comm):
    ranks = np.arange(comm.size)
    assert fd.moments(np.array([[comm.rank]]), comm=comm).variance == pytest.approx(ranks.var())
    for length in (0, 3, 5000, 40000):  # within the first message, beyond it, and beyond a slot
        for dtype in (np.float64, np.float16, ml_dtypes.bfloat16, np.uint16, np.complex64):
            mine = np.full(length, comm.rank + 1, dtype)
            found = [comm.all_reduce(mine), comm.broadcast(mine, comm.size - 1)]
            assert [array.dtype for array in found] == [dtype] * 2
            assert [array.tolist() for array in found] == [[(ranks + 1).sum()] * length, [comm.size] * length]
        assert (comm.all_reduce(np.full(length, comm.rank), "max") == comm.size - 1).all()
        joined = comm.all_gather(np.full((length * comm.rank, 2), comm.rank))
        np.testing.assert_array_equal(joined[:, 1], np.repeat(ranks, length * ranks))


def check_the_communicator_serves_all_of_fastdist():
    exercise(fdt.communicator())


def fails_with_company(pattern):
    alone = fdt.communicator().size == 1
    return contextlib.nullcontext() if alone else pytest.raises(fd.CollectiveError, match=f"(?s){pattern}")


def check_a_skipped_layer_is_an_error_that_names_both():
    comm = spare_group()
    model = fdt.convert(nn.ModuleDict({"early": nn.BatchNorm1d(3), "late": nn.BatchNorm1d(3)}), comm)
    with fails_with_company("rank 0: forward in SyncBatchNorm 'late'.*SyncBatchNorm 'early'"):
        model["late" if comm.rank == 0 else "early"](normal(4, 3))
    with fails_with_company("unusable"):
        comm.barrier()


def check_different_models_are_an_error_before_any_change():
    comm = spare_group()
    model = nn.ParameterList([torch.full((2,), float(comm.rank)), torch.ones(1 + (comm.rank > 0))])
    with fails_with_company(r"1, torch.float32 \(1,\).*1, torch.float32 \(2,\)"):
        fdt.broadcast_state(model, comm)
    assert model[0].tolist() == [comm.rank] * 2
