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
    comm: MPI.Intracomm
    transport: Transport
    direct: device_buffers.CudaAwareCollectives | None
    world_ranks: tuple[int, ...]
    rank_on_host: int
    cores: float  # this rank's part of its host
    cores_in_use: int  # by all the ranks of this host
    resources: ExitStack  # closing it is a collective


def connect(parent: MPI.Intracomm, timeout: float | None) -> MpiConnection:
    """A collective. Our own copy of the communicator keeps our messages apart from the user's."""
    what = "the creation of a communicator"

    def meanwhile(waited: float) -> None:
        if waited > 0.05 and (gone := failure.gone_from(parent)):
            raise departure(parent.rank, what, gone)

    try:
        wanted = launcher.switch("FASTDIST_SHARED_MEMORY") is not False
        direct = device_buffers.can_go_direct()
        timeout = timeout or default_timeout()
        comm, request = parent.Idup()
        finish(request, Deadline(what, timeout, f"rank {parent.rank}"), meanwhile)
        return _choose_transport(comm, timeout, wanted, direct)
    except BaseException:
        failure.leave_unfinished(what)
        raise


def _choose_transport(comm: MPI.Intracomm, timeout: float, wanted: bool, direct: bool) -> MpiConnection:
    """Everyone has arrived, so blocking calls are safe here."""
    resources = ExitStack()
    resources.callback(comm.Free)
    host = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))
    resources.callback(host.Free)
    neighbours = host.allgather((comm.rank, threads.usable_cores(), limits.cpu_quotas()))
    ranks, masks, quotas = map(list, zip(*neighbours, strict=True))
    cores = threads.cores_per_rank(masks, quotas)
    own = MPI.COMM_WORLD.rank, ranks[0], compiled.fuses_multiply_add()
    world_ranks, leader_of, fusing = zip(*comm.allgather(own), strict=True)
    if not all(fusing):
        compiled.use_baseline()
    hosts: dict[int, list[int]] = {}
    for rank, leader in enumerate(leader_of):
        hosts.setdefault(leader, []).append(rank)
    transport: Transport
    transport = messages = Messages(comm, list(hosts.values()), timeout)
    window = None
    if len(hosts) < comm.size and comm.allreduce(wanted, MPI.LAND):
        window = memory.shared_zeros(shared.window_bytes(host.size), comm.rank, ranks[0], comm.allgather)
        if window is None and comm.rank == 0:
            logging.getLogger("fastdist").warning(_NO_SHARED_MEMORY)
    if window is not None:
        # A late rank may be waiting for a message of this one's, which moves only inside MPI calls.
        transport = shared.SharedMemory(window, ranks, comm.rank, cores < 1, timeout, host.Iprobe)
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
