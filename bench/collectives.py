"""Ranks on one host, and the cost of a strategy."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import fastdist as fd
from bench.cases import Case, inputs_for, noise
from bench.contenders import with_fastdist
from bench.options import Options
from bench.processes import on_ranks, on_threads
from bench.tables import OURS, Measurement, Table, Target, counted
from bench.timing import Contender, race

SECTIONS = ("all-reduce", "synchronized", "strategy")
MESSAGE_BYTES = [1 << power for power in (9, 12, 15, 18, 20, 22, 24, 26)]


def _size_label(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def _race_on_ranks(
    entries: dict[str, Contender], options: Options, tolerance: float
) -> dict[str, Measurement]:
    from mpi4py import MPI

    # Long turns: ranks that share a core start theirs up to a time slice apart.
    slowest = partial(MPI.COMM_WORLD.allreduce, op=MPI.MAX)
    return race(entries, options, tolerance=tolerance, rounds=11, stretch=6, slowest=slowest)


def all_reduce(options: Options, ranks: int) -> Iterator[Table]:
    comm = fd.world()
    from mpi4py import MPI

    note = f"A float32 sum into a given array. mpi4py runs on {MPI.get_vendor()[0]}."
    table = Table("all-reduce", counted(ranks, "rank"), {}, [Target(2.5, "512 B"), Target(0.9)], note=note)
    for size in MESSAGE_BYTES[: 3 if options.quick else None]:
        array = noise([size // 4], comm.rank)
        ours, theirs = np.zeros_like(array), np.zeros_like(array)
        entries = {
            OURS: Contender(partial(comm.all_reduce, array, out=ours), partial(_given, ours)),
            "mpi4py": Contender(partial(MPI.COMM_WORLD.Allreduce, array, theirs), partial(_given, theirs)),
        }
        table.rows[_size_label(size)] = _race_on_ranks(entries, options, 1e-6)
    if comm.rank == 0:
        yield table


def _given(out: object, _: object) -> list[object]:
    return [out]


@contextlib.contextmanager
def _gloo() -> Iterator[None]:
    import torch.distributed
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    with tempfile.TemporaryDirectory() as folder:
        store = Path(world.bcast(folder), "store").as_uri()
        torch.distributed.init_process_group("gloo", store, rank=world.rank, world_size=world.size)
        yield
        torch.distributed.destroy_process_group()
        world.Barrier()


def synchronized(options: Options, ranks: int) -> Iterator[Table]:
    comm = fd.world()
    inputs = inputs_for(Case((256, 512)), seed=3 * comm.rank)
    # The ranks' statistics differ, so a contender that did not synchronize them would not agree.
    inputs.x[...] += comm.rank
    entries = {OURS: with_fastdist.both(inputs, comm=comm)}
    with contextlib.ExitStack() as stack:
        if "torch" in options.peers:
            from bench.contenders import with_torch

            stack.enter_context(_gloo())
            entries["torch over gloo"] = with_torch.synchronized(inputs)
        rows = {f"{inputs.case.label} a rank": _race_on_ranks(entries, options, 1e-4)}
    if comm.rank == 0:
        yield Table("synchronized BN, forward and backward", counted(ranks, "rank"), rows, [Target(10)])


def strategy(options: Options, threads: int) -> Iterator[Table]:
    def step(value: int) -> list[int]:
        return [value]

    table = Table("strategy.run", "1 replica", {}, [Target(10e-6)], "overhead")
    for kind in (fd.OneDeviceStrategy, fd.MultiWorkerMirroredStrategy):
        one = kind()
        entries = {
            OURS: Contender(partial(one.run, step, (1,)), one.local_results),
            "a direct call": Contender(partial(step, 1), lambda result: [result]),
        }
        table.rows[kind.__name__] = race(entries, options, rounds=15)
    yield table


def run(options: Options) -> Iterator[Table]:
    if options.wants("all-reduce"):
        yield from on_ranks(all_reduce, options, 4)
    if options.wants("synchronized"):
        yield from on_ranks(synchronized, options, 2)
    if options.wants("strategy"):
        yield from on_threads(strategy, options, [1])
