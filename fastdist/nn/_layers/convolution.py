"""Convolutions over images and over signals."""

from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, Rectified, Shape, Window, backend_for
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._util.arguments import choice, integer
from fastdist.nn._inputs import like, upstream
from fastdist.nn._layers.weighted import WeightedLayer
from fastdist.nn._layers.windows import as_images, pair, require_channels_last
from fastdist.nn._plan import added
from fastdist.nn._sums import Backward

_PADDINGS = ("same", "valid")


class _Convolution(WeightedLayer):
    """The base class of the convolutions. It treats a signal as an image of one row."""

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
        """Return whether this layer can apply a batch norm and a ReLU to these images as it reads them."""
        weight = storage_of(self.weight).current()
        fits = type(weight) is np.ndarray and weight.ndim == 4 and weight.dtype == x.dtype
        return fits and CPU.takes_rectified(self._window(x.shape), x.shape[1:], weight)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        return self._differentiate(dy, backward, need_dx, None)

    def _add_backward(self, dy: Any, backward: Backward, owns_dy: bool, total: Array) -> Array:
        return self._differentiate(dy, backward, True, total)

    def _differentiate(self, dy: Any, backward: Backward, need_dx: bool, total: Array) -> Array:
        """Add to the parameters' gradients. Return dx if it is needed, plus `total` unless that is None."""
        step, (x, window) = self._recall(backward)
        storage = storage_of(self.weight)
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
        adds_in_place = total is not None and _can_write_into(total, x.shape, weight)
        dx = total if adds_in_place else step.empty(backend, x.shape, weight.dtype)
        backend.input_gradient(window, dy, _as_kernel(weight), as_images(dx), adds_in_place)
        if total is None or adds_in_place:
            return dx
        return added(total, dx)

    def _arguments(self) -> dict[str, Any]:
        sides = self.weight.shape[:-2]
        size, stride = (sides, self._stride) if len(sides) == 2 else (sides[0], self._stride[1])
        window = {"kernel_size": size, "stride": stride, "padding": self._padding}
        return self._weight_arguments("in_channels", "out_channels") | window

    def _window(self, shape: Shape) -> Window:
        """Check the input's shape, and return the window that slides over it."""
        weight_shape = self.weight.shape
        size, channels = weight_shape[:-2], weight_shape[-2]
        least = size if self._padding == "valid" else (1,) * len(size)  # the input that gives one output
        require_channels_last(shape, least, channels)
        extents = shape[1:-1]
        if len(size) == 1:
            extents, size, least = (1, extents[0]), (1, size[0]), (1, least[0])
        outputs, pads = [], []
        for extent, side, stride, smallest in zip(extents, size, self._stride, least, strict=True):
            count = (extent - smallest) // stride + 1
            overhang = max((count - 1) * stride + side - extent, 0)
            outputs.append(count)
            pads.append(overhang // 2)
        return Window((size[0], size[1]), self._stride, (pads[0], pads[1]), (outputs[0], outputs[1]))


def _output_shape(x: Array, window: Window, weight: Array) -> Shape:
    sides = window.output if len(x.shape) == 4 else window.output[1:]
    return x.shape[0], *sides, weight.shape[-1]


def _can_write_into(array: Array, shape: Shape, weight: Array) -> bool:
    """Return whether a kernel that works with this weight can write a result of this shape to `array`."""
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
        self._stride = pair("stride", stride)
        self._padding = choice("padding", padding, _PADDINGS)
        channels = integer("in_channels", in_channels, 1), integer("out_channels", out_channels, 1)
        sides = pair("kernel_size", kernel_size)
        self._create_variables(sides + channels, bias, dtype, seed)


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
        length = integer("kernel_size", kernel_size, 1, 2**31)
        self._create_variables((length, *channels), bias, dtype, seed)
