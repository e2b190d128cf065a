"""Batch norm under autograd, with the statistics and the gradients' sums that `nn` has too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdist._backend import Backend, Operands, Statistics, backend_for
from fastdist._comm.sums import Sums
from fastdist._ops.batch_norm import global_backward
from fastdist._ops.statistics import global_statistics
from fastdist.torch._comm.groups import name_of
from fastdist.torch._layers.autograd import direct_apply
from fastdist.torch._operators import formulas, functional, kernels
from fastdist.torch._subclasses import BATCH_NORMS
from fastdist.torch._tensors import computing_on, empty_like, to_array, to_tensor

_WHAT = "a batch norm"
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class NormCall(NamedTuple):
    """A call of batch norm: torch's, or that of our `SyncBatchNorm` without its residual and ReLU."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    batches: Tensor | None = None
    mask: Tensor | None = None

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> "NormCall | None":
        """Return the call that these arguments make, or None if torch itself must run or refuse it."""
        if function is functional.batch_norm:
            x, weight, bias, _, own = args
            settings = own.training, own.momentum, own.eps
            call = cls(x, weight, bias, own.mean, own.variance, *settings, own.batches, own.mask)
        else:
            named = dict(zip(BATCH_NORMS[function], args, strict=False)) | kwargs
            call = cls(
                named["input"],
                named.get("weight"),
                named.get("bias"),
                named.get("running_mean"),
                named.get("running_var"),
                named.get("training", False),
                named.get("momentum", 0.1),
                named.get("eps", 1e-5),
            )
        x = call.x
        is_usual = type(x) is Tensor and x.ndim >= 2 and x.dtype in _FLOATS and (x.is_cpu or x.is_cuda)
        if not is_usual or torch._C._are_functorch_transforms_active():
            return None
        # On a GPU, inference is no quicker with our kernels.
        has_statistics = call.mean is not None and call.variance is not None
        return call if call.training or (x.is_cpu and has_statistics) else None


class _CheckedOperands(NamedTuple):
    """Stands for the `Batch` of `_ops`, whose checks suit arrays of any layout."""

    backend: Backend
    operands: Operands


def _checked(*arguments: Any, ceiling: float = 0.0) -> Any:
    operands = kernels.operands_of(*arguments)
    operands.ceiling = ceiling
    return _CheckedOperands(backend_for(operands.x), operands)


def _computing_on(x: Tensor) -> Any:
    """Return the context in which to call the kernels on `x`.

    On a CPU, the kernels keep their own number of threads, since torch may have been left with only one.
    """
    return torch._C.DisableTorchFunction() if x.is_cpu else computing_on(x)


def _without_rows(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor[:0] for tensor in tensors]


class Normalization:
    """A batch norm whose statistics are known: those of the examples that count in all of `sums`.

    Creating it is a collective, and so is its backward pass. If the sums are reproducible, that gives the
    weight and the bias their whole gradients on every rank.
    """

    def __init__(self, call: NormCall, sums: Sums, *, counts: bool = True) -> None:
        self.call = call._replace(x=kernels.dense(call.x))
        self._sums = sums
        self._counts = counts
        with torch.no_grad(), _computing_on(call.x):
            self._statistics = self._measured() if call.training else self._given()

    def outputs(self) -> Tensor:
        return self._node(None, None)

    def rectified(self, residual: Tensor | None, ceiling: float, *, over: Tensor | None) -> Tensor:
        """Return ``relu(outputs + residual)``, capped unless the ceiling is 0. It may go `over` a blank."""
        return self._node(over, residual, relu=True, ceiling=ceiling)

    def blank(self, residual: Tensor | None = None, *, over: Tensor | None = None) -> Tensor:
        """Return ``outputs + residual``, with their place in the graph but no values until `fill`."""
        return self._node(over, residual, is_blank=True)

    def fill(self, blank: Tensor, residual: Tensor | None) -> None:
        """Write the values into a tensor that `blank` has returned."""
        x, weight, bias = self.call[:3]
        with torch.no_grad(), _computing_on(x):
            batch = _checked(x, weight, bias, self.call.eps, self.call.mask, False, residual)
            batch.backend.forward(batch.operands, self._statistics, to_array(blank))

    def _node(
        self,
        over: Tensor | None,
        residual: Tensor | None,
        *,
        relu: bool = False,
        ceiling: float = 0.0,
        is_blank: bool = False,
    ) -> Tensor:
        call = self.call
        state = _SavedNormalization(self._statistics, call.eps, relu, ceiling, self._sums, self._counts)
        return _apply(over, call.x, call.weight, call.bias, residual, (state, call.mask, is_blank))

    def _measured(self) -> Statistics:
        call = self.call
        x, mask = (call.x, call.mask) if self._counts else _without_rows(call.x, call.mask)
        statistics = global_statistics(_checked(x, None, None, call.eps, mask), self._sums, _WHAT)
        if call.mean is not None and call.variance is not None:
            running = kernels.running(call.mean, call.variance, call.batches, call.momentum, x)
            kernels.track(statistics, running, _WHAT)
        return statistics

    def _given(self) -> Statistics:
        call = self.call
        assert call.mean is not None and call.variance is not None
        for name, given in ("running_mean", call.mean), ("running_var", call.variance):
            kernels.per_channel(name, given, call.x)  # which checks it
        packed = call.x.new_zeros((3, call.x.shape[1]), dtype=torch.float64)
        packed[0], packed[1] = call.mean, call.variance
        return Statistics(to_array(packed), given=True)


class _SavedNormalization(NamedTuple):
    statistics: Statistics
    eps: float
    relu: bool
    ceiling: float
    sums: Sums
    counts: bool


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        over: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        rest: tuple[_SavedNormalization, Tensor | None, bool],
    ) -> Tensor:
        state, mask, is_blank = rest
        ctx.state = state
        with _computing_on(x):
            y, target = empty_like(x, to_array(x)) if over is None else (over, to_array(over))
            if not is_blank:
                batch = _checked(
                    x, weight, bias, state.eps, mask, state.relu, residual, ceiling=state.ceiling
                )
                batch.backend.forward(batch.operands, state.statistics, target)
        if over is not None:
            ctx.mark_dirty(over)
        ctx.set_materialize_grads(False)
        # The bias and the residual only tell where the ReLU let the gradient through.
        ctx.save_for_backward(x, weight, bias if state.relu else None, residual if state.relu else None, mask)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:  # a blank that was written over
            return (None,) * 6
        x, weight, bias, residual, mask = ctx.saved_tensors
        state = ctx.state
        needs = ctx.needs_input_grad[1:5]  # of x, the weight, the bias and the residual
        with torch._C.DisableTorchFunction(), _computing_on(x):
            own, upstream = kernels.dense(x), dy
            if not state.counts:
                own, upstream, residual, mask = _without_rows(own, upstream, residual, mask)
            if torch.is_grad_enabled():
                comm = None if state.statistics.given else name_of(state.sums.group)
                inputs, packed = (own, weight, bias, residual), to_tensor(state.statistics.packed)
                found: Any = formulas.gradients(
                    upstream, inputs, mask, state.relu, packed, state.eps, comm, _WHAT
                )
            else:
                found = _gradients(state, own, weight, bias, residual, mask, upstream, needs[0] or needs[3])
            dx, dweight, dbias, dresidual = found
            if not state.counts and dx is not None:
                dx = dresidual = x * 0 + dx.sum()  # a second derivative must reach the same collectives
        gradients = dx, dweight, dbias, dy if dresidual is None else dresidual
        needed = [
            gradient if is_needed else None for gradient, is_needed in zip(gradients, needs, strict=True)
        ]
        return None, *needed, None


_apply = direct_apply(_Normalize)


def _gradients(
    state: _SavedNormalization,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    dy: Tensor,
    needs_dx: bool,
) -> tuple[Tensor | None, ...]:
    batch = _checked(x, weight, bias, state.eps, mask, state.relu, residual, ceiling=state.ceiling)
    dx, of_x = empty_like(x, batch.operands.x) if needs_dx else (None, None)
    dresidual, of_residual = (
        empty_like(x, batch.operands.x) if needs_dx and residual is not None else (None, None)
    )
    upstream = kernels._like_x("dy", dy, x)
    dtype = torch.float64 if weight is None or weight.dtype is torch.float64 else torch.float32
    dweight, dbias, destinations = kernels.room_for_parameters(x, dtype)
    global_backward(batch, state.statistics, upstream, of_x, of_residual, state.sums, destinations)
    return dx, dweight, dbias, dresidual
