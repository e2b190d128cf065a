"""What a group's members contribute to the one file that member 0 writes."""

import json
import zlib

from fastdist._backend.arrays import checksum
from fastdist._checkpoint.errors import CheckpointError
from fastdist._checkpoint.tree import Encoding
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json


def gather_replicas(encoding: Encoding, group: Group) -> None:
    """Complete member 0's "on_read" variables with the other members' replicas. A collective."""
    own = {name: count for name, count in encoding.replicas.items() if len(encoding.arrays[name]) < count}
    incomplete = gather_json(group, own)[0]
    if not incomplete:
        return
    with failing_together(group, CheckpointError):
        for name in incomplete:
            if name not in own:
                raise CheckpointError(f"cannot save {name!r}: it is 'on_read', so every member must pass it.")
    for name, count in incomplete.items():
        encoding.arrays[name] = group.all_gather(encoding.arrays[name])
        if len(encoding.arrays[name]) != count:
            raise CheckpointError(
                f"cannot save {name!r}: it is 'on_read', with a value on each of {count} replicas, but comm "
                f"reaches {len(encoding.arrays[name])}. Save on every rank, with the strategy's comm."
            )


def refuse_own_values(own: dict[str, int], group: Group) -> None:
    """Raise on every member if any one's `digests` differ from member 0's. A collective."""
    first = gather_json(group, own if group.rank == 0 else None)[0]
    with failing_together(group, CheckpointError):
        for name, digest in own.items():
            if first.get(name, digest) != digest:
                raise CheckpointError(
                    f"cannot save {name!r}: it differs from member 0's, and loading would give that to all. "
                    "To keep each member's, save a file for each with comm=None; to keep member 0's, pass it "
                    "only there."
                )


def digests(encoding: Encoding) -> dict[str, int]:
    """Return a checksum of each thing that loading would overwrite on every member."""
    if not encoding.rounds_alike:
        return {}
    digests = {path: zlib.crc32(json.dumps(node).encode()) for path, node in encoding.states.items()}
    for name, array in encoding.arrays.items():
        if name not in encoding.replicas and name not in encoding.scalars:
            digests[name] = checksum(array)
    return digests
