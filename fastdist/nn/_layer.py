"""The base class of layers."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend import Array, backend_for
from fastdist._comm.sums import Sums
from fastdist._strategy.cluster import current, current_replica, once_per_rank
from fastdist._strategy.states import check_keys, matching_array
from fastdist._strategy.step import Step, current_step
from fastdist._strategy.storage import VariableState, storage_of
from fastdist._strategy.variable import Variable
from fastdist._util import randomness
from fastdist._util.arguments import flag, real
from fastdist.nn._attributes import ReplicaLocal, attributes, finish_building
from fastdist.nn._passes import FRESH, REPLACED, SPENT, USED, awaits_backward, kept_arrays, spent_error

# What a state dict may hold beside a variable, and beside a layer.
_WEIGHT_SUFFIX, _REMAINDER_SUFFIX, _DRAWS_SUFFIX = ":debias_weight", ":remainder", ":draws"


class _DefaultMode:
    """The default of `training`: the calling layer's mode, and otherwise True, but for a Model's network."""

    def __repr__(self) -> str:
        return "True"


DEFAULT_MODE: Any = _DefaultMode()


class Layer(ReplicaLocal):
    """The base class of layers: write `forward` and `backward`.

    Variables and layers kept in attributes, or in lists and dicts there, are found by themselves. One layer
    object serves all of a rank's replicas at once, so an attribute that is set inside a replica, such as what
    forward saves for backward, belongs to that replica. An object that `__init__` made stays shared: assign
    to the attribute rather than change such an object in place.

    A layer that calls another without ``training`` passes on its own mode.

    Attributes
    ----------
    trainable : bool
        Set it to False to freeze the layer and all inside it: optimizers leave the weights alone, and batch
        norm uses its moving statistics and keeps them. A layer inside can be set to True again afterwards.

    Examples
    --------
    >>> class Scale(nn.Layer):
    ...     def __init__(self):
    ...         self.factor = fd.Variable(2.0)
    ...
    ...     def forward(self, x, training):
    ...         self.x = x
    ...         return x * self.factor.value
    ...
    ...     def backward(self, dy):
    ...         nn.add_gradient(self.factor, dy * self.x)  # one term for each example
    ...         return dy * self.factor.value
    >>> layer = Scale()
    >>> layer(np.array([3.0])), layer.backward(np.array([1.0])), layer.factor.grad
    (array([6.]), array([2.]), array(3.))
    """

    trainable = True
    _needs_a_batch = False  # in training
    _has_users_backward = False
    _predicts_by_default = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        backward = inspect.getattr_static(cls, "backward")
        if inspect.isfunction(backward) and backward.__globals__.get("__package__") != __package__:
            cls.backward = _inside_its_step(backward)  # type: ignore[method-assign]
            cls._has_users_backward = True

    def __call__(self, x: Any, training: bool = DEFAULT_MODE) -> Array:
        """Return the output for `x`, and keep what `backward` needs. `x` must not change until then."""
        return self._call(x, training)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable" and isinstance(value, bool | np.bool_):
            for layer in layers_in(self):
                vars(layer)["trainable"] = bool(value)
            for variable in variables_of(self):
                storage_of(variable).frozen = not value
        elif name == "trainable" and type(self).__module__ == "fastdist.nn":
            flag(name, value)  # a user's layer may mean something else by that name
        else:
            super().__setattr__(name, value)

    def _call(self, x: Any, training: Any, **options: Any) -> Array:
        finish_building(self)
        if training is DEFAULT_MODE and current_step() is None:
            training = not self._predicts_by_default
            if training:
                _warn_of_one_example(self, x)
        step = step_for(x, training)
        steps = vars(self).setdefault("_steps", {})
        earlier = steps.get(step.index)
        steps[step.index] = step
        if self.trainable is False:
            freeze_members(self)
        at_risk = _begin_users_pass(self, earlier, step) if self._has_users_backward else None
        with step:
            if step.replica or "cupy" not in sys.modules:
                y = self.forward(x, training=step.training, **options)
            else:
                # CuPy computes on the current GPU, and only a replica has chosen one already.
                homes = (storage_of(variable).value for variable in named_variables(self).values())
                with backend_for(next(homes, x)).activate():
                    y = self.forward(x, training=step.training, **options)
        if at_risk and not at_risk.keys() <= kept_arrays(self).keys():
            vars(self)["_passes"][step.index] = REPLACED  # forward has dropped what the earlier pass kept
        return y

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, training).")

    def backward(self, dy: Any) -> Array:
        """Return the gradient of the last input, and add the parameters' gradients to their ``grad``.

        The built-in layers also take ``input_gradient=False``, which saves the work for the input's gradient
        and returns None. A layer that has this parameter is given it when it comes first in such a pass.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backward(self, dy).")

    def parameters(self) -> list[Variable]:
        """Return the trainable variables, of the layers inside too, each once.

        Those of frozen layers are among them, so that an optimizer takes them up when they are unfrozen.

        Examples
        --------
        >>> [p.shape for p in nn.Dense(3, 2).parameters()]
        [(3, 2), (2,)]
        """
        return [variable for variable in variables_of(self) if variable.trainable]

    def variables(self) -> list[Variable]:
        """Return all the variables, trainable or not, of the layers inside too, each once.

        Examples
        --------
        >>> [v.name for v in nn.BatchNorm(3).variables()]
        ['gamma', 'beta', 'moving_mean', 'moving_variance']
        """
        return variables_of(self)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of every variable, trainable or not, by name. It never communicates.

        Of an "on_read" variable it has the current replica's value, or else that of this rank's replicas, by
        its aggregation. A `Dropout` that has drawn masks adds its place in their sequence.

        Examples
        --------
        >>> list(nn.Sequential(nn.Dense(3, 2)).state_dict())
        ['layers.0.weight', 'layers.0.bias']
        """
        state = {}
        for name, variable in named_variables(self).items():
            value, weight, remainder = storage_of(variable).state()
            state[name] = value
            if weight:
                state[name + _WEIGHT_SUFFIX] = np.array(weight)
            if remainder is not None:
                state[name + _REMAINDER_SUFFIX] = remainder
        for path, layer in named_layers(self).items():
            key = last_draw(layer)
            if key is not None:
                state[path + _DRAWS_SUFFIX] = np.array(key, np.uint64)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every variable on this rank. If anything does not match, nothing is changed.

        Examples
        --------
        >>> layer = nn.Dense(1, 1, bias=False)
        >>> layer.load_state_dict({"weight": [[5.0]]})
        >>> layer([[2.0]])
        array([[10.]], dtype=float32)
        """
        variables = named_variables(self)
        check_keys("state", state, variables, more_allowed=True)
        # A state may also list a variable under the name of whatever forward kept it in.
        suffixes = "", _WEIGHT_SUFFIX, _REMAINDER_SUFFIX
        optional = [name + suffix for name in named_variables(self, aliases=True) for suffix in suffixes]
        optional += [name for name in state if str(name).endswith(_DRAWS_SUFFIX)]
        check_keys("state", state, [name for name in optional if name in state])
        states = {storage_of(v): _saved_state(state, name, v) for name, v in variables.items()}
        draws = [(layer, _saved_draw(state, path)) for path, layer in named_layers(self).items()]

        def load() -> None:
            for storage, saved in states.items():
                storage.restore(saved)
            for layer, key in draws:
                note_draw(layer, key)

        once_per_rank("load_state_dict", None, load)

    def apply_updates(self) -> None:
        """Apply the moving-statistics updates that `BatchNorm` layers have deferred. A collective.

        Examples
        --------
        >>> layer = nn.BatchNorm(1, defer_updates=True, dtype="float64")
        >>> _ = layer([[1.0], [3.0]]), layer([[5.0], [7.0]])
        >>> layer.apply_updates()
        >>> layer.moving_mean.numpy()
        array([0.4])
        """
        for _, member, parent in _members(self):
            if isinstance(member, Layer) and parent is self:
                member.apply_updates()

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_saved", "_warned", "_last_draw")
        state = {name: value for name, value in super().__getstate__().items() if name not in transient}
        key = last_draw(self)
        if key is not None:
            state["_last_draw"] = key, None
        return state


def _saved_state(state: Mapping[str, Any], name: str, variable: Variable) -> VariableState:
    value = matching_array(f"state[{name!r}]", state[name], variable)
    weight = real(name + _WEIGHT_SUFFIX, state.get(name + _WEIGHT_SUFFIX, 0), 1)
    remainder = state.get(name + _REMAINDER_SUFFIX)
    if remainder is not None:
        remainder = matching_array(f"state[{name + _REMAINDER_SUFFIX!r}]", remainder, variable)
    return VariableState(value, weight, remainder)


def _saved_draw(state: Mapping[str, Any], path: str) -> randomness.Key | None:
    name = path + _DRAWS_SUFFIX
    if name not in state:
        return None
    return tuple(matching_array(f"state[{name!r}]", state[name], np.zeros(4, np.uint64)).tolist())


def note_draw(layer: Layer, key: randomness.Key | None) -> None:
    """Record the key of a layer's latest random numbers, from which its next ones follow."""
    if key is None:
        vars(layer).pop("_last_draw", None)
    else:
        vars(layer)["_last_draw"] = key, randomness.seedings


def last_draw(layer: Layer) -> randomness.Key | None:
    """Return what `note_draw` recorded, unless `set_seed` has started everything anew since."""
    key, seedings = vars(layer).get("_last_draw", (None, None))
    return key if seedings in (None, randomness.seedings) else None


def predict_by_default(network: Layer) -> None:
    """Make a call without `training` one of inference, so that using a trained network leaves it as it is."""
    for layer in layers_in(network):
        vars(layer)["_predicts_by_default"] = True


def step_for(x: Any, training: Any) -> Step:
    """Return the step that the caller is inside, in this mode, or else begin one for the batch `x`."""
    outer = current_step()
    if outer is not None:
        return outer if training is DEFAULT_MODE else outer.in_mode(flag("training", training))
    step = Step(training is DEFAULT_MODE or flag("training", training))
    replica = step.replica
    if step.training and replica and replica.cluster.reproducible:
        step.sums = Sums(replica.group, replica.find_grains(_count_examples(x), strictly=True))
    return step


def _inside_its_step(backward: Callable[..., Any]) -> Any:
    """Make a user's backward run in the step of its forward pass, however it is called."""

    @functools.wraps(backward)
    def in_step(self: Layer, *args: Any, **options: Any) -> Any:
        replica = current_replica()
        index = replica.index if replica else 0
        passes = vars(self).get("_passes", {})
        if index in passes and type(self).backward is in_step:  # not in a call through super()
            if passes[index] is SPENT:
                raise spent_error(self)
            passes[index] = SPENT if passes[index] is REPLACED else USED
        with vars(self).get("_steps", {}).get(index, contextlib.nullcontext()):
            return backward(self, *args, **options)

    return in_step


def _begin_users_pass(layer: Layer, earlier: Step | None, step: Step) -> dict[int, Any]:
    """Note that a user's forward pass begins, and return the arrays that an earlier pass may still need.

    The caller checks whether they are still there afterwards. A layer that keeps a stack does not drop them.
    """
    passes = vars(layer).setdefault("_passes", {})
    state = passes.get(step.index, USED)
    passes[step.index] = FRESH
    if earlier is not None and awaits_backward(state, earlier, step):
        return kept_arrays(layer)
    return {}


def freeze_members(layer: Layer) -> None:
    """Freeze what `trainable = False` did not reach: it may come from the class, or before the members."""
    for _, member, parent in _members(layer):
        if parent.trainable is not False:
            continue
        if isinstance(member, Variable):
            storage_of(member).frozen = True
        else:
            vars(member).setdefault("trainable", False)


def _count_examples(x: Any) -> int:
    """Return the length of a batch, which for a user's network may be of several arrays."""
    if isinstance(x, dict):
        return _count_examples(next(iter(x.values())))
    return _count_examples(x[0]) if isinstance(x, tuple) else len(x)


def _warn_of_one_example(network: Layer, x: Any) -> None:
    rows = (len(x),) if isinstance(x, list | tuple) else getattr(x, "shape", ())[:1]
    has_other_replicas = current.frame and current.frame.cluster.size > 1
    if rows != (1,) or has_other_replicas or "_warned" in vars(network):
        return
    vars(network)["_warned"] = True
    if any(layer._needs_a_batch and layer.trainable for layer in layers_in(network)):
        warnings.warn(
            "A network with batch norm was called on one example, and training is True by default: the "
            "example is normalised by its own statistics, and moves the stored ones. To predict, pass "
            "training=False.",
            stacklevel=4,
        )


def variables_of(layer: Layer) -> list[Variable]:
    """Return `Layer.variables()`, also of a user's layer that has an attribute called `variables`."""
    return list(dict.fromkeys(named_variables(layer).values()))


def named_variables(layer: Layer, aliases: bool = False) -> dict[str, Variable]:
    return {path: member for path, member, _ in _members(layer, aliases) if isinstance(member, Variable)}


def has_trainable_variables(layer: Layer) -> bool:
    return any(
        isinstance(member, Variable) and not storage_of(member).frozen for _, member, _ in _members(layer)
    )


def named_layers(layer: Layer) -> dict[str, Layer]:
    """Return the layer, and all that are inside it, by their paths."""
    return {"": layer} | {path: member for path, member, _ in _members(layer) if isinstance(member, Layer)}


def layers_in(layer: Layer) -> list[Layer]:
    return list(named_layers(layer).values())


def _members(root: Layer, aliases: bool = False) -> Iterator[tuple[str, Variable | Layer, Layer]]:
    """Yield each variable and layer inside, with its path and its parent.

    An attribute that was set in use adds only what was made there: a weight that is saved for backward is
    no second member. With `aliases`, such a variable is listed all the same.
    """
    return _walk(root, "", root, aliases, set())


def _walk(
    layer: Layer, prefix: str, root: Layer, aliases: bool, known: set[int]
) -> Iterator[tuple[str, Variable | Layer, Layer]]:
    """Do the work of `_members`. As a closure it would be a cycle, and keep the network alive."""
    for name, value, was_set_in_use in attributes(layer):
        if name == "_saved":
            continue
        for path, member in _members_of(prefix + name, value):
            if was_set_in_use:
                if not known:
                    known.update(_declared_ids(root))
                is_wanted_alias = aliases and isinstance(member, Variable)
                if id(member) in known and not is_wanted_alias:
                    continue
                known.update(_declared_ids(member))
            yield path, member, layer
            if isinstance(member, Layer):
                yield from _walk(member, f"{path}.", root, aliases, known)


def _declared_ids(member: Variable | Layer) -> Iterator[int]:
    """Yield the id of a member, and those of all the members that it was built with."""
    yield id(member)
    if not isinstance(member, Layer):
        return
    for name, value, was_set_in_use in attributes(member):
        if not was_set_in_use and name != "_saved":
            for _, inner in _members_of(name, value):
                yield from _declared_ids(inner)


def _members_of(name: str, value: Any) -> Iterator[tuple[str, Variable | Layer]]:
    """Yield the variables and layers in one attribute, which may be a list or a dict, with their paths."""
    if isinstance(value, Variable | Layer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _members_of(f"{name}.{key}", item)
