"""Claims: facts that the members must agree on, but that each one learns without communicating.

A sampler's order is one, and a global batch is another. A member notes each claim, and its next header
carries a digest of them. Two members' digests are compared only if they stand for the same sequence of
claims, so one member may still read a sampler by itself.
"""

import functools
import zlib
from collections.abc import Hashable, Iterable

SAMPLER, BATCH = 1, 2  # the topics, as bits
DIGEST_BYTES = 16
# A digest starts with its subject: the topics, and which claims were made. The rest is what they said.
_SUBJECT_BYTES = 8
_FAULTS = {
    SAMPLER: (
        "ShardedSamplers that differ in their seed, epoch, weights, length or batch size, so some examples "
        "would be seen twice and others never. Give all the same arguments, and the same calls of set_epoch."
    ),
    BATCH: (
        "different batches in distribute_dataset, so some examples would be seen twice and others never. "
        "Shuffle with the same seed on every rank or, if each has data of its own, pass sharded=True."
    ),
}


class Claims:
    """One member's claims since its last collective. `topics` is 0 if there are none."""

    def __init__(self) -> None:
        self.topics = self._subject = self._content = 0

    def add(self, topic: int, content: object, place: int = 0) -> None:
        """Note a claim. Two claims of one topic are compared only if they have the same `place`."""
        self.topics |= topic
        self._subject = zlib.crc32(f"{topic} {place}".encode(), self._subject)
        self._content = zlib.crc32(repr(content).encode(), self._content)

    def take(self) -> str:
        """Return the digest of the claims, and start again."""
        digest = f"{self.topics:x}{self._subject >> 4:07x}{self._content:08x}"
        self.topics = self._subject = self._content = 0
        return digest


@functools.cache
def claims_among(processes: Hashable) -> Claims:
    """Return the claims that all groups of these processes share, since any of them may communicate next."""
    return Claims()


def find_conflict(digests: Iterable[tuple[int, str]]) -> tuple[int, int, str] | None:
    """Return two members whose claims contradict each other, and a description of the fault; or None.

    `digests` pairs each member with its digest.
    """
    first_of_subject: dict[str, tuple[int, str]] = {}
    for member, digest in digests:
        subject = digest[:_SUBJECT_BYTES]
        earlier, expected = first_of_subject.setdefault(subject, (member, digest))
        if digest != expected:
            topics = int(digest[0], 16)
            faults = [fault for topic, fault in _FAULTS.items() if topics & topic]
            return earlier, member, " Or they have ".join(faults)
    return None
