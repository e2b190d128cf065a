"""Fusing a batch norm with the sum and the ReLU that follow it, where nobody can see the values between.

The batch norm returns a blank. If the very next functions overwrite that, or it is dropped after a ReLU, its
own values are never needed. Any other function has them filled in first.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._passes.axes import FIRST, tag_of
from fastdist.torch._passes.batch_norm import Normalization
from fastdist.torch._passes.functions import Traits


class Fusion:
    """Puts off a batch norm's output until it knows whether the next functions can be fused with it.

    It serves the tracker whose tags have this `owner`. With `poisons`, a blank holds NaN.
    """

    def __init__(self, owner: int, *, poisons: bool) -> None:
        self._owner, self._poisons = owner, poisons
        self._norm: Normalization | None = None
        self._blank: weakref.ref[Tensor]
        self._residual: Tensor | None = None
        self._is_recording = False

    def put_off(self, norm: Normalization) -> Tensor:
        """Return the batch norm's outputs, without their values for now."""
        blank = norm.blank()
        if self._poisons:  # so that the first check notices code which reads it behind the mode's back
            blank.data.fill_(torch.nan)
        self._norm = norm
        self._blank = weakref.ref(blank)
        self._is_recording = torch.is_grad_enabled()
        return blank

    def meet(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the result of the module's next function if it is fused, or None if it may run as usual."""
        norm = self._norm
        if norm is None:
            return None
        blank = self._blank()
        if args and args[0] is blank and torch.is_grad_enabled() == self._is_recording:
            assert blank is not None
            ceiling = _ceiling_of(traits, args, kwargs)
            if ceiling is not None and (traits.writes or kwargs.get("inplace")):
                residual = self._residual
                self._norm = self._residual = None
                return norm.rectified(residual, ceiling, over=blank)
            if ceiling is not None and self._residual is None:
                return norm.rectified(None, ceiling, over=None)
            if traits.name == "add" and traits.writes and not kwargs and self._can_add(blank, args[1:]):
                self._residual = args[1]
                return norm.blank(self._residual, over=blank)
        self.finish()
        return None

    def finish(self) -> None:
        """Give the latest blank its values, if anything still refers to it."""
        norm, residual = self._norm, self._residual
        self._norm = self._residual = None
        blank = None if norm is None else self._blank()
        if norm is not None and blank is not None:
            norm.fill(blank, residual)

    def _can_add(self, blank: Tensor, others: Any) -> bool:
        if self._residual is not None or len(others) != 1 or type(others[0]) is not Tensor:
            return False
        residual = others[0]
        is_alike = residual.shape == blank.shape and residual.dtype is blank.dtype
        return is_alike and residual is not blank and tag_of(residual) == (self._owner, FIRST)


def _ceiling_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> float | None:
    """Return the ceiling of a call that is a ReLU, or 0 if it has none. Return None for any other call."""
    if traits.name == "hardtanh":  # which is what nn.ReLU6 calls
        limits = args[1:] or (kwargs.get("min_val"), kwargs.get("max_val"))
        return 6.0 if tuple(limits) == (0, 6) else None
    return {"relu": 0.0, "relu6": 6.0}.get(traits.name)
