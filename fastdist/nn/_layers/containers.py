"""Layers made of layers."""

from collections.abc import Sequence
from typing import Any

from fastdist.nn._fusions import Branches, fuse
from fastdist.nn._layer import Layer, layers_in
from fastdist.nn._plan import Container, Plan, plan_of


class Sequential(Container):
    """Layers one after another. They are in ``layers``.

    Examples
    --------
    >>> nn.Sequential(nn.Dense(3, 8), nn.ReLU(), nn.Dense(8, 2))(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(self, *layers: Layer) -> None:
        _check_parts({f"layers[{i}]": layer for i, layer in enumerate(layers)})
        self.layers = layers

    def _arguments(self) -> dict[str, Any]:
        return {"layers": list(self.layers)}

    def _parts(self) -> Sequence[Layer]:
        return self.layers

    def _list_operations(self) -> Plan:
        return fuse([operation for layer in self.layers for operation in plan_of(layer)])


class Residual(Container):
    """``body(x) + shortcut(x)``, or ``body(x) + x`` without a shortcut.

    Examples
    --------
    >>> nn.Residual(nn.ReLU())([-1.0, 2.0])
    array([-1.,  4.])
    """

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        _check_parts({"body": body} if shortcut is None else {"body": body, "shortcut": shortcut})
        self.body, self.shortcut = body, shortcut

    def _arguments(self) -> dict[str, Any]:
        return {"body": self.body, "shortcut": self.shortcut}

    def _parts(self) -> Sequence[Layer]:
        return (self.body,) if self.shortcut is None else (self.body, self.shortcut)

    def _list_operations(self) -> Plan:
        return (Branches(plan_of(self.body), () if self.shortcut is None else plan_of(self.shortcut)),)


def _check_parts(parts: dict[str, Any]) -> None:
    seen: set[int] = set()
    for name, part in parts.items():
        if not isinstance(part, Layer):
            raise TypeError(f"{name} is {part!r}, but must be a layer object, such as nn.ReLU().")
        for layer in layers_in(part):
            if id(layer) in seen:
                raise ValueError(
                    f"{name} uses a {type(layer).__name__} object a second time, but a layer remembers "
                    "only its last forward pass. Create another; to tie weights, give it the same Variable."
                )
        seen.update(map(id, layers_in(part)))
