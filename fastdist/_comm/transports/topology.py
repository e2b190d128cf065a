"""Which ranks share a host, and the transport that follows from that."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

from mpi4py import MPI

from fastdist._backend import compiled
from fastdist._comm import failure, launcher, memory
from fastdist._comm.errors import CLOSING, Deadline, default_timeout, departure
from fastdist._comm.transports import device_buffers, shared
from fastdist._comm.transports.base import Transport
from fastdist._comm.transports.mpi import Messages, finish
from fastdist._comm.transports.mpi_hosts import MpiHosts
from fastdist._util import limits, threads

_NO_SHARED_MEMORY = (
    "fastdist: note: the ranks of a host cannot share memory, so they use MPI's messages, which are slower. "
    "Sharing needs Linux, and ranks that see each other in /proc. FASTDIST_SHARED_MEMORY=0 hides this note."
)


@dataclass
class MpiConnection:
    """What a `Communicator` of several ranks holds."""

    comm: MPI.Intracomm
    transport: Transport
    direct: device_buffers.CudaAwareCollectives | None
    world_ranks: tuple[int, ...]
    rank_on_host: int
    cores: float  # this rank's part of its host
    cores_in_use: int  # by all the ranks of this host
    resources: ExitStack  # closing it is a collective


def connect(parent: MPI.Intracomm, timeout: float | None) -> MpiConnection:
    """Connect the ranks over a duplicate of `parent`, so our messages never meet the user's. A collective."""
    what = "the creation of a communicator"

    def meanwhile(waited: float) -> None:
        if waited > 0.05:
            gone = failure.gone_from(parent)
            if gone:
                raise departure(parent.rank, what, gone)

    try:
        wants_sharing = launcher.switch("FASTDIST_SHARED_MEMORY") is not False
        direct = device_buffers.can_go_direct()
        timeout = timeout or default_timeout()
        comm, request = parent.Idup()
        finish(request, Deadline(what, timeout, f"rank {parent.rank}"), meanwhile)
        return _choose_transport(comm, timeout, wants_sharing, direct)
    except BaseException:
        failure.leave_unfinished(what)
        raise


def _choose_transport(
    comm: MPI.Intracomm, timeout: float, wants_sharing: bool, direct: bool
) -> MpiConnection:
    """Find the hosts, and set up the transport. All ranks have arrived, so blocking calls are safe."""
    resources = ExitStack()
    resources.callback(comm.Free)
    host = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))
    resources.callback(host.Free)
    neighbours = host.allgather((comm.rank, threads.usable_cores(), limits.cpu_quotas()))
    ranks, masks, quotas = map(list, zip(*neighbours, strict=True))
    cores = threads.cores_per_rank(masks, quotas)

    own = (MPI.COMM_WORLD.rank, ranks[0], compiled.fuses_multiply_add())
    world_ranks, leader_of, fusing = zip(*comm.allgather(own), strict=True)
    if not all(fusing):
        compiled.use_baseline()  # so that every rank rounds alike
    hosts: dict[int, list[int]] = {}
    for rank, leader in enumerate(leader_of):
        hosts.setdefault(leader, []).append(rank)

    messages = Messages(comm, list(hosts.values()), timeout)
    transport: Transport = messages
    window = None
    if len(hosts) < comm.size and comm.allreduce(wants_sharing, MPI.LAND):
        window = memory.shared_zeros(shared.window_bytes(host.size), comm.rank, ranks[0], comm.allgather)
        if window is None and comm.rank == 0:
            logging.getLogger("fastdist").warning(_NO_SHARED_MEMORY)
    if window is not None:
        crowded = cores < 1
        # A late rank may be waiting for a message of this one's, which moves only inside MPI calls.
        transport = shared.SharedMemory(window, ranks, comm.rank, crowded, timeout, host.Iprobe)
        if len(hosts) > 1:
            leaders = MPI.Intracomm(comm.Split(0 if host.rank == 0 else MPI.UNDEFINED, comm.rank))
            resources.callback(leaders.free)
            transport = MpiHosts(messages, transport, leaders, list(hosts.values()))
    if window is None or len(hosts) > 1:
        resources.callback(messages.drain, CLOSING)

    gpus = device_buffers.CudaAwareCollectives(comm) if comm.allreduce(direct, MPI.LAND) else None
    if comm.size == MPI.COMM_WORLD.size:
        failure.unlink_mpich_files()
    cores_in_use = len(frozenset().union(*masks))
    return MpiConnection(comm, transport, gpus, world_ranks, host.rank, cores, cores_in_use, resources)
