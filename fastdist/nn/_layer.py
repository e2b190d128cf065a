"""The base class of layers."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._arguments import flag, integer, real
from fastdist._backend import Array, Shape, backend_for, move
from fastdist._backend.arrays import FLOAT32, FLOAT64, as_floats, c_ordered
from fastdist._distribute.context import current
from fastdist._distribute.states import check_keys, matching_array
from fastdist._distribute.variable import Variable

_WEIGHT_SUFFIX = ":debias_weight"


class Layer:
    """The base class of layers: write `forward` and `backward`.

    Variables and layers kept in attributes, or in lists and dicts there, are found by themselves. One layer
    object serves all of a rank's replicas at once, so any other attribute that is set inside a replica, such
    as what forward saves for backward, has a value for each replica.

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
    ...         self.factor.grad += (dy * self.x).sum()
    ...         return dy * self.factor.value
    >>> layer = Scale()
    >>> layer(np.array([3.0])), layer.backward(np.array([1.0])), layer.factor.grad
    (array([6.]), array([2.]), array(3.))
    """

    _saved: Any

    def __call__(self, x: Any, training: bool = True) -> Array:
        """Return the output for `x`, and keep what `backward` needs. `x` must not change until then."""
        training = flag("training", training)
        if "cupy" not in sys.modules or (current.frame and current.frame.replica):
            return self.forward(x, training=training)
        # CuPy computes on the current GPU, and only a replica has chosen one already.
        homes = (variable._home for variable in self._variables().values())
        with backend_for(next(homes, x)).activate():
            return self.forward(x, training=training)

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, training).")

    def backward(self, dy: Any) -> Array:
        """Return the gradient of the last input, and add the parameters' gradients to their ``grad``."""
        raise NotImplementedError(f"{type(self).__name__} must define backward(self, dy).")

    def parameters(self) -> list[Variable]:
        """Return the trainable variables, of the layers inside too, each once.

        Examples
        --------
        >>> [p.shape for p in nn.Dense(3, 2).parameters()]
        [(3, 2), (2,)]
        """
        return [variable for variable in dict.fromkeys(self._variables().values()) if variable.trainable]

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of every variable, trainable or not, by name. It never communicates.

        Examples
        --------
        >>> list(nn.Sequential(nn.Dense(3, 2)).state_dict())
        ['layers.0.weight', 'layers.0.bias']
        """
        state = {}
        for name, variable in self._variables().items():
            state[name] = variable.numpy()
            if variable._debias_weight:
                state[name + _WEIGHT_SUFFIX] = np.array(variable._debias_weight)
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
        variables = self._variables()
        check_keys("state", state, variables, more_allowed=True)
        check_keys(
            "state",
            state,
            [*variables, *(n + _WEIGHT_SUFFIX for n in variables if n + _WEIGHT_SUFFIX in state)],
        )
        values = {
            name: matching_array(f"state[{name!r}]", state[name], v._home) for name, v in variables.items()
        }
        weights = {n: real(n + _WEIGHT_SUFFIX, state.get(n + _WEIGHT_SUFFIX, 0), 1) for n in variables}

        def load(_: object = None) -> None:
            for name, variable in variables.items():
                variable._set(values[name])
                variable._debias_weight = weights[name]

        replica = current.frame and current.frame.replica
        if replica:
            replica._once("load_state_dict", None, load)
        else:
            load()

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
        for _, member in self._members():
            if isinstance(member, Layer):
                member.apply_updates()

    def _backward_parameters(self, dy: Any) -> None:
        """`backward` for a model's first layer, whose input gradient nobody needs."""
        self.backward(dy)

    def _members(self) -> Iterator[tuple[str, "Variable | Layer"]]:
        for name, value in list(vars(self).items()):
            if name not in ("_saved", "_per_replica"):
                yield from _members_of(name, value)

    def _variables(self) -> dict[str, Variable]:
        found = {}
        for name, member in self._members():
            if isinstance(member, Variable):
                found[name] = member
            else:
                found.update({f"{name}.{inner}": v for inner, v in member._variables().items()})
        return found

    def _recall(self) -> Any:
        """What `forward` put in `_saved`."""
        try:
            return self._saved
        except AttributeError:
            raise RuntimeError(
                f"{type(self).__name__}.backward was called before its forward pass."
            ) from None

    def _forget(self) -> None:
        """Free what `forward` saved, if this is the rank's only replica."""
        vars(self).pop("_saved", None)

    def __setattr__(self, name: str, value: Any) -> None:
        replica = current.frame and current.frame.replica
        if not replica or not replica._has_neighbours or any(_members_of(name, value)):
            vars(self).get("_per_replica", {}).pop(name, None)
            object.__setattr__(self, name, value)
        elif hasattr(type(self), name):
            if not hasattr(getattr(type(self), name), "__set__"):
                raise RuntimeError(
                    f"{type(self).__name__}.{name} is set inside a replica, but a class attribute would hide "
                    "the replicas' own values. Give it its default in __init__ instead."
                )
            object.__setattr__(self, name, value)
        else:
            values = vars(self).setdefault("_per_replica", {})
            values.setdefault(name, {None: vars(self).get(name, value)})[replica._index] = value
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_per_replica", {}).get(name)
        if values is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        replica = current.frame and current.frame.replica
        return values.get(replica._index if replica else 0, values[None])

    def __getstate__(self) -> dict[str, Any]:
        per_replica = {name: getattr(self, name) for name in vars(self).get("_per_replica", ())}
        return {k: v for k, v in {**per_replica, **vars(self)}.items() if k not in ("_saved", "_per_replica")}


def _members_of(name: str, value: Any) -> Iterator[tuple[str, Variable | Layer]]:
    if isinstance(value, Variable | Layer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members_of(f"{name}.{key}", item)


def layer_dtype(dtype: Any) -> np.dtype[Any]:
    for known in (FLOAT32, FLOAT64):
        if dtype is not None and (dtype == known.name if isinstance(dtype, str) else known == dtype):
            return known
    raise ValueError(f"dtype is {dtype!r}, but must be 'float32' or 'float64'.")


def random_weight(shape: Shape, dtype: np.dtype[Any], seed: int | None) -> Variable:
    """Uniform within 1/√fan_in, as in PyTorch. The last axis is the output's."""
    bound = 1 / math.sqrt(math.prod(shape[:-1]))
    generator = np.random.default_rng(None if seed is None else integer("seed", seed, 0, 2**128))
    return Variable(generator.uniform(-bound, bound, shape).astype(dtype), name="weight")


def on_this_device(name: str, value: Any) -> Array:
    """Floats on the current replica's device."""
    array, frame = as_floats(name, value), current.frame
    return array if frame is None or frame.replica is None else move(array, frame.replica._backend)


def like(name: str, value: Any, model: Array) -> Array:
    """C-ordered floats with the device and dtype of `model`."""
    return c_ordered(move(as_floats(name, value), backend_for(model)), model.dtype)


def upstream(dy: Any, shape: Shape, model: Array) -> Array:
    array = like("dy", dy, model)
    if array.shape != shape:
        raise ValueError(
            f"dy has shape {array.shape}, but must have the shape of the layer's output, {shape}."
        )
    return array
