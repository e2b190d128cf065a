"""A group's primitives for the rest of fastdist, which checks its own arrays and writes its own `what`."""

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
