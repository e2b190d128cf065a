"""Attributes that belong to the replica that set them."""

import threading
from collections.abc import Iterator
from typing import Any

from fastdist._strategy.cluster import current

_ABSENT = object()
_BOOKKEEPING = ("_builder", "_kept", "_kept_plan", "_passes", "_steps")
_lock = threading.Lock()


class _ValuesByReplica(dict[int | None, Any]):
    """One attribute's value by replica, and under None the one that it had before."""

    def own(self) -> Any:
        """Return the current replica's value. Outside the replicas, return that of the first that has one."""
        replica = current.frame and current.frame.replica
        if replica:
            return self.get(replica.index, self[None])
        values = (self.get(0, self[None]), *self.values())
        return next((value for value in values if value is not _ABSENT), _ABSENT)


class ReplicaLocal:
    """A base class whose attributes belong to the replica that set them.

    One object serves all of a rank's replicas at once, so each needs its own copy of what it sets there.
    `_kept` names the attributes that were set while the object was in use, rather than while it was built.
    An object that one replica builds is for all of them. So until the object's first call, whatever that
    replica, its `_builder`, sets is the default for the others.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if not _set_for_replica(self, name, value):
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if hasattr(self, name) and _set_for_replica(self, name, _ABSENT):
            return
        if type(vars(self).get(name)) is _ValuesByReplica:
            getattr(self, name)  # raises if this replica has none
        object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value, _ in attributes(self)}
        return state | {"_builder": None, "_kept": set(vars(self).get("_kept", ()))}


def attributes(owner: ReplicaLocal) -> Iterator[tuple[str, Any, bool]]:
    """Yield each attribute's name, its value for the current replica, and whether it was set in use."""
    everything = vars(owner)
    kept = everything.get("_kept", ())
    for name, value in list(everything.items()):
        value = value.own() if type(value) is _ValuesByReplica else value
        if value is not _ABSENT and name not in _BOOKKEEPING:
            yield name, value, name in kept


def finish_building(owner: ReplicaLocal) -> None:
    vars(owner)["_builder"] = None


def _own_attribute(owner: ReplicaLocal, name: str) -> Any:
    value = object.__getattribute__(owner, name)
    if type(value) is not _ValuesByReplica:
        return value
    value = value.own()
    if value is _ABSENT:
        value = getattr(type(owner), name, _ABSENT)
    if value is _ABSENT:
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
    return value


def _user() -> Any:
    """Return what is using layers in this thread: a replica, a forward pass outside any, or None."""
    if current.frame and current.frame.replica:
        return current.frame.replica
    return current if current.steps else None


def _set_for_replica(owner: ReplicaLocal, name: str, value: Any) -> bool:
    """Set an attribute for the current replica alone. Return False if an ordinary attribute will do."""
    everything, user = vars(owner), _user()
    kept = everything.setdefault("_kept", set())
    building = everything.setdefault("_builder", user) is user
    if user is None or building:
        kept.discard(name)
    else:
        kept.add(name)
    if not getattr(user, "has_neighbours", False):
        return False
    if hasattr(getattr(type(owner), name, None), "__set__"):  # a property stores its own value
        return False
    with _lock:
        values = everything.get(name, _ABSENT)
        if type(values) is not _ValuesByReplica:
            # Only now, since it slows every lookup, and most processes have one replica.
            ReplicaLocal.__getattribute__ = _own_attribute  # type: ignore[method-assign, assignment]
            values = everything[name] = _ValuesByReplica({None: values})
    values[user.index] = value
    if building:
        values[None] = value
    return True
