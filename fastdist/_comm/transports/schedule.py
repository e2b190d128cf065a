"""Who sends to whom, so that every rank ends with all their values combined in one order.

Values go up a binomial tree within each host, between the hosts' first ranks by recursive doubling, and down
again. Two hosts thus need one crossing of the network.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Hop(NamedTuple):
    """One step of a rank's schedule: it sends its value to `peer`, receives the peer's, or does both."""

    peer: int
    sends: bool
    # Where the received value goes: "before" or "after" the rank's own, or "instead" of it.
    place: str | None  # None if the rank only sends


def schedule(rank: int, hosts: Sequence[Sequence[int]]) -> list[Hop]:
    """Return a rank's hops in order. `hosts` lists the ranks of each host."""
    host = next(host for host in hosts if rank in host)
    up = _up_the_tree(rank, host)
    across = []
    if rank == host[0]:
        # Recursive doubling needs a power of two, so the first few leaders are merged in pairs.
        leaders = [ranks[0] for ranks in hosts]
        power_of_two = 1 << (len(leaders).bit_length() - 1)
        paired = 2 * (len(leaders) - power_of_two)
        if rank in leaders[:paired]:
            first_of_pair = leaders.index(rank) // 2 * 2
            up += _up_the_tree(rank, leaders[first_of_pair : first_of_pair + 2])
        remaining = leaders[:paired:2] + leaders[paired:]
        if rank in remaining:
            across = _recursive_doubling(rank, remaining)
    down = [_reversed(hop) for hop in reversed(up)]
    return up + across + down


def _up_the_tree(rank: int, ranks: Sequence[int]) -> list[Hop]:
    """Return the hops of a binomial tree that brings the values of all the `ranks` to the first of them."""
    index = ranks.index(rank)
    hops = []
    span = 1
    while span < len(ranks) and not index & span:
        if index + span < len(ranks):
            hops.append(Hop(ranks[index + span], sends=False, place="after"))
        span *= 2
    if index > 0:
        hops.append(Hop(ranks[index - span], sends=True, place=None))
    return hops


def _recursive_doubling(rank: int, ranks: Sequence[int]) -> list[Hop]:
    """Return the swaps that give all the values to each of the `ranks`, whose number is a power of two."""
    index = ranks.index(rank)
    hops = []
    span = 1
    while span < len(ranks):
        partner = index ^ span
        hops.append(Hop(ranks[partner], sends=True, place="after" if partner > index else "before"))
        span *= 2
    return hops


def _reversed(hop: Hop) -> Hop:
    """Return the hop that carries the result back along a hop of the way up."""
    if hop.sends:
        return Hop(hop.peer, sends=False, place="instead")
    return Hop(hop.peer, sends=True, place=None)
