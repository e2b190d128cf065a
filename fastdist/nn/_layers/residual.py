"""The residual block."""

from collections.abc import Sequence
from typing import Any

from fastdist.nn._fusions import Branches
from fastdist.nn._layer import Layer
from fastdist.nn._plan import Container, Plan, check_parts, plan_of


class Residual(Container):
    """``body(x) + shortcut(x)``, or ``body(x) + x`` without a shortcut.

    Examples
    --------
    >>> nn.Residual(nn.ReLU())([-1.0, 2.0])
    array([-1.,  4.])
    """

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        check_parts({"body": body} if shortcut is None else {"body": body, "shortcut": shortcut})
        self.body, self.shortcut = body, shortcut

    def _arguments(self) -> dict[str, Any]:
        return {"body": self.body, "shortcut": self.shortcut}

    def _parts(self) -> Sequence[Layer]:
        return (self.body,) if self.shortcut is None else (self.body, self.shortcut)

    def _list_operations(self) -> Plan:
        return (Branches(plan_of(self.body), () if self.shortcut is None else plan_of(self.shortcut)),)
