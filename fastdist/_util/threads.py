"""How many threads a kernel may use."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from fastdist._util import forks, limits
from fastdist._util.arguments import integer

_MAX_THREADS = 1024
_RANKS_ON_HOST = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE")


class _Limit(threading.local):
    threads = 0


_limit = _Limit()
_chosen = 0
_fair_share = 0
_blas_lock = threading.Lock()
_blas_caps: list[int] = []
_blas_threads: list[int] = []  # each library's, before the first cap


def get_num_threads() -> int:
    """Return the number of threads that a kernel called from here may use.

    That is the first of: the last `set_num_threads`, ``FASTDIST_NUM_THREADS``, ``OMP_NUM_THREADS``, and
    the host's usable cores divided among its ranks. The replicas of a rank share its threads. A forked
    child always uses one, because threads do not survive a fork.

    Examples
    --------
    >>> fd.get_num_threads() >= 1
    True
    """
    if forks.generation:
        return 1
    return _limit.threads or _chosen or _from_environment() or _fair_share or _estimated_share()


def set_num_threads(n: int) -> None:
    """Set the number of threads of this process's kernels. Results do not depend on it.

    Parameters
    ----------
    n : int
        At least 1. BLAS and OpenMP keep their own settings.

    Examples
    --------
    >>> before = fd.get_num_threads()
    >>> fd.set_num_threads(1)
    >>> fd.get_num_threads()
    1
    >>> fd.set_num_threads(before)
    """
    global _chosen
    _chosen = integer("n", n, 1, _MAX_THREADS)


@contextlib.contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Override the number of threads for kernels called from the current thread."""
    before, _limit.threads = _limit.threads, threads
    try:
        yield
    finally:
        _limit.threads = before


def usable_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cores_per_rank(
    cores_of_ranks: list[frozenset[int]], quotas_of_ranks: list[dict[int, float]] | None = None
) -> float:
    """Return this rank's share of the cores, given the cores that each of the host's ranks may run on.

    Without their `cpu_quotas`, all are taken to share this one's.
    """
    mine, quotas = usable_cores(), limits.cpu_quotas()
    rivals = sum(not mine.isdisjoint(theirs) for theirs in cores_of_ranks)
    others = quotas_of_ranks or [quotas] * len(cores_of_ranks)
    share = len(mine) / rivals
    for cgroup, quota in quotas.items():
        ranks_in_cgroup = sum(cgroup in theirs for theirs in others)
        share = min(share, quota / max(1, ranks_in_cgroup))
    return share


def is_chosen() -> bool:
    """Return whether the user has said how many threads to use."""
    return bool(_chosen or _from_environment())


def share_host(cores: float) -> None:
    """Keep the kernels and BLAS to this rank's part of the host."""
    global _fair_share
    _fair_share = max(1, int(cores))
    # For good, and not as a cap: the program may still raise it.
    for library in _blas_libraries():
        library.set_num_threads(min(library.num_threads, get_num_threads()))


@contextlib.contextmanager
def blas_capped(threads: int) -> Iterator[None]:
    """Lower BLAS's threads, never raise them. The limit is the process's, so blocks may overlap."""
    with _blas_lock:
        if not _blas_caps:
            _blas_threads[:] = [library.num_threads for library in _blas_libraries()]
        _blas_caps.append(threads)
        _apply_blas_caps()
    try:
        yield
    finally:
        with _blas_lock:
            _blas_caps.remove(threads)
            _apply_blas_caps()


def _apply_blas_caps() -> None:
    for library, before in zip(_blas_libraries(), _blas_threads, strict=True):
        library.set_num_threads(min([before, *_blas_caps]))


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@functools.cache
def _from_environment() -> int:
    """Return the number of threads that the environment asks for, or 0."""
    text = os.environ.get("FASTDIST_NUM_THREADS", "").strip()
    if text:
        return integer("FASTDIST_NUM_THREADS", int(text) if text.isdecimal() else text, 1, _MAX_THREADS)
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(outermost), _MAX_THREADS) if outermost.isdecimal() else 0


@functools.cache
def _estimated_share() -> int:
    """Estimate this rank's cores from the launcher's variables, which are all there is until MPI starts."""
    counts = (os.environ.get(name, "") for name in _RANKS_ON_HOST)
    ranks = max([1, *(int(count) for count in counts if count.isdecimal())])
    return max(1, int(cores_per_rank([usable_cores()] * ranks)))


def _renew_blas_lock() -> None:
    """Replace the lock in a forked child, where a thread that no longer exists may be holding it."""
    global _blas_lock
    _blas_lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_blas_lock)
