"""The strategies that users create: each is a choice of devices, ranks and a home for the variables."""

from collections.abc import Sequence
from typing import Any

from fastdist._backend import Backend, backend_named
from fastdist._comm import ALONE, keep, rank_on_host, resolve_group
from fastdist._strategy.context import ReplicaContext
from fastdist._strategy.strategy import Strategy


def _backends(devices: Any, place_on_host: int = 0) -> list[Backend]:
    if not isinstance(devices, list | tuple) or not devices:
        raise ValueError(f"devices is {devices!r}, but must be a list of names, such as ['cpu', 'cpu'].")
    first = place_on_host * len(devices)  # among the host's replicas, by which a plain "gpu" is chosen
    return [backend_named(device, first + index) for index, device in enumerate(devices)]


class OneDeviceStrategy(Strategy):
    """One replica, on `device`: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.

    Examples
    --------
    >>> fd.OneDeviceStrategy().run(lambda: "here")
    PerReplica(['here'])
    """

    def __init__(self, device: str = "cpu") -> None:
        backend = backend_named(device)
        super().__init__([backend], ALONE, backend)


class MirroredStrategy(Strategy):
    """A replica for each of `devices`, in threads of this process. Each device has a copy of each variable.

    `reproducible` is as for `MultiWorkerMirroredStrategy`.

    Examples
    --------
    >>> fd.MirroredStrategy(["cpu", "cpu"]).num_replicas_in_sync
    2
    """

    def __init__(self, devices: Sequence[str], *, reproducible: bool = False) -> None:
        backends = _backends(devices)
        super().__init__(backends, ALONE, backends[0], reproducible=reproducible)


class CentralStorageStrategy(Strategy):
    """A replica for each of `devices`, and one copy of each variable, on `parameter_device`.

    Examples
    --------
    >>> fd.CentralStorageStrategy(["cpu", "cpu"]).num_replicas_in_sync
    2
    """

    def __init__(self, devices: Sequence[str], parameter_device: str = "cpu") -> None:
        super().__init__(_backends(devices), ALONE, backend_named(parameter_device), mirrored=False)


class MultiWorkerMirroredStrategy(Strategy):
    """Mirrored replicas on every rank of `comm`. Creating it is a collective.

    Parameters
    ----------
    devices : list of str, optional
        This rank's devices; ranks may have different numbers. The default is one CPU replica. A plain
        ``"gpu"`` picks a GPU by the rank's place on its host.
    comm
        The default is the whole launch, which is one process without a launcher.
    reproducible : bool
        Give the same bits on any number of CPU replicas. Batches must come from `distribute_dataset`, or from
        a `ShardedSampler` with the same argument. Forward in training, and backward, are then collectives.

    Examples
    --------
    >>> fd.MultiWorkerMirroredStrategy().num_replicas_in_sync == fd.world().size
    True
    """

    def __init__(
        self, devices: Sequence[str] | None = None, comm: Any = "auto", *, reproducible: bool = False
    ) -> None:
        group = resolve_group(comm)
        if isinstance(group, ReplicaContext):
            raise TypeError(
                "comm is a replica context, but must be a group of processes, such as fd.world()."
            )
        backends = _backends(["cpu"] if devices is None else devices, rank_on_host(group))
        keep(group)
        super().__init__(backends, group, backends[0], reproducible=reproducible)
