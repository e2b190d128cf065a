"""How bytes travel between the members of a group."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastdist._comm import tree
from fastdist._comm.transports import pieces
from fastdist._comm.transports.pieces import Buffer as Buffer

Arrival: TypeAlias = Callable[[str], list[Buffer]]  # waits for matrices that are on their way

# A rank that has left early stays out of MPI_Finalize while the others end the job: Open MPI's launcher
# can hang on an abort that finds a rank in there.
LINGER_SECONDS = 3.0


class Shard(NamedTuple):
    """One member's shard of work whose result every member needs, such as a sum of gradients or an update.

    The work is cut into `members` shards, and this member has number `place`. On several hosts, each host
    cuts up the whole work among its own ranks, so the same shard exists once on every host.
    """

    place: int
    members: int
    counts: bool = True  # False if another member has the same shard, and stands for this one in a sum

    def rows_of(self, rows: int) -> slice:
        """Return this shard's rows, out of so many."""
        return slice(rows * self.place // self.members, rows * (self.place + 1) // self.members)

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def part_of(self, shape: tuple[int, ...]) -> slice:
        """Return this shard's slice of a flattened array of that shape. A row is never cut."""
        width = shape[-1] if len(shape) > 1 else 1
        rows = self.rows_of(math.prod(shape) // max(width, 1))
        return slice(rows.start * width, rows.stop * width)


WHOLE = Shard(0, 1)


class Transport:
    """Moves arrays between the members of a group.

    A subclass supplies `barrier`, `reduce`, `gather` and `broadcast`. The other collectives are built on
    those, and a subclass overrides them where it has a faster way.

    Every call first checks that the members agree on `what`, and ends by the deadline. Buffers are C-ordered
    NumPy arrays.
    """

    name: str
    rank: int
    size: int
    shard: Shard
    sends_in_background = False

    def barrier(self, what: str) -> None:
        raise NotImplementedError

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        """Do as `Group._reduce`."""
        raise NotImplementedError

    def gather(self, rows: Buffer, what: str) -> Buffer:
        """Return the members' rows of a matrix of numbers, in rank order."""
        raise NotImplementedError

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        """Overwrite the flat bytes with the root's."""
        raise NotImplementedError

    def leave(self) -> Callable[[], bool]:
        """Tell the other MPI ranks that this one is done, without waiting.

        Return a function to poll, which says whether all of them have answered.
        """
        raise NotImplementedError

    def gone(self) -> list[int]:
        """Return the ranks that are known to have left. It does not wait."""
        return []

    def gather_json(self, value: Any, what: str) -> list[Any]:
        """Return every member's value, in rank order."""
        line = np.frombuffer(f"{json.dumps(value)}\n".encode(), np.uint8)
        lines = self.gather(line[:, None], what).tobytes().splitlines()
        return [json.loads(text) for text in lines]

    def total(self, table: tree.Table, statistics: bool, what: str) -> Buffer:
        """Return the sum of the members' float64 subtrees, or their merged statistics."""
        return tree.total(self.gather(table, what), statistics)

    def gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> list[Buffer]:
        """Return each matrix with the rows of all the members, to be read until the next call.

        `tables` says which matrices are tables of the tree of sums. Their rows may come back combined into
        larger subtrees.
        """
        arrive = self.start_joining(pieces.of_member(self.rank, matrices), matrices, tables)
        return arrive(what)

    def start_gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> Arrival:
        """Do `gather_each` in two halves, each a collective. The matrices must not change in between."""
        return functools.partial(self.gather_each, matrices, tables)

    def start_joining(self, own: list[pieces.Piece], like: list[Buffer], tables: list[bool]) -> Arrival:
        """Do `start_gather_each` for the rows of several ranks, for which this member stands."""

        def arrive(what: str) -> list[Buffer]:
            message = self.gather(pieces.encode(own).reshape(-1, 1), what).reshape(-1)
            return pieces.joined(pieces.decode(message, like), len(like))

        return arrive

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        """Return zeroed bytes shared with the members that have the other shards.

        If any member cannot have them, every member gets None.
        """
        return None

    def barrier_of_shards(self, what: str) -> None:
        """Wait for the members that have the other shards."""
        self.barrier(what)
