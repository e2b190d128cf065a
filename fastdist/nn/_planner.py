"""The shortcuts that a network may take, chosen in one place. None changes what a layer computes.

- A network with convolutions tells the back end so, which then chooses the matrix product to suit.
- A BatchNorm and the MaxPool2D after it run as one.
- A BatchNorm writes its gradient over a `dy` that nobody else holds.
- Nothing before the first trainable variable computes a gradient, unless the caller wants the input's.
- A trainer frees the last step's activations before the next.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastdist._backend import Array
from fastdist._ops import pooled_norm
from fastdist.nn._attributes import call
from fastdist.nn._batch_norm import BatchNorm
from fastdist.nn._layer import Layer, has_trainable_variables, layers_in, upstream
from fastdist.nn._plain import Flatten, MaxPool2D, Pooled


def beside_convolutions() -> bool:
    """Whether the network of the current forward pass has any. It is searched only once."""
    network = call.network
    if network is None:
        return False
    if "_convolutional" not in vars(network):
        vars(network)["_convolutional"] = any(layer._convolves for layer in layers_in(network))
    return vars(network)["_convolutional"]


def forward(layers: Sequence[Layer], x: Any, training: bool) -> Array:
    waiting: list[Any] = list(_flattened(layers))[::-1]
    while waiting:
        layer = waiting.pop()
        if training and waiting and _are_norm_and_pool(layer, waiting[-1]) and layer._can_follow_pooling(x):
            x = _pool_and_normalize(layer, waiting.pop(), x)
        else:
            x = layer(x, training)
    return x


def backward(layers: Sequence[Layer], dy: Any, input_gradient: bool) -> Array:
    waiting: list[Any] = list(_flattened(layers))
    if not input_gradient:
        del waiting[
            : next((i for i, layer in enumerate(waiting) if has_trainable_variables(layer)), len(waiting))
        ]
    spare = False  # whether dy is an array that nobody else holds
    while waiting:
        layer = waiting.pop()
        if waiting and was_pooled_first(waiting[-1], layer):
            dy = _unpool_and_differentiate(waiting.pop(), layer, dy)
        elif not waiting and not input_gradient and _takes_input_gradient(layer):
            layer.backward(dy, input_gradient=False)
        elif spare and _is(layer, BatchNorm):
            dy = layer._backward(dy, overwrite=True)
        else:
            dy = layer.backward(dy)
        spare = _has(layer, "_new_dx") or (spare and _is(layer, Flatten))
    return dy if input_gradient else None


def forget(layers: Iterable[Layer]) -> None:
    """Free what the built-in layers among these saved for backward, on all of the rank's replicas."""
    for layer in layers:
        vars(layer).pop("_saved", None)


def was_pooled_first(norm: Any, pool: Any) -> bool:
    """Whether the last forward pass of both was their joint one."""
    return _are_norm_and_pool(norm, pool) and pool._recall().before_norm is norm._recall()


def _flattened(layers: Sequence[Any]) -> Iterator[Layer]:
    for layer in layers:
        if _has(layer, "_is_chain"):
            yield from _flattened(layer.layers)
        else:
            yield layer


def _is(layer: Any, kind: type) -> bool:
    """Exactly that: a subclass, or a replaced method, may do anything."""
    return type(layer) is kind and "forward" not in (own := vars(layer)) and "backward" not in own


def _has(layer: Layer, trait: str) -> bool:
    """Traits are not inherited, for the same reason."""
    return trait in vars(type(layer)) and _is(layer, type(layer))


def _takes_input_gradient(layer: Layer) -> bool:
    return "backward" not in vars(layer) and _has_flag(type(layer).backward)


@functools.cache
def _has_flag(method: Any) -> bool:
    return "input_gradient" in inspect.signature(method).parameters


def _are_norm_and_pool(first: Any, second: Any) -> bool:
    return _is(second, MaxPool2D) and _is(first, BatchNorm)


def _pool_and_normalize(norm: BatchNorm, pool: MaxPool2D, x: Array) -> Array:
    """Both layers save what they would have saved alone, and make the same collectives."""
    batch, window = norm._batch_of(x), pool._window(x.shape)
    norm._train(batch, None)
    y, chosen, winners = pooled_norm.forward(batch, norm._recall().statistics, window)
    pool._saved = Pooled(x.shape, x.dtype, window, chosen, winners, norm._recall())
    return y


def _unpool_and_differentiate(norm: BatchNorm, pool: MaxPool2D, dy: Any) -> Array:
    _, _, window, chosen, winners, (batch, statistics, group, _) = pool._recall()
    dy = upstream(dy, chosen.shape, chosen)
    return pooled_norm.backward(batch, statistics, group, window, chosen, winners, dy, norm._destinations())
