"""How a collective fails: its members disagree, one has left, or the deadline passes."""

import functools
import hashlib
import logging
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence

from fastdist._arguments import real
from fastdist._core import HEADER_BYTES
from fastdist._wording import listed

LEAVING = "the end of the program"
CLOSING = "the closing of a communicator"
ORDER_MARK = "\0"
_ORDER_BYTES = 16
_TEXT_BYTES = HEADER_BYTES - _ORDER_BYTES - 8


class CollectiveError(RuntimeError):
    """The members of a group disagree on a collective, one has left, or the deadline has passed.

    The communicator stays unusable afterwards.

    Examples
    --------
    >>> def skip_on_one_replica():
    ...     context = fd.get_replica_context()
    ...     if context.rank == 0:
    ...         context.barrier()
    >>> try:
    ...     fd.MirroredStrategy(["cpu", "cpu"]).run(skip_on_one_replica)
    ... except fd.CollectiveError:
    ...     print("an error, not a hang")
    an error, not a hang
    """

    # Whether every member has seen this error, so that none is left waiting.
    _shared = False


@functools.lru_cache(maxsize=4096)
def header(what: str, rows: int = 0) -> bytes:
    """What a member says it is doing. Every header has one size, so that exchanging them is always safe.

    After ORDER_MARK, `what` may have a sampler's `order_digest`, which not every member need give.
    """
    what, _, order = what.partition(ORDER_MARK)
    text = what.encode(errors="backslashreplace")
    if len(text) > _TEXT_BYTES:
        text = text[: _TEXT_BYTES - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
    return text.ljust(_TEXT_BYTES) + order.encode().ljust(_ORDER_BYTES) + rows.to_bytes(8, "little")


def agreed_rows(headers: Sequence[bytes]) -> list[int]:
    """Each member's number of rows, which may differ; all else in the headers must not."""
    texts = [item[:_TEXT_BYTES] for item in headers]
    if len(set(texts)) > 1:
        error = disagreement("rank", enumerate(text.decode(errors="replace").rstrip() for text in texts))
        error._shared = True
        raise error
    check_orders({item[_TEXT_BYTES:-8] for item in headers})
    return [int.from_bytes(item[-8:], "little") for item in headers]


def order_digest(data: object, order: object) -> str:
    """Return a text whose first half stands for a sampler's data, and its second for the order."""
    return "".join(f"{zlib.crc32(repr(part).encode()):08x}" for part in (data, order))


def check_orders(orders: set[bytes]) -> None:
    """Warn if samplers of the same data have different orders."""
    if len(orders) > 1 and len({order[: _ORDER_BYTES // 2] for order in orders}) < len(orders):
        warnings.warn(
            "The members of a group made ShardedSamplers with different seeds or weights, so they cut up "
            "different batches: some examples are seen twice, and others never. Give all the same seed.",
            stacklevel=1,
        )


def disagreement(member: str, doings: Iterable[tuple[int, str]]) -> CollectiveError:
    sides: dict[str, list[int]] = {}
    for rank, what in doings:
        sides.setdefault(what, []).append(rank)
    lines = [f"  {naming(member, ranks)}: {what}" for what, ranks in sides.items()]
    cause = f"{naming(member, sides[LEAVING])} left early" if LEAVING in sides else f"the {member}s disagree"
    return CollectiveError(
        f"A collective cannot finish, because {cause}. They reached:\n"
        + "\n".join(lines)
        + f"\nEvery {member} must call the same collectives, in the same order, "
        "with the same shapes and dtypes."
    )


def departure(me: int, what: str, gone: Iterable[int]) -> CollectiveError:
    return disagreement("rank", [(me, what.partition(ORDER_MARK)[0]), *((rank, LEAVING) for rank in gone)])


def naming(member: str, ranks: Sequence[int]) -> str:
    return f"{member}{'s' * (len(ranks) > 1)} {listed(map(str, ranks), 16)}"


def default_timeout() -> float:
    text = os.environ.get("FASTDIST_TIMEOUT", "").strip() or "1800"
    try:
        seconds = float(text)
    except ValueError:
        raise ValueError(f"FASTDIST_TIMEOUT is {text!r}, but must be a number of seconds.") from None
    return real("FASTDIST_TIMEOUT", seconds, positive=True)


class Deadline:
    """One wait for other members: silent at first, then a warning, then an error."""

    def __init__(self, what: str, timeout: float, who: str, late: Callable[[], str] = str) -> None:
        self._what, self._timeout, self._who, self._late = what.partition(ORDER_MARK)[0], timeout, who, late
        self._start = time.monotonic()
        self._warned = False
        self.warning_time = min(60.0, timeout / 2)

    def check(self) -> float:
        """Return the seconds waited so far."""
        waited = time.monotonic() - self._start
        if waited > self.warning_time and not self._warned:
            self._warned = True
            logging.getLogger("fastdist").warning(
                "fastdist: warning: %s; it gives up after %g s.", self._story(waited), self._timeout
            )
        if waited > self._timeout:
            raise CollectiveError(
                f"The deadline has passed: {self._story(waited)}. If that much waiting is normal here, "
                "raise FASTDIST_TIMEOUT (in seconds)."
            )
        return waited

    def _story(self, waited: float) -> str:
        return f"{self._who} has waited {waited:.1f} s in {self._what} for {self._late() or 'the others'}"
