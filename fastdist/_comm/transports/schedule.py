"""Who sends to whom, so that every rank ends with all their values combined in one order.

Values go up a binomial tree within each host, between the hosts' first ranks by recursive doubling, and down
again. Two hosts thus need one crossing of the network.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Transfer(NamedTuple):
    peer: int
    sends: bool
    place: str | None  # of what it receives: "before" or "after" its own value, or "instead"


def schedule(rank: int, hosts: Sequence[Sequence[int]]) -> list[Transfer]:
    host = next(host for host in hosts if rank in host)
    place, up, span = host.index(rank), [], 1
    while span < len(host) and not place & span:
        if place + span < len(host):
            up.append(Transfer(host[place + span], False, "after"))
        span *= 2
    between = []
    if place:
        up.append(Transfer(host[place - span], True, None))
    else:
        # The first few pair up, to leave a power of two.
        leaders = [host[0] for host in hosts]
        paired, place = 2 * (len(leaders) - (1 << len(leaders).bit_length() - 1)), leaders.index(rank)
        if place < paired:
            up.append(Transfer(leaders[place ^ 1], *((True, None) if place % 2 else (False, "after"))))
        left = leaders[:paired:2] + leaders[paired:]
        for bit in range(len(left).bit_length() - 1 if rank in left else 0):
            peer = left.index(rank) ^ 1 << bit
            between.append(Transfer(left[peer], True, "after" if peer >> bit & 1 else "before"))
    down = [Transfer(peer, not sends, "instead" if sends else None) for peer, sends, _ in reversed(up)]
    return up + between + down
