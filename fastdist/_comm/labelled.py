"""A group's primitives for the rest of fastdist, which checks its own arrays and writes its own `what`."""

import zlib

from fastdist._backend import Array
from fastdist._comm.group import Group


def reduce(group: Group, source: Array, target: Array, op: str, what: str) -> None:
    group._reduce(source, target, op, what)


def gather(group: Group, array: Array, what: str) -> Array:
    return group._gather(array, what)


def broadcast(group: Group, array: Array, root: int, what: str) -> Array:
    return group._broadcast(array, root, what)


def barrier(group: Group, what: str) -> None:
    group._barrier(what)


def shared_zeros(group: Group, size: int, willing: bool) -> Array:
    return group._shared_zeros(size, willing)


def claim_order(group: Group, data: object, order: object) -> None:
    """Sends nothing. The next collective warns if members claim different orders for the same data."""
    group._claim("".join(f"{zlib.crc32(repr(part).encode()):08x}" for part in (data, order)))


def pass_on_claim(group: Group, claim: str) -> None:
    group._claim(claim)
