"""Fusing a batch norm with the sum and the ReLU that follow it, where nobody can see the values between.

The batch norm returns a blank. If the very next functions overwrite that, or it is dropped after a ReLU, its
own values are never needed. Any other function has them filled in first.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._passes.batch_norm import Normalization
from fastdist.torch._passes.functions import Traits


class Fusion:
    """`has_examples_first` tells whether a tensor may be a residual. If it `poisons`, a blank holds NaN."""

    def __init__(self, has_examples_first: Callable[[Tensor], bool], *, poisons: bool) -> None:
        self._has_examples_first, self._poisons = has_examples_first, poisons
        self._norm: Normalization | None = None
        self._blank: weakref.ref[Tensor]
        self._residual: Tensor | None = None
        self._is_recording = False

    def put_off(self, norm: Normalization) -> Tensor:
        """Return the batch norm's outputs, without their values for now."""
        blank = norm.blank()
        if self._poisons:  # so that the first check notices code which reads it behind the mode's back
            blank.data.fill_(torch.nan)
        self._norm, self._blank, self._is_recording = norm, weakref.ref(blank), torch.is_grad_enabled()
        return blank

    def meet(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the result of the module's next function if it is fused. Otherwise it can now be run."""
        norm = self._norm
        if norm is None:
            return None
        blank = self._blank()
        if args and args[0] is blank and torch.is_grad_enabled() == self._is_recording:
            assert blank is not None
            if traits.name == "relu" and (traits.writes or kwargs.get("inplace")):
                residual, self._norm, self._residual = self._residual, None, None
                return norm.outputs(residual, relu=True, over=blank)
            if traits.name == "relu" and self._residual is None:
                return norm.outputs(relu=True)
            if traits.name == "add" and traits.writes and not kwargs and self._can_add(blank, args[1:]):
                self._residual = args[1]
                return norm.blank(self._residual, over=blank)
        self.finish()
        return None

    def finish(self) -> None:
        """Give the latest blank its values, if anything still refers to it."""
        norm, residual, self._norm, self._residual = self._norm, self._residual, None, None
        blank = None if norm is None else self._blank()
        if norm is not None and blank is not None:
            norm.fill(blank, residual)

    def _can_add(self, blank: Tensor, others: Any) -> bool:
        if self._residual is not None or len(others) != 1 or type(others[0]) is not Tensor:
            return False
        residual = others[0]
        is_alike = residual.shape == blank.shape and residual.dtype is blank.dtype
        return is_alike and residual is not blank and self._has_examples_first(residual)
