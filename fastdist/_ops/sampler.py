"""`ShardedSampler`: an epoch's order of examples, and each member's part of its batches."""

import sys
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._backend import CPU, move
from fastdist._backend.arrays import as_floats
from fastdist._comm import ALONE, Group, resolve_group
from fastdist._comm.claims import SAMPLER
from fastdist._comm.group import claim
from fastdist._comm.transports.process_group import ProcessGroup
from fastdist._ops.partitioning import rows_of
from fastdist._util import randomness
from fastdist._util.arguments import flag, integer

# The modules in which frameworks wrap a sampler to shard it, and how to stop each.
_SHARDERS = {
    "accelerate.data_loader": "Leave the loader out of accelerator.prepare",
    "lightning.fabric.utilities.distributed": "Pass use_distributed_sampler=False to Lightning",
    "lightning_fabric.utilities.distributed": "Pass use_distributed_sampler=False to Lightning",
}


def _caller() -> str:
    """Return the name of the module that uses a sampler. Accelerate's SkipBatchSampler does not count."""
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_globals is globals() or frame.f_code.co_qualname.startswith("SkipBatchSampler.")
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


class Shares:
    """The processes among which a sampler last divided its batches, until a strategy of theirs trains."""

    group: Group | None = None


class ShardedSampler:
    """This member's part of each global batch, as arrays of indices.

    The global batches depend on the seed and the epoch alone, and the members' parts, joined in rank order,
    are that batch. Every member takes the same number of steps, so a part may be empty. Each pass is the
    next epoch, unless `set_epoch` has chosen one. Iterating never communicates, but if the members' samplers
    differ, their next collective raises `CollectiveError`.

    Parameters
    ----------
    num_examples, global_batch_size : int
    comm
        The group that shares the batches: ``"auto"`` for the launch, None for this process alone.
    shuffle : bool
    seed : int
        The same on every member.
    drop_last : bool
        Leave out a last batch that is short.
    weights : array, optional
        One for each example. An epoch is then `num_examples` draws with replacement, in these proportions.
    reproducible : bool
        Split each batch as a strategy with ``reproducible=True`` needs it.

    Examples
    --------
    >>> list(fd.ShardedSampler(5, 3, comm=None, shuffle=False))
    [array([0, 1, 2]), array([3, 4])]
    """

    _cumulative: NDArray[np.float64] | None = None  # of the weights
    _reproducible = False
    _has_epoch = False  # whether set_epoch has been called
    _was_read = False
    _choice: object = None  # stands for the last call of set_epoch, until its epoch has been read to the end
    _group: Group = ALONE  # a copy has none, and so claims nothing
    _weights_digest = 0

    def __init__(
        self,
        num_examples: int,
        global_batch_size: int,
        *,
        comm: Any,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        weights: Any = None,
        reproducible: bool = False,
    ) -> None:
        self._examples = integer("num_examples", num_examples)
        self._batch_size = integer("global_batch_size", global_batch_size, 1)
        self._shuffle, self._reproducible = flag("shuffle", shuffle), flag("reproducible", reproducible)
        self._seed = integer("seed", seed, 0, 2**64 - 1)
        whole, rest = divmod(self._examples, self._batch_size)
        has_short_batch = not flag("drop_last", drop_last) and rest > 0
        self._steps = whole + 1 if has_short_batch else whole
        if weights is not None:
            self._cumulative = self._cumulative_weights(weights)
            self._weights_digest = zlib.crc32(self._cumulative.data)
        self._group = resolve_group(comm)
        self._rank, self._size = self._group.rank, self._group.size
        self._epoch = self._start = 0  # of the next pass
        self._claim(0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_group"}

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch's order, and skip the `start` global batches of it that are already done.

        The choice holds until a pass has reached its last batch. The pass after that is the next epoch.

        Examples
        --------
        >>> sampler = fd.ShardedSampler(10, 2, comm=None)
        >>> sampler.set_epoch(3, start=4)
        >>> len(sampler)
        1
        """
        epoch, start = integer("epoch", epoch), integer("start", start, 0, self._steps)
        if epoch and self._was_read and not self._has_epoch and _caller().startswith("lightning"):
            raise RuntimeError(
                f"Lightning resumes at epoch {epoch}, but the DataLoader's workers have already begun to "
                "read epoch 0's order. Call set_epoch(trainer.current_epoch) in train_dataloader."
            )
        self._epoch, self._start, self._has_epoch = epoch, start, True
        self._choice = object()

    def __getattr__(self, name: str) -> Any:
        if name == "sampler":  # frameworks call set_epoch on a batch sampler's `sampler`
            return self
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __len__(self) -> int:
        self._check_caller()
        return self._steps - self._start

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        self._check_caller()
        return self._read(self._epoch, self._start, self._choice) if self._choice else self._read_on_demand()

    def _read_on_demand(self) -> Iterator[NDArray[np.int64]]:
        """Choose the epoch at the first batch, since a resuming Lightning calls `iter` before `set_epoch`."""
        self._was_read = True
        yield from self._read(self._epoch, self._start, self._choice)

    def _read(self, epoch: int, start: int, choice: object) -> Iterator[NDArray[np.int64]]:
        self._claim(epoch, start)
        if self._size > 1 and isinstance(self._group, ProcessGroup):
            Shares.group = self._group
        # A chosen epoch outlasts a look at its first batch. Any other is used up by being begun.
        if choice is None or start == self._steps:
            self._advance(epoch, choice)
        order, size = self._order(epoch), self._batch_size
        for step in range(start, self._steps):
            if choice is not None and step == self._steps - 1:
                self._advance(epoch, choice)
            batch = order[step * size : (step + 1) * size]
            yield batch[rows_of(self._rank, self._size, len(batch), self._reproducible)]

    def _advance(self, epoch: int, choice: object) -> None:
        if self._choice is choice:  # or set_epoch has been called since this pass began
            self._epoch, self._start, self._choice = epoch + 1, 0, None

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if self._cumulative is not None:
            draws = randomness.words((self._seed, randomness.SAMPLING, epoch, 0), 0, self._examples, 1)
            return np.searchsorted(self._cumulative, randomness.unit_interval(draws.ravel()), "right")
        if self._shuffle:
            return _core.permutation(self._examples, self._seed, epoch)
        return np.arange(self._examples, dtype=np.int64)

    def _claim(self, epoch: int, start: int) -> None:
        """Record this pass's order, for the group's next collective to compare between the members."""
        order = (self._seed, epoch, self._weights_digest) if self._shuffle else None
        batches = self._examples, self._batch_size, self._steps, start, self._reproducible
        claim(self._group, SAMPLER, (order, batches))

    def _check_caller(self) -> None:
        """Raise if a framework's wrapper is sharding this sampler again. Only the call stack shows that."""
        fix = _SHARDERS.get(_caller())
        if fix is not None and self._size > 1:
            raise ValueError(
                f"This ShardedSampler gives one rank's part of each batch, and a framework is dividing that "
                f"among the {self._size} ranks again, so most examples would never be seen. {fix}."
            )

    def _cumulative_weights(self, weights: Any) -> NDArray[np.float64]:
        """Check the weights, and return their running sum, scaled to end at 1."""
        values = move(as_floats("weights", weights), CPU).astype(np.float64)
        if not self._shuffle:
            raise ValueError(
                "weights are for drawing at random, but shuffle is False. Leave out one of them."
            )
        if values.shape != (self._examples,):
            raise ValueError(
                f"weights has shape {values.shape}, but must be ({self._examples},): one for each example."
            )
        bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
        if bad.size:
            raise ValueError(f"weights[{bad[0]}] is {values[bad[0]]}, but must be finite and not negative.")
        if not values.any():
            raise ValueError(
                "weights are all zero, so no example could be drawn. Make at least one positive."
            )
        cumulative = np.cumsum(values / values.max())
        return cumulative / cumulative[-1]
