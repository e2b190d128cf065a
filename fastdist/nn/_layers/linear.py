"""Layers that are matrix products."""

from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, Rectified, Shape, Window, backend_for
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import choice, flag, integer
from fastdist.nn._layer import layer_dtype, like, random_weight, upstream
from fastdist.nn._layers.windows import as_images, pair, require_channels_last
from fastdist.nn._plan import BuiltIn, added
from fastdist.nn._sums import Backward

_PADDINGS = ("same", "valid")


class _Linear(BuiltIn):
    weight: Variable
    bias: Variable | None
    _parameters, _is_slow = ("weight", "bias"), True

    def _create(self, shape: tuple[int, ...], bias: bool, dtype: Any, seed: int | None) -> None:
        bias, dtype = flag("bias", bias), layer_dtype(dtype)
        self.weight = random_weight(shape, dtype, seed)
        self.bias = Variable(np.zeros(shape[-1], dtype), name="bias") if bias else None

    def _sizes(self, *names: str) -> dict[str, Any]:
        sizes = dict(zip(names, self.weight.shape[-2:], strict=True))
        return sizes | {"bias": self.bias is not None, "dtype": self.weight.dtype.name}

    def _add_bias_gradient(self, step: Step, backward: Backward, dy: Array) -> None:
        if not (bias := storage_of(self.bias)).frozen:
            backward.add_rows(
                step.sums or step.find_sums(len(dy)), bias.gradient(step.index), dy.reshape(-1, dy.shape[-1])
            )


class Dense(_Linear):
    """``x @ weight + bias`` over the last axis.

    Parameters
    ----------
    in_features, out_features : int
        The shape of ``weight``.
    bias : bool
    dtype : {"float32", "float64"}
        Inputs are converted to it.
    seed : int, optional
        For the weights, which start uniform within ``1 / sqrt(in_features)``.

    Examples
    --------
    >>> nn.Dense(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        shape = (integer("in_features", in_features, 1), integer("out_features", out_features, 1))
        self._create(shape, bias, dtype, seed)

    def _arguments(self) -> dict[str, Any]:
        return self._sizes("in_features", "out_features")

    def _run_forward(self, x: Any, step: Step) -> Array:
        weight = storage_of(self.weight).current()
        x = like("x", x, weight)
        if x.shape[-1:] != weight.shape[:1]:
            raise ValueError(
                f"x has shape {x.shape}, but its last axis must be in_features, {len(weight)}. "
                "For images, put nn.Flatten() first."
            )
        self._save(step, x)
        y = _product(step, x, weight)
        if self.bias is not None:
            y += storage_of(self.bias).current()
        return y

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        (step, x), storage = self._recall(backward), storage_of(self.weight)
        weight = storage.current()
        dy = upstream(dy, (*x.shape[:-1], weight.shape[1]), weight)
        if not storage.frozen:
            backward.add_product(step.sums or step.find_sums(len(x)), storage.gradient(step.index), x, dy)
        if self.bias is not None:
            self._add_bias_gradient(step, backward, dy)
        return _product(step, dy, weight.T) if need_dx else None


def _product(step: Step, a: Array, b: Array) -> Array:
    """Return a @ b, over the last axis of `a`."""
    backend = CPU if type(a) is np.ndarray else backend_for(a)
    out = step.empty(backend, (*a.shape[:-1], b.shape[1]), a.dtype)
    backend.product(a.reshape(-1, len(b)), b, out.reshape(-1, b.shape[1]))
    return out


class _Convolution(_Linear):
    """A signal is an image of one row."""

    _stride: tuple[int, int]
    _padding: str

    def _run_forward(self, x: Any, step: Step) -> Array:
        weight = storage_of(self.weight).current()
        x = x if isinstance(x, Rectified) else like("x", x, weight)
        window = self._window(x.shape)
        self._save(step, (x, window))
        backend = backend_for(weight)
        y = step.empty(backend, _output_shape(x, window, weight), weight.dtype)
        backend.convolve(window, as_images(x), _as_kernel(weight), as_images(y))
        if self.bias is not None:
            y += storage_of(self.bias).current()
        return y

    def _takes_rectified(self, x: Array) -> bool:
        """Return whether it can apply a batch norm and a ReLU to these images as it reads them."""
        weight = storage_of(self.weight).current()
        fits = type(weight) is np.ndarray and weight.ndim == 4 and weight.dtype == x.dtype
        return fits and CPU.takes_rectified(self._window(x.shape), x.shape[1:], weight)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        return self._differentiate(dy, backward, need_dx, None)

    def _add_backward(self, dy: Any, backward: Backward, owns_dy: bool, total: Array) -> Array:
        return self._differentiate(dy, backward, True, total)

    def _differentiate(self, dy: Any, backward: Backward, need_dx: bool, total: Array) -> Array:
        (step, (x, window)), storage = self._recall(backward), storage_of(self.weight)
        weight = storage.current()
        dy = as_images(upstream(dy, _output_shape(x, window, weight), weight))
        if not storage.frozen:
            sums = step.sums or step.find_sums(len(dy))
            backward.add_convolution(sums, storage.gradient(step.index), window, as_images(x), dy)
        if self.bias is not None:
            self._add_bias_gradient(step, backward, dy)
        if not need_dx:
            return None
        backend = backend_for(weight)
        adds = total is not None and _lies_as(total, x.shape, weight)
        dx = total if adds else step.empty(backend, x.shape, weight.dtype)
        backend.input_gradient(window, dy, _as_kernel(weight), as_images(dx), adds)
        return dx if adds or total is None else added(total, dx)

    def _arguments(self) -> dict[str, Any]:
        sides = self.weight.shape[:-2]
        size, stride = (sides, self._stride) if len(sides) == 2 else (sides[0], self._stride[1])
        window = {"kernel_size": size, "stride": stride, "padding": self._padding}
        return self._sizes("in_channels", "out_channels") | window

    def _window(self, shape: Shape) -> Window:
        *size, channels, _ = self.weight.shape
        least = size if self._padding == "valid" else [1] * len(size)
        require_channels_last(shape, least, channels)
        outputs, pads = [], []
        extents, size, least = ([1, *sides][-2:] for sides in (shape[1:-1], size, least))
        for extent, side, stride, smallest in zip(extents, size, self._stride, least, strict=True):
            outputs.append((extent - smallest) // stride + 1)
            pads.append(max((outputs[-1] - 1) * stride + side - extent, 0) // 2)
        return Window((size[0], size[1]), self._stride, (pads[0], pads[1]), (outputs[0], outputs[1]))


def _output_shape(x: Array, window: Window, weight: Array) -> Shape:
    return x.shape[0], *window.output[4 - len(x.shape) :], weight.shape[-1]


def _lies_as(array: Array, shape: Shape, weight: Array) -> bool:
    """Return whether a kernel that works with this weight can write a result of this shape there."""
    is_alike = array.dtype == weight.dtype and backend_for(array) is backend_for(weight)
    return is_alike and array.shape == shape and array.flags.c_contiguous


def _as_kernel(weight: Array) -> Array:
    return weight if weight.ndim == 4 else weight[None]


class Conv2D(_Convolution):
    """A convolution over channels-last images, (batch, height, width, channels).

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride : int or (int, int)
        ``weight`` is (kernel height, kernel width, in_channels, out_channels).
    padding : {"same", "valid"}
        "same" gives ``ceil(size / stride)`` outputs; an odd zero goes below or to the right.
    bias : bool
    dtype : {"float32", "float64"}
    seed : int, optional

    Examples
    --------
    >>> nn.Conv2D(1, 4, 3, stride=2)(np.ones((5, 7, 7, 1))).shape
    (5, 4, 4, 4)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: str = "same",
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        self._stride, self._padding = pair("stride", stride), choice("padding", padding, _PADDINGS)
        channels = integer("in_channels", in_channels, 1), integer("out_channels", out_channels, 1)
        self._create((*pair("kernel_size", kernel_size), *channels), bias, dtype, seed)


class Conv1D(_Convolution):
    """A convolution over channels-last signals, (batch, length, channels).

    The parameters are those of `Conv2D`, and ``weight`` is (kernel_size, in_channels, out_channels).

    Examples
    --------
    >>> nn.Conv1D(1, 4, 3, stride=2)(np.ones((5, 7, 1))).shape
    (5, 4, 4)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: str = "same",
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        self._stride = 1, integer("stride", stride, 1, 2**31)
        self._padding = choice("padding", padding, _PADDINGS)
        channels = integer("in_channels", in_channels, 1), integer("out_channels", out_channels, 1)
        self._create((integer("kernel_size", kernel_size, 1, 2**31), *channels), bias, dtype, seed)
