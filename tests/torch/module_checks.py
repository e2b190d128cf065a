"""What each of five ranks runs: `fit` on modules in groups of 1, 2, 3 and 5 ranks."""

import contextlib
import functools
import io
import os
from unittest import mock

import numpy as np
import torch

import fastdist as fd
import fastdist.torch as fdt
from fastdist._comm import tree
from fastdist._comm.agreement import gather_json
from tests.torch import module_cases, module_parts, module_promises
from tests.torch.fit_networks import assert_matches_plain_loop, quietly, rows

SEEDS = range(*map(int, os.environ.get("MODULE_SEEDS", "7").split(":")))  # seven have all the parts


@functools.cache
def two_and_three():
    """Return this rank's group of two or of three."""
    if torch.distributed.is_initialized():
        groups = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3, 4])]
        return fdt.communicator(groups[fdt.communicator().rank >= 2])
    return fd.world().split(int(fd.world().rank >= 2))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads(), fd.get_num_threads()
    torch.set_num_threads(count)
    fd.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        fd.set_num_threads(before[1])


def digest_of(module, data, **options):
    """Return the digest of a run that says that it has the same bits, with that of its averaged weights."""
    with contextlib.redirect_stdout(io.StringIO()) as log:
        model = fd.fit(module, data, **options)
    assert "rounding" not in log.getvalue() and "whole batches" not in log.getvalue(), log.getvalue()
    sums = [float(tensor.double().sum()) for tensor in model.network.state_dict().values()]
    return repr([model.history[-1]["weights"], model.history[-1]["train_loss"], np.sum(sums)])


def assert_one_digest(digest, place):
    """`digest(comm)` trains. Two of the ranks, which `place` chooses, also do so alone."""
    world = fdt.communicator()
    found = {"five": digest(world), f"group of {two_and_three().size}": digest(two_and_three())}
    for count in 1, 2:
        if (place + count) % world.size == world.rank:
            with threads(count):
                found[f"alone on {count} threads"] = digest(None)
    everyones = {name: value for own in gather_json(world, found) for name, value in own.items()}
    assert len(everyones) == 5 and len(set(everyones.values())) == 1, (place, everyones)


def gently(module):
    return torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)


def check_random_modules_match_a_plain_loop():
    group = two_and_three()
    for seed in SEEDS[group.size % 2 :: 2]:
        data, batch_size = module_parts.examples(seed)
        module = module_parts.network(seed, 0.0, torch.float64)
        assert_matches_plain_loop(module, data, gently, 1e-8, epochs=1, batch_size=batch_size, comm=group)


def check_random_modules_have_one_digest():
    for seed in SEEDS:
        data, batch_size = module_parts.examples(seed)

        def digest(comm, seed=seed, data=data, batch_size=batch_size):
            module = module_parts.network(seed, 0.2, torch.float32)
            with module_cases.as_if_large():
                return digest_of(module, data, epochs=1, batch_size=batch_size, comm=comm)

        assert_one_digest(digest, seed)


def check_each_module_has_a_plain_loops_result_or_an_error():
    group = two_and_three()
    for name in list(module_cases.CASES)[group.size % 2 :: 2]:
        try:
            module_cases.check_case(name, group)
        except BaseException as error:
            error.add_note(f"in the case {name}")
            raise


def check_the_other_promises():
    group = two_and_three()
    for promise in module_promises.PROMISES[group.size % 2 :: 2]:
        promise(group)


def check_autocast_around_a_layer_that_is_called_twice_has_one_digest():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            pictures = self.layer(self.layer(x).relu()).view(-1, 2, 2, 2)
            y = self.convolution(pictures)
            assert y.dtype is torch.bfloat16
            return y.flatten(1).float()

    for norm, size in (True, contextlib.nullcontext), (False, module_cases.as_if_large):

        def digest(comm, norm=norm, size=size):
            torch.manual_seed(0)
            layers = {"layer": torch.nn.Linear(8, 8), "convolution": torch.nn.Conv2d(2, 2, 3, padding=1)}
            module = module_cases.around(forward, norm=norm, **layers)
            with size():
                return digest_of(module, rows(38), epochs=1, batch_size=20, comm=comm)

        assert_one_digest(digest, 0)


def check_each_rank_adds_up_only_its_part_of_the_gradients():
    module, parts = torch.nn.Sequential(torch.nn.Linear(4, 1000), torch.nn.Linear(1000, 3)), []

    def total_of_part(table, part, own=tree.total_of_part):
        parts.append(part.stop - part.start)
        return own(table, part)

    with mock.patch.object(tree, "total_of_part", total_of_part):
        quietly(module, rows(), max_steps=1)
    assert abs(sum(parts) - sum(p.numel() for p in module.parameters()) / 5) < 1
