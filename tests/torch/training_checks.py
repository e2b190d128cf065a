"""What every rank runs, under both launchers: the ways in which people train."""

import copy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import fastdist.torch as fdt
from fastdist.torch._comm import messages
from fastdist.torch._comm.groups import name_of
from tests.torch import recipes
from tests.torch.checks import SHARDS
from tests.torch.support import (
    NormAct,
    WrittenOut,
    assert_same,
    cnn,
    gradient_penalties,
    gradients_of,
    normal,
    pair,
    randomized,
    unfused,
)


def splits():
    """The rows of a batch and this rank's slice of them: uneven, and then with an empty rank."""
    comm = fdt.communicator()
    for sizes in SHARDS[comm.size][:2]:
        start = sum(sizes[: comm.rank])
        yield sum(sizes), slice(start, start + sizes[comm.rank])


def assert_same_step(ours, theirs, our_loss, their_loss, tolerance=1e-9):
    our_loss.backward()
    fdt.average_gradients(ours)
    their_loss.backward()
    found, expected = ([gradients_of(model), model.state_dict()] for model in (ours, theirs))
    assert_same([our_loss, found], [their_loss, expected], tolerance)


def check_subclasses_are_synchronized():
    for rows, mine in splits():
        for fuse in (False, True):
            theirs = nn.Sequential(nn.Linear(2, 3), NormAct(3, momentum=None), nn.Linear(3, 3), WrittenOut(3))
            ours, x = fdt.convert(copy.deepcopy(randomized(theirs.double())), fuse=fuse), normal(rows, 2)
            assert_same_step(ours, theirs, fdt.global_mean(ours(x[mine])), theirs(x).mean())


def check_the_fused_layer_with_a_residual_and_a_mask():
    for rows, mine in splits():
        theirs = randomized(nn.ModuleList([nn.Conv1d(2, 6, 1), nn.BatchNorm1d(3)]).double())
        ours = nn.ModuleList([copy.deepcopy(theirs[0]), fdt.SyncBatchNorm(3, activation="relu").double()])
        ours.load_state_dict(theirs.state_dict())
        x, mask = normal(rows, 2, 4), normal(rows, 4, seed=1) > -0.5
        found = ours[1](*ours[0](x[mine]).chunk(2, 1), mask[mine])
        expected = unfused(theirs[1], *theirs[0](x).chunk(2, 1), mask, relu=True)
        assert_same_step(ours, theirs, fdt.global_mean(found.sin()), expected.sin().mean())


def check_an_empty_rank_may_feed_a_new_tensor():
    """One that requires no gradient, into a layer that may have no parameter either."""
    rank = fdt.communicator().rank
    for affine in (True, False):
        layers = nn.Linear(2, 3), nn.BatchNorm1d(3, affine=affine), nn.Linear(3, 1)
        ours, theirs = pair(randomized(nn.Sequential(*layers).double()))
        x = normal(5, 2)
        hidden = ours[0](x) if rank == 0 else x.new_zeros(0, 3)
        assert_same_step(ours, theirs, fdt.global_mean(ours[1:](hidden).sin()), theirs(x).sin().mean())


def check_a_frozen_layer_over_plain_data_records_nothing():
    assert not fdt.SyncBatchNorm(3, affine=False)(normal(2, 3)).requires_grad


def check_a_gradient_penalty():
    for rows, mine in splits():
        for fuse in (False, True):
            theirs, x = cnn(), normal(rows, 2, 8, 8)
            ours = fdt.convert(copy.deepcopy(theirs), fuse=fuse)
            penalty = fdt.global_mean(gradient_penalties(ours, x[mine]))
            assert_same_step(ours, theirs, penalty, gradient_penalties(theirs, x).mean())


def check_gradgradcheck_across_ranks():
    """Every rank holds the whole function: it takes its rows of one input, and gathers the results."""
    layer, size = fdt.SyncBatchNorm(2).double(), fdt.communicator().size
    rows, mine = next(splits())

    class Averaged(torch.autograd.Function):
        """The mean over the ranks, which is its own derivative, and leaves a shared value as it is."""

        forward = staticmethod(lambda ctx, value: fdt.all_gather(value[None]).sum(0) / size)
        backward = staticmethod(lambda ctx, gradient: Averaged.apply(gradient))

    def whole(*inputs):
        x, weight, bias = map(Averaged.apply, inputs)
        return fdt.all_gather(torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x[mine]))

    torch.manual_seed(0)
    inputs = [tensor.requires_grad_() for tensor in (normal(rows, 2), normal(2, seed=1), normal(2, seed=2))]
    assert torch.autograd.gradgradcheck(whole, inputs, fast_mode=True, check_undefined_grad=False)


def check_activation_checkpointing():
    for reentrant, (rows, mine) in zip((True, False), splits(), strict=True):
        (ours, theirs), x = pair(cnn()), normal(rows, 2, 8, 8).requires_grad_()
        loss = fdt.global_mean(checkpoint(ours, x[mine], use_reentrant=reentrant).sin())
        assert_same_step(ours, theirs, loss, theirs(x).sin().mean())


def check_weighted_losses():
    for rows, mine in splits():
        (ours, theirs), x, labels = pair(cnn()), normal(rows, 2, 8, 8), torch.arange(rows) % 3
        by_class = torch.tensor([0.0, 1.0, 5.0]).double()
        losses = cross_entropy(ours(x[mine]), labels[mine], reduction="none")
        loss = fdt.global_mean(losses, weights=by_class[labels[mine]])
        assert_same_step(ours, theirs, loss, cross_entropy(theirs(x), labels, by_class))
    assert fdt.global_mean(torch.ones(2), weights=torch.zeros(2)).item() == 0


def check_weights_that_are_learned():
    for rows, mine in splits():
        (ours, theirs), x = pair(cnn()), normal(rows, 2, 8, 8)
        found, expected = ours(x[mine]), theirs(x)
        loss = fdt.global_mean(found[:, 0], weights=found[:, 1].exp())
        assert_same_step(ours, theirs, loss, expected[:, 0] @ expected[:, 1].softmax(0))


def check_a_contrastive_loss_over_gathered_examples():
    for rows, mine in splits():
        for own_rows in (True, False):
            (ours, theirs), x, labels = pair(cnn()), normal(rows, 2, 8, 8), torch.arange(rows)
            found, expected = ours(x[mine]), theirs(x)
            keys = fdt.all_gather(found)
            if own_rows:
                loss = fdt.global_mean(cross_entropy(found @ keys.T, labels[mine], reduction="none"))
            else:
                loss = cross_entropy(keys @ keys.T, labels)
            assert_same_step(ours, theirs, loss, cross_entropy(expected @ expected.T, labels))


def check_all_gather_takes_any_dtype_and_a_rank_without_a_gradient():
    comm = fdt.communicator()
    for rows, mine in splits():
        for dtype in (torch.bfloat16, torch.bool, torch.complex64):
            whole = normal(3, rows).relu().to(dtype).T
            assert_same(fdt.all_gather(whole[mine]), whole, 0)
    assert fdt.all_gather(torch.tensor(comm.rank)).tolist() == list(range(comm.size))
    x = torch.ones(2, requires_grad=True) if comm.rank == 0 else torch.ones(0)
    (fdt.all_gather(x).sum() * (comm.rank + 1)).backward()
    assert comm.rank > 0 or x.grad.tolist() == [comm.size * (comm.size + 1) / 2] * 2


class OnTheHost:
    """Stands in for torch in the transport, and records the GPUs that its tensors are meant for."""

    def __init__(self):
        self.gpus = set()

    def tensor(self, data, device):
        self.gpus.add(device)
        return torch.tensor(data)

    def from_numpy(self, array):
        return mock.Mock(to=lambda device: self.tensor(array, device))


def check_nccl_sends_from_the_tensors_gpu_and_not_the_current_one():
    """With gloo posing as NCCL, and host tensors as those of a GPU for each rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    gpu, x, model = dist.get_rank() + 1, normal(4, 3), nn.Linear(64, 64).double()  # too large for a header
    for collective in (
        lambda group: fdt.SyncBatchNorm(3, comm=group).double()(x),
        lambda group: torch.ops.fastdist.batch_norm_forward(x, None, None, 1e-5, name_of(group), "layer"),
        lambda group: torch.ops.fastdist.sum_over_ranks(x, name_of(group)),
        lambda group: fdt.global_mean(x, group),
        lambda group: fdt.all_gather(x, group),
        lambda group: fdt.broadcast_state(model, group),
        lambda group: fdt.average_gradients(model, group),
    ):
        group = dist.new_group()
        with (
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch.object(torch.Tensor, "get_device", lambda tensor: gpu),
            mock.patch.object(messages, "torch", OnTheHost()) as posing,
        ):
            collective(group)
            fdt.communicator(group).barrier()  # it has no tensor
        assert posing.gpus == {f"cuda:{gpu}"}
        dist.destroy_process_group(group)


def check_the_launchers_example_resumes_as_if_unbroken_and_never_warns():
    example, steps = ("torchrun", 9) if dist.is_initialized() else ("mpirun", 20)  # in an epoch
    with warnings.catch_warnings(action="error"):
        runs = recipes.unbroken(example), recipes.resumed(example, steps + 2, 2 * steps)
    found, expected = ({name: part.state_dict() for name, part in run["state"].items()} for run in runs)
    assert_same(found.pop("optimizer")["state"], expected.pop("optimizer")["state"], 0)
    assert_same(found, expected, 0)


def check_fsdp2():
    if not dist.is_initialized() or not hasattr(torch.cpu.Stream, "record_event"):  # torch 2.6 needs a GPU
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    theirs, mesh = cnn(), init_device_mesh("cpu", (dist.get_world_size(),))
    ours = fdt.convert(copy.deepcopy(theirs), fuse=True)
    for part in (ours[1], ours[4], ours):
        fully_shard(part, mesh=mesh)
    for rows, mine in splits():
        x = normal(rows, 2, 8, 8)
        fdt.global_mean(ours(x[mine]).sin()).backward()
        theirs(x).sin().mean().backward()
        found = {name: gradient.full_tensor() for name, gradient in gradients_of(ours).items()}
        assert_same([found, list(ours.buffers())], [gradients_of(theirs), list(theirs.buffers())])
