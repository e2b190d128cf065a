"""All that running a module may change, kept so that it can be put back."""

import collections
import functools
import inspect
import itertools
import operator
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastdist.torch._passes.axes import clear_tag
from fastdist.torch._passes.probe import is_same

_MOST_ITEMS = 4096  # a larger container is a table or a log, whose items are not followed
_MOST_BYTES = 1 << 18  # a larger array that the module does not hold itself is data, and is not copied
_PLAIN = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size, type}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ABSENT = object()
ALL_VALUES = float("inf")


class Change(NamedTuple):
    """What a container now has under a key. Without a key, it is the container's whole value."""

    container: Any
    key: Any
    value: Any

    @property
    def is_generator(self) -> bool:
        return isinstance(self.container, _GENERATORS)


class _Place(NamedTuple):
    kind: str
    path: str
    is_saved: bool


class Snapshot:
    """The state of a module: its layers' attributes, and what its hooks and its own code can reach.

    A tensor of over `eager_values` is copied only when `before_write` is told of it.
    """

    def __init__(self, module: nn.Module, *others: Any, eager_values: float = -1) -> None:
        self.layers: list[nn.Module] = []
        self._generators: list[tuple[Any, Any]] = []
        self._module, self._others = module, others
        self._empty: list[Any] = []
        self._containers: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._long: list[tuple[list[Any], int]] = []
        self._variables: list[tuple[Any, str, Any]] = []  # a scope, a name in it, and its value
        self._arrays: list[tuple[Any, Any]] = []
        self._tensors: list[Tensor] = []
        self._copies: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # a tensor, its memory, and its values
        self._seen: set[int] = set()
        self._has_lazy_layers = False

        self._distant: list[Any] = list(others)
        self._follow([module], held=True)
        while self._distant:
            self._follow([self._distant.pop()], held=False)
        if eager_values > 0:
            for tensor in self._tensors:
                if tensor.numel() <= eager_values:
                    self._copy(tensor)

    def before_write(self, target: Tensor) -> None:
        """Keep the values of whichever of the tensors share memory with `target`."""
        is_own_buffer = id(target) in self._seen and target._base is None and not target.requires_grad
        if is_own_buffer:  # the usual case, which needs no search
            self._copy(target)
        elif target.layout is torch.strided:
            for tensor in self._by_memory.get(target.untyped_storage().data_ptr(), ()):
                self._copy(tensor)

    def renewed(self) -> "Snapshot":
        """Return a snapshot of the module as it is now: this one, if only tensors' values have changed."""
        is_same = (
            not any(self._empty)
            and all(itertools.starmap(_is_unchanged, self._containers))
            and all(_read(scope, name) is before for scope, name, before in self._variables)
        )
        if not is_same or self._long or self._arrays or self._generators or self._has_lazy_layers:
            return self.anew(eager_values=-1)
        self._copies.clear()
        vars(self).pop("_by_memory", None)  # assigning to `data` moves a tensor
        return self

    def has_seen(self, identity: int) -> bool:
        """Return whether the object with this id is a part of the module."""
        return identity in self._seen

    def has_changed(self) -> bool:
        return next(self.changes(), None) is not None

    def changes(self) -> Iterator[Change]:
        """Yield all that has changed. A tensor's values are seen to change only if they were copied."""
        emptied: list[tuple[Any, Any]] = [(container, {}) for container in self._empty]
        for container, before in self._containers + emptied:
            if _is_unchanged(container, before):
                continue
            if not isinstance(container, dict):
                yield Change(container, None, list(container))
                continue
            for key in {**before, **container}:
                if container.get(key, _ABSENT) is not before.get(key, _ABSENT):
                    yield Change(container, key, container.get(key))
        for items, length in self._long:
            if len(items) != length:
                yield Change(items, None, items[length:])
        for scope, name, before in self._variables:
            if _read(scope, name) is not before:
                yield Change(scope, name, _read(scope, name))
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                yield Change(array, None, array.copy())
        for tensor, _, before in self._copies.values():
            if not is_same(tensor.detach(), before):
                yield Change(tensor, None, tensor.detach().clone())
        for generator, before in self._generators:
            state = _comparable(_state_of(generator))
            if state != _comparable(before):
                yield Change(generator, None, state)

    def restore(self) -> None:
        """Put everything back. The snapshot can be restored again later."""
        for container in filter(None, self._empty):
            container.clear()
        for container, before in self._containers:
            if not _is_unchanged(container, before):
                container.clear()
                if isinstance(container, dict | set):
                    container.update(before)
                else:
                    container.extend(before)
        for items, length in self._long:
            del items[length:]
        for scope, name, before in self._variables:
            if _read(scope, name) is not before:
                _write(scope, name, before)
        for array, before in self._arrays:
            array[...] = before
        for tensor, memory, before in self._copies.values():
            _restore_tensor(tensor, memory, before)
        for generator, before in self._generators:
            _set_state(generator, before)

    def anew(self, *, eager_values: float) -> "Snapshot":
        """Return a snapshot of the same module as it is now."""
        return Snapshot(self._module, *self._others, eager_values=eager_values)

    def name_of(self, change: Change) -> str:
        """Return the words by which an error names what has changed."""
        place = self._place_of(change)
        if place is not None:
            return f"the {place.kind} {place.path!r}"
        if isinstance(change.key, str) and change.key != "cell_contents":
            return f"the variable or entry {change.key!r}"
        return f"a {type(change.container).__name__} that a hook or forward fills"

    def path_of(self, change: Change) -> str | None:
        """Return the name in the module of what has changed, if a layer holds it."""
        place = self._place_of(change)
        return None if place is None else place.path

    def is_in_state_dict(self, change: Change) -> bool:
        place = self._place_of(change)
        return place is not None and place.is_saved

    def _place_of(self, change: Change) -> _Place | None:
        for path, layer in self._module.named_modules():
            for kind, own in (
                ("parameter", layer._parameters),
                ("buffer", layer._buffers),
                ("attribute", vars(layer)),
            ):
                if own is change.container:
                    names = [change.key]
                else:
                    names = [name for name, value in own.items() if value is change.container]
                if names:
                    name = names[0]
                    is_saved = kind != "attribute" and name not in layer._non_persistent_buffers_set
                    return _Place(kind, f"{path}.{name}".lstrip("."), is_saved)
        return None

    @functools.cached_property
    def _by_memory(self) -> dict[int, list[Tensor]]:
        found = collections.defaultdict(list)
        for tensor in self._tensors:
            if tensor.layout is torch.strided:
                found[tensor.untyped_storage().data_ptr()].append(tensor)
        return found

    def _copy(self, tensor: Tensor) -> None:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.data, tensor.detach().clone()

    def _follow(self, values: Iterable[Any], held: bool) -> None:
        """Keep these values and all that is in them. Those that are `held` belong to the module itself."""
        seen = self._seen
        for value in values:
            kind = type(value)
            if kind in _PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | set | collections.deque):
                if value:
                    self._keep_container(value, held)
                else:
                    self._empty.append(value)
            elif isinstance(value, Tensor):
                is_wanted = held or value.numel() * value.itemsize <= _MOST_BYTES
                if is_wanted and not nn.parameter.is_lazy(value):
                    self._tensors.append(value)
            elif isinstance(value, tuple):
                self._follow(value[:_MOST_ITEMS], held)
            elif isinstance(value, nn.Module):
                self._keep_layer(value, held)
            else:
                self._keep_object(value, held)

    def _keep_container(self, container: Any, held: bool) -> None:
        if len(container) <= _MOST_ITEMS:
            before = dict(container) if isinstance(container, dict) else list(container)
            self._containers.append((container, before))
            self._follow(before.values() if isinstance(before, dict) else before, held)
        elif isinstance(container, list):
            self._long.append((container, len(container)))

    def _keep_layer(self, layer: nn.Module, held: bool) -> None:
        if held:
            self.layers.append(layer)
        # A lazy layer keeps the shapes that its first call gives it.
        if hasattr(layer, "_initialize_hook"):
            self._has_lazy_layers = True
        else:
            self._keep_container(vars(layer), held)
            self._keep_class(type(layer))

    def _keep_object(self, value: Any, held: bool) -> None:
        if isinstance(value, types.FunctionType):
            self._keep_scopes(value)
        elif isinstance(value, types.MethodType):
            self._distant += value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            self._distant += value.func, value.args, value.keywords
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_BYTES and value.flags.writeable and value.dtype != object:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom) and value is not torch.default_generator:
                self._generators.append((value, _state_of(value)))
        elif _holds_users_state(value):
            self._follow([vars(value)], held)
            self._keep_class(type(value))

    def _keep_class(self, kind: type) -> None:
        for base in _users_classes(kind):
            if id(base) in self._seen:
                continue
            self._seen.add(id(base))
            for name, value in vars(base).items():
                if isinstance(value, types.FunctionType):
                    if name != "__init__":
                        self._distant.append(value)
                elif not name.startswith(("__", "_abc_")):
                    self._keep_variable(base, name)

    def _keep_scopes(self, function: types.FunctionType) -> None:
        if _is_library(function.__code__.co_filename):  # whose state is none of ours to put back
            self._distant.append(getattr(function, "__wrapped__", None))
            return
        for cell in function.__closure__ or ():
            self._keep_variable(cell, "cell_contents")
        for name in _global_names(function.__code__):
            self._keep_variable(function.__globals__, name)

    def _keep_variable(self, scope: Any, name: str) -> None:
        value = _read(scope, name)
        if value is not _ABSENT and not isinstance(value, types.ModuleType):
            self._variables.append((scope, name, value))
            self._distant.append(value)


def _is_unchanged(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return False
    if isinstance(container, dict):
        return all(map(operator.is_, container, before)) and all(
            map(operator.is_, container.values(), before.values())
        )
    return all(map(operator.is_, container, before))


def _restore_tensor(tensor: Tensor, memory: Tensor, before: Tensor) -> None:
    clear_tag(tensor)
    if tensor.layout is not torch.strided:
        tensor.data = before.clone()
    elif tensor.data_ptr() != memory.data_ptr() or not is_same(tensor.detach(), before):
        # Through `data`, so that a graph which holds the tensor stays valid.
        tensor.data = memory.copy_(before)


def _is_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def _holds_users_state(value: Any) -> bool:
    if isinstance(value, type | torch.utils.data.Dataset | torch.optim.Optimizer):
        return False
    kind: Any = type(value)
    is_users = kind is types.SimpleNamespace or bool(_users_classes(kind))
    return is_users and hasattr(value, "__dict__")


@functools.lru_cache(maxsize=4096)
def _users_classes(kind: type) -> list[type]:
    """Return those of a class and its bases that come from no installed library."""

    def is_users(base: type) -> bool:
        if base.__module__ in ("builtins", "torch.nn") or base.__module__.startswith("fastdist."):
            return False
        if base.__module__.partition(".")[0] in sys.stdlib_module_names:
            return False
        file = getattr(inspect.getmodule(base), "__file__", None)
        return not _is_library(file or "")

    return list(filter(is_users, kind.__mro__))


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_global_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return tuple({*code.co_names}.union(*inner))


def _read(scope: Any, name: str) -> Any:
    if isinstance(scope, types.CellType):
        try:
            return scope.cell_contents
        except ValueError:
            return _ABSENT
    return (scope if isinstance(scope, dict) else vars(scope)).get(name, _ABSENT)


def _write(scope: Any, name: str, value: Any) -> None:
    write: Callable[..., None] = operator.setitem if isinstance(scope, dict) else setattr
    write(scope, name, value)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _comparable(state: Any) -> str:
    with np.printoptions(threshold=sys.maxsize):
        return repr(state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
