"""Layers made of layers."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastdist._backend import Array
from fastdist.nn import _pooled_norm
from fastdist.nn._batch_norm import BatchNorm
from fastdist.nn._layer import Layer, on_this_device
from fastdist.nn._linear import Conv2D, Dense
from fastdist.nn._plain import MaxPool2D


class Sequential(Layer):
    """Layers one after another. They are in ``layers``.

    Examples
    --------
    >>> nn.Sequential(nn.Dense(3, 8), nn.ReLU(), nn.Dense(8, 2))(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(self, *layers: Layer) -> None:
        _check_parts({f"layers[{i}]": layer for i, layer in enumerate(layers)})
        self.layers = layers
        inside = list(_with_descendants(self))
        if any(isinstance(layer, Conv2D) for layer in inside):
            # Convolutions are then most of the work, and BLAS's idle threads would halve their speed.
            for layer in inside:
                if isinstance(layer, Dense):
                    vars(layer)["_blas"] = False

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        waiting: list[Any] = list(reversed(self.layers))
        while waiting:
            layer = waiting.pop()
            if training and waiting and _pooled_norm.applies(layer, waiting[-1], x):
                x = _pooled_norm.forward(layer, waiting.pop(), x)
            else:
                x = layer(x, training)
        return x

    def backward(self, dy: Any) -> Array:
        """Return the gradient of the last input, and add to the parameters' ``grad``."""
        return _backward_through(self.layers, dy)

    def _backward_parameters(self, dy: Any) -> None:
        first = next((i for i, layer in enumerate(self.layers) if any(layer._members())), len(self.layers))
        dy = _backward_through(self.layers[first + 1 :], dy)
        for layer in self.layers[first : first + 1]:
            layer._backward_parameters(dy)

    def _forget(self) -> None:
        for layer in self.layers:
            layer._forget()


class Residual(Layer):
    """``body(x) + shortcut(x)``, or ``body(x) + x`` without a shortcut.

    Examples
    --------
    >>> nn.Residual(nn.ReLU())([-1.0, 2.0])
    array([-1.,  4.])
    """

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        _check_parts({"body": body} if shortcut is None else {"body": body, "shortcut": shortcut})
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        x = on_this_device("x", x)
        y, skipped = self.body(x, training), x if self.shortcut is None else self.shortcut(x, training)
        if y.shape != skipped.shape:
            raise ValueError(
                f"body gives shape {y.shape}, but the shortcut gives {skipped.shape}. "
                "Pass a shortcut that changes the shape as the body does."
            )
        return y + skipped.astype(y.dtype, copy=False)

    def backward(self, dy: Any) -> Array:
        """Return the gradient of the last input, and add to the parameters' ``grad``."""
        dy = on_this_device("dy", dy)
        dx = self.body.backward(dy)
        return dx + (dy if self.shortcut is None else self.shortcut.backward(dy)).astype(dx.dtype, copy=False)


def _backward_through(layers: Sequence[Layer], dy: Any) -> Array:
    waiting: list[Any] = list(layers)
    spare = False  # whether dy is an array that nobody else holds
    while waiting:
        layer = waiting.pop()
        if waiting and _pooled_norm.applied(waiting[-1], layer):
            dy = _pooled_norm.backward(waiting.pop(), layer, dy)
        elif spare and type(layer) is BatchNorm:
            dy = layer._backward(dy, overwrite=True)
        else:
            dy = layer.backward(dy)
        spare = type(layer) in (Conv2D, Dense, MaxPool2D)
    return dy


def _check_parts(parts: dict[str, Any]) -> None:
    seen: set[int] = set()
    for name, part in parts.items():
        if not isinstance(part, Layer):
            raise TypeError(f"{name} is {part!r}, but must be a layer object, such as nn.ReLU().")
        for layer in _with_descendants(part):
            if id(layer) in seen:
                raise ValueError(
                    f"{name} uses a {type(layer).__name__} object a second time, but a layer remembers "
                    "only its last forward pass. Create another; to tie weights, give it the same Variable."
                )
        seen.update(map(id, _with_descendants(part)))


def _with_descendants(layer: Layer) -> Iterator[Layer]:
    yield layer
    for _, member in layer._members():
        if isinstance(member, Layer):
            yield from _with_descendants(member)
