"""How a collective fails: its members disagree, one has left, or the deadline passes."""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence

from fastdist._comm.claims import DIGEST_BYTES, find_conflict
from fastdist._core import HEADER_BYTES
from fastdist._util.arguments import real
from fastdist._util.wording import listed

LEAVING = "the end of the program"
CLOSING = "the closing of a communicator"
CLAIMS_MARK = "\0"  # separates a collective's description from the digest of the claims

# A header is a text, a digest of claims, and a number of rows.
_ROWS_BYTES = 8
_TEXT_BYTES = HEADER_BYTES - DIGEST_BYTES - _ROWS_BYTES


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
    """Return the header in which a member says what it is doing.

    Every header has the same size, so exchanging them is safe even when the members disagree. `what` may
    end in CLAIMS_MARK and the digest of some `Claims`, which not every member has to give.
    """
    what, _, claims = what.partition(CLAIMS_MARK)
    text = what.encode(errors="backslashreplace")
    if len(text) > _TEXT_BYTES:
        ending = b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
        text = text[: _TEXT_BYTES - len(ending)] + ending
    digest = claims.encode().ljust(DIGEST_BYTES)
    return text.ljust(_TEXT_BYTES) + digest + rows.to_bytes(_ROWS_BYTES, "little")


def agreed_rows(headers: Sequence[bytes], ranks: Sequence[int] | None = None) -> list[int]:
    """Return each member's number of rows, or raise if the headers disagree on anything else.

    `ranks` names the members, if they are only some of their group.
    """
    members = range(len(headers)) if ranks is None else ranks
    try:
        texts = [item[:_TEXT_BYTES] for item in headers]
        if len(set(texts)) > 1:
            doings = [text.decode(errors="replace").rstrip() for text in texts]
            raise disagreement("rank", zip(members, doings, strict=True))
        digests = [item[_TEXT_BYTES:-_ROWS_BYTES] for item in headers]
        if len(set(digests)) > 1:
            check_claims("rank", zip(members, map(bytes.decode, digests), strict=True))
    except CollectiveError as error:
        error._shared = ranks is None
        raise
    return [int.from_bytes(item[-_ROWS_BYTES:], "little") for item in headers]


def check_claims(member: str, digests: Iterable[tuple[int, str]]) -> None:
    """Raise if two members' claims contradict each other. `member` is the word "rank" or "replica"."""
    conflict = find_conflict(digests)
    if conflict is not None:
        one, other, fault = conflict
        raise CollectiveError(f"{member.capitalize()}s {one} and {other} have {fault}")


def disagreement(member: str, doings: Iterable[tuple[int, str]]) -> CollectiveError:
    """Return the error that lists what each member was doing."""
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
    """Return the error of a rank that waits in `what` for ranks that have left."""
    doings = [(me, what.partition(CLAIMS_MARK)[0])]
    doings += [(rank, LEAVING) for rank in gone]
    return disagreement("rank", doings)


def naming(member: str, ranks: Sequence[int]) -> str:
    """Return words such as "rank 1" or "replicas 0, 2"."""
    noun = f"{member}s" if len(ranks) > 1 else member
    return f"{noun} {listed(map(str, ranks), 16)}"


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
        """`who` names the member that waits. `late` returns the names of those that it waits for, or ""."""
        self._what = what.partition(CLAIMS_MARK)[0]
        self._timeout, self._who, self._late = timeout, who, late
        self._start = time.monotonic()
        self._warned = False
        self.warning_time = min(60.0, timeout / 2)

    def check(self) -> float:
        """Warn or raise if it is time to, and return the seconds waited so far."""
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
