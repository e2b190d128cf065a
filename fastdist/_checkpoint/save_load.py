"""Saving and loading, all or nothing, alone or as a group."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._backend.arrays import as_bytes, in_pieces
from fastdist._checkpoint import container, members, restore, tree
from fastdist._checkpoint.errors import CheckpointError
from fastdist._comm import Group, resolve_group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._util.files import reason

_PIECE_BYTES = 1 << 20


def save_checkpoint(path: str | os.PathLike[str], objects: Mapping[str, Any], *, comm: Any = None) -> None:
    """Write objects to one safetensors file, which replaces `path` only once it is whole and on disk.

    Parameters
    ----------
    path : str or path-like
        The file. Missing folders are created.
    objects : mapping
        Names to arrays, tensors, Variables, NumPy's Generators, JSON values, anything with
        ``state_dict()``, or lists, tuples and dicts of those.
    comm : optional
        Makes this a collective: member 0 writes its objects, and a failure is raised on all. What other
        members pass under the same names must be equal, but for plain values and "on_read" variables.

    Raises
    ------
    CheckpointError
        The file could not be written, or the members' objects differ. An earlier file is left as it was.
    TypeError
        An object is of none of the kinds above.

    Examples
    --------
    >>> import tempfile, fastdist as fd
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.save_checkpoint(f"{folder}/state.safetensors", {"step": 7})
    ...     fd.load_checkpoint(f"{folder}/state.safetensors")
    {'step': 7}
    """
    group, encoding = resolve_group(comm), tree.Encoding()
    with failing_together(group, CheckpointError, TypeError):
        path = Path(path)
        _check_names(objects)
        with _explained(f"cannot save {path}", unless=(CheckpointError, TypeError)):
            state = {name: encoding.encode(value, name) for name, value in objects.items()}
            digests = members.digests(encoding) if group.size > 1 else {}
    members.gather_replicas(encoding, group)
    if group.size > 1:
        members.refuse_own_values(digests, group)
    with (
        failing_together(group, CheckpointError),
        _explained(f"cannot save {path}", unless=(CheckpointError,)),
    ):
        if group.rank == 0:
            container.write(path, container.CHECKPOINT, encoding.arrays, {"state": state}, encoding.version)


def load_checkpoint(
    path: str | os.PathLike[str], objects: Mapping[str, Any] | None = None, *, comm: Any = None
) -> dict[str, Any]:
    """Restore objects in place from a checkpoint: all of them on every member, or none on any.

    Parameters
    ----------
    path : str or path-like
        A file from `save_checkpoint`.
    objects : mapping, optional
        Names to what should be restored: arrays, tensors, Variables, Generators, anything with
        ``state_dict()`` and ``load_state_dict()``, or lists, tuples and dicts of those.
    comm : optional
        Makes this a collective: member 0 reads the file, and a failure is raised on all.

    Returns
    -------
    dict
        The entries that were not restored in place. Plain values, such as a step, are always here.

    Raises
    ------
    CheckpointError
        The file is missing, truncated, altered, foreign or too new, or does not fit the objects or the
        memory.

    Examples
    --------
    >>> import tempfile, numpy as np, fastdist as fd
    >>> weights = np.zeros(2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.save_checkpoint(f"{folder}/state.safetensors", {"weights": np.ones(2), "step": 7})
    ...     fd.load_checkpoint(f"{folder}/state.safetensors", {"weights": weights})
    {'step': 7}
    >>> weights
    array([1., 1.])
    """
    group = resolve_group(comm)
    objects = {} if objects is None else objects
    with failing_together(group, CheckpointError, TypeError):
        path = Path(path)
        _check_names(objects)
        contents = container.read(path, container.CHECKPOINT) if group.rank == 0 else None
    contents = _from_first_member(group, contents, path)

    with failing_together(group, CheckpointError):
        with _explained(f"cannot load {path}", unless=(CheckpointError,)):
            arrays, fields = container.parse(contents, path)
        with _explained(f"{path} does not fit"):
            changes, rest = _plan(objects, fields["state"], arrays)

    with ExitStack() as undo:
        with failing_together(group, CheckpointError):
            for change in changes:
                undo.callback(change.write, change.old)  # first, since a write may fail halfway
                with _explained(f"{path} does not fit {change.name!r}"):
                    change.write(change.new)
        undo.pop_all()
    return rest


def _check_names(objects: object) -> None:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        found = f"the keys {list(objects)}" if isinstance(objects, Mapping) else f"a {type(objects).__name__}"
        raise TypeError(f"objects must map names to objects, as in {{'model': model}}; got {found}")


def _from_first_member(group: Group, contents: container.Contents | None, path: Path) -> container.Contents:
    """Return member 0's contents on every member. They travel in pieces, so nobody holds them twice."""
    if contents is not None and group.size == 1:
        return contents
    held, metadata = contents or ({}, {})
    own = {name: (array.shape, array.dtype.name) for name, array in held.items()}
    forms, metadata = gather_json(group, (own, metadata))[0]
    with failing_together(group, CheckpointError), _explained(f"cannot load {path}"):
        if contents is None:
            arrays = {
                name: np.empty(shape, container.dtype_named(dtype)) for name, (shape, dtype) in forms.items()
            }
            contents = container.Contents(arrays, metadata)
        # Try out the room that a broadcast needs. If it ran out in there, the others would not hear of it.
        np.empty(4 * _PIECE_BYTES, np.uint8)
    for array in contents.arrays.values():
        for piece in in_pieces(as_bytes(array), _PIECE_BYTES):
            piece[...] = group.broadcast(piece)
    return contents


def _plan(
    objects: Mapping[str, Any], nodes: dict[str, Any], arrays: container.Arrays
) -> tuple[list[restore.Restoration], dict[str, Any]]:
    """Return the changes to make, and the file's entries that are not restored in place."""
    missing = [name for name in objects if name not in nodes]
    if missing:
        raise CheckpointError(f"it holds {list(nodes)}, but not {missing}")
    changes: list[restore.Restoration] = []
    for name, target in objects.items():
        if restore.can_restore(target):
            changes += restore.plan(target, nodes.pop(name), arrays, name)
        elif not (target is None or isinstance(target, int | float | str | list | tuple | dict | np.generic)):
            raise CheckpointError(f"{name!r} is a {type(target).__name__}, which has no load_state_dict()")
        else:
            restore.refuse_unfilled(target, nodes[name], name)
    return changes, {name: tree.decode(node, arrays) for name, node in nodes.items()}


@contextmanager
def _explained(context: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn whatever a user's object raises into a CheckpointError, which the other members then hear of."""
    try:
        yield
    except unless:
        raise
    except Exception as error:
        detail = reason(error) if isinstance(error, MemoryError) else (str(error) or type(error).__name__)
        raise CheckpointError(f"{context}: {detail}") from error
