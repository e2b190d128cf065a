"""The container that runs its layers one after another."""

from collections.abc import Sequence
from typing import Any

from fastdist.nn._fusions import fuse
from fastdist.nn._layer import Layer
from fastdist.nn._plan import Container, Plan, check_parts, plan_of


class Sequential(Container):
    """Layers one after another. They are in ``layers``.

    Examples
    --------
    >>> nn.Sequential(nn.Dense(3, 8), nn.ReLU(), nn.Dense(8, 2))(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(self, *layers: Layer) -> None:
        check_parts({f"layers[{i}]": layer for i, layer in enumerate(layers)})
        self.layers = layers

    def _arguments(self) -> dict[str, Any]:
        return {"layers": list(self.layers)}

    def _parts(self) -> Sequence[Layer]:
        return self.layers

    def _list_operations(self) -> Plan:
        return fuse([operation for layer in self.layers for operation in plan_of(layer)])
