"""Operations made of others, and the rewrite that puts them into a plan. None changes what is computed.

Each layer of a fusion still saves what it would have saved alone, so that its own backward stays right.
"""

import dataclasses
import math
from typing import Any

from fastdist._backend import CPU, NOWHERE, Array, Operands, Rectified, Statistics
from fastdist._backend.arrays import FLOAT32, FLOAT64
from fastdist._ops.batch_norm import measure_sums
from fastdist._ops.operands import Batch
from fastdist._strategy.step import Step
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._layers.batch_norm import BatchNorm
from fastdist.nn._layers.convolution import Conv2D
from fastdist.nn._layers.max_pool import MaxPool2D
from fastdist.nn._layers.relu import ReLU
from fastdist.nn._plan import Operation, Plan, fusion_of, run_backward, run_forward
from fastdist.nn._sums import Backward


def fuse(plan: Plan) -> Plan:
    """Return the plan with neighbours that can run as one replaced by their fusion."""
    fused: list[Operation] = []
    for operation in plan:
        before = fused[-1] if fused else None
        if isinstance(before, BatchNorm) and isinstance(operation, MaxPool2D):
            fused[-1] = PoolThenNormalize(before, operation, _gives_own_output(fused[:-1]))
        elif (
            isinstance(before, Branches) and isinstance(operation, ReLU) and _ends_in_plain_norm(before.body)
        ):
            fused[-1] = AddAndRectify(before, operation)
        elif isinstance(before, BatchNorm | PoolThenNormalize) and isinstance(operation, Conv2D):
            fused[-1] = NormalizeOnLoad(before, operation)
        else:
            fused.append(operation)
    return fused


def _ends_in_plain_norm(plan: Plan) -> bool:
    return bool(plan) and isinstance(plan[-1], BatchNorm) and plan[-1]._activation is None


def _gives_own_output(plan: Plan) -> bool:
    """Return whether only the next operation holds the plan's output, and so may overwrite it."""
    return bool(plan) and isinstance(plan[-1], Conv2D | NormalizeOnLoad)


class _Compound(Operation):
    """An operation that is made of other operations, its `parts`."""

    parts: Plan

    def _learns(self) -> bool:
        return any(part._learns() for part in self.parts)


class Branches(_Compound):
    """The sum of two plans' outputs for one input."""

    def __init__(self, body: Plan, shortcut: Plan) -> None:
        self.body = body
        self.shortcut = shortcut
        self.parts = [*body, *shortcut]

    def _run_forward(self, x: Any, step: Step) -> Array:
        x = on_this_device("x", x)
        return _sum(run_forward(self.body, x, step), run_forward(self.shortcut, x, step))

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        dy = on_this_device("dy", dy)
        dx, owns_dx = run_backward(self.body, dy, backward, need_dx, False)
        return self.add_shortcut_gradient(dx, owns_dx, dy, backward, need_dx)

    def add_shortcut_gradient(
        self, dx: Array, owns_dx: bool, dskipped: Array, backward: Backward, need_dx: bool
    ) -> Array:
        """Go back through the shortcut, and add its gradient to the body's."""
        total = dx if owns_dx or dx is None else dx.copy()
        return run_backward(self.shortcut, dskipped, backward, need_dx, False, total)[0]


def _sum(y: Array, skipped: Array) -> Array:
    if y.shape != skipped.shape:
        raise ValueError(
            f"body gives shape {y.shape}, but the shortcut gives {skipped.shape}. "
            "Pass a shortcut that changes the shape as the body does."
        )
    return y + skipped.astype(y.dtype, copy=False)


class AddAndRectify(_Compound):
    """The batch norm that ends a residual block's body, the sum, and the ReLU after it, in one kernel."""

    def __init__(self, block: Branches, relu: ReLU) -> None:
        norm = block.body[-1]
        assert isinstance(norm, BatchNorm)
        self._front = block.body[:-1]  # the body up to its last batch norm
        self._block, self._norm, self._relu = block, norm, relu
        self.parts = (block, relu)

    def _run_forward(self, x: Any, step: Step) -> Array:
        x, norm = on_this_device("x", x), self._norm
        hidden = run_forward(self._front, x, step)
        skipped = run_forward(self._block.shortcut, x, step)
        if (hidden.shape, hidden.dtype) != (skipped.shape, skipped.dtype):
            return self._relu._run_forward(_sum(norm._run_forward(hidden, step), skipped), step)
        batch = norm._batch_of(hidden, step)
        fused = batch.with_residual_and_relu(skipped)
        y, (_, statistics, sums, corrections) = norm._normalize(fused, step)
        batch.operands.gamma, batch.operands.beta = fused.operands.gamma, fused.operands.beta  # renorm's
        norm._save(step, (batch, statistics, sums, corrections), fused)
        self._relu._save(step, y, fused)  # positive in the same places as the ReLU's input
        return y

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        fused = fusion_of(self._norm, self._relu, backward)
        if fused is None:
            return run_backward(self.parts, dy, backward, need_dx, owns_dy)[0]
        self._relu._recall(backward)
        step, (_, statistics, sums, corrections) = self._norm._recall(backward)
        # Without grains, one kernel may write dskipped as it sums, and then read x again.
        is_x_spent = backward.last_use and _gives_own_output(self._front) and sums.grains is not None
        dskipped = _room_for_gradient(fused, step, is_x_spent)
        dy = self._norm._differentiate(
            step, (fused, statistics, sums, corrections), dy, True, owns_dy, dskipped
        )
        del fused  # and with it the activations
        if need_dx and not self._block.shortcut:
            return run_backward(self._front, dy, backward, True, True, dskipped)[0]
        dx, owns_dx = run_backward(self._front, dy, backward, need_dx, True)
        return self._block.add_shortcut_gradient(dx, owns_dx, dskipped, backward, need_dx)


class PoolThenNormalize(_Compound):
    """Batch norm in training, and the max pooling after it.

    With a positive gamma, batch norm and ReLU keep each channel's values in order. So pooling can come first,
    and then only the values that it chose are normalised, and only they enter backward's sums.
    """

    def __init__(self, norm: BatchNorm, pool: MaxPool2D, owns_x: bool) -> None:
        self._norm, self._pool = norm, pool
        self._owns_x = owns_x
        self.parts = (norm, pool)

    def _run_forward(self, x: Any, step: Step, reader: Conv2D | None = None) -> Array:
        """Return the pooled outputs. They may be `Rectified` if a convolution, the `reader`, takes them."""
        norm, pool = self._norm, self._pool
        batch = norm._batch_of(x, step)
        if not (_trains_on_images(norm, batch, step) and _keeps_order(batch)):
            return pool._run_forward(norm._run_on(batch, step), step)
        fusion = object()
        chosen = _with_x(batch.operands, pool._run_forward(batch.operands.x, step, fusion))
        saved = norm._train(batch, None, step)
        norm._save(step, saved, fusion)
        _, statistics, _, _ = saved
        if reader is not None and _can_leave_to(reader, chosen):
            return _rectified(chosen, statistics)
        y = step.empty(CPU, chosen.x.shape, chosen.x.dtype)
        CPU.forward(chosen, statistics, y)
        return y

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        if fusion_of(self._norm, self._pool, backward) is None:
            return run_backward(self.parts, dy, backward, need_dx, owns_dy)[0]
        _, (_, _, window, chosen, _, _) = self._pool._recall(backward)
        step, (batch, statistics, sums, _) = self._norm._recall(backward)
        dy = upstream(dy, chosen.shape, chosen)
        share, total = measure_sums(CPU, _with_x(batch.operands, chosen), statistics, dy, sums, NOWHERE)
        self._norm._add_gradients(step, sums, share)
        if not need_dx:
            return None
        dx = _room_for_gradient(batch, step, self._owns_x and backward.last_use)
        CPU.unpool_through_norm(window, batch.operands, statistics, total, dy, dx)
        return dx


class NormalizeOnLoad(_Compound):
    """Batch norm with a ReLU in training, and the convolution after it, which applies both as it reads x.

    The batch norm's outputs are never written, and never kept for backward.
    """

    def __init__(self, first: BatchNorm | PoolThenNormalize, convolution: Conv2D) -> None:
        self._first, self._convolution = first, convolution
        self.parts = (first, convolution)

    def _run_forward(self, x: Any, step: Step) -> Array:
        return self._convolution._run_forward(self._run_first(x, step), step)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        return run_backward(self.parts, dy, backward, need_dx, owns_dy)[0]

    def _run_first(self, x: Any, step: Step) -> Array:
        if isinstance(self._first, PoolThenNormalize):
            return self._first._run_forward(x, step, self._convolution)
        norm = self._first
        batch = norm._batch_of(x, step)
        if not (_trains_on_images(norm, batch, step) and _can_leave_to(self._convolution, batch.operands)):
            return norm._run_on(batch, step)
        saved = norm._train(batch, None, step)
        norm._save(step, saved)
        _, statistics, _, _ = saved
        return _rectified(batch.operands, statistics)


def _room_for_gradient(batch: Batch, step: Step, is_x_spent: bool) -> Array:
    """Return an array like x. The CPU's kernels may write over x itself, which is then in the cache."""
    return batch.operands.x if is_x_spent and batch.backend is CPU else batch.empty(step.empty)


def _trains_on_images(norm: BatchNorm, batch: Batch, step: Step) -> bool:
    """Return whether `norm` trains without renorm, on images that the CPU's other kernels take."""
    x = batch.operands.x
    suits_kernels = batch.backend is CPU and x.dtype in (FLOAT32, FLOAT64) and x.flags.c_contiguous
    is_channels_last = x.ndim == 4 and batch.layout.axis in (-1, 3)
    trains = step.training and norm.trainable
    return suits_kernels and is_channels_last and trains and not norm._renorm


def _keeps_order(batch: Batch) -> bool:
    """Return whether normalising keeps each channel's values in their order."""
    gamma = batch.operands.gamma
    return gamma is None or bool((gamma > 0).all())


def _can_leave_to(convolution: Conv2D, operands: Operands) -> bool:
    """Return whether the convolution can apply this batch norm and its ReLU as it reads x."""
    return operands.relu and convolution._takes_rectified(operands.x)


def _rectified(operands: Operands, statistics: Statistics) -> Rectified:
    return Rectified(operands.x, CPU.coefficients(operands, statistics))


def _with_x(operands: Operands, x: Array) -> Operands:
    return dataclasses.replace(operands, extents=(math.prod(x.shape[:3]), x.shape[3], 1), x=x)
