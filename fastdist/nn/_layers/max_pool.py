"""Max pooling over images and over signals."""

from typing import Any

from fastdist._backend import Array, Shape, Window, backend_for
from fastdist._backend.arrays import c_ordered, compute_dtype
from fastdist._strategy.step import Step
from fastdist._util.arguments import integer
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._layers.windows import as_images, pair, require_channels_last
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class _MaxPool(BuiltIn):
    """The base class of max pooling. It treats a signal as an image of one row."""

    _size: tuple[int, int]
    _axes: int

    def _arguments(self) -> dict[str, Any]:
        return {"size": self._size if self._axes == 2 else self._size[1]}

    def _run_forward(self, x: Any, step: Step, fusion: object = None) -> Array:
        """Return the windows' maxima, and save the place of each, its winner.

        A `fusion` finds the winners again in its backward pass, so x is saved instead of them.
        """
        x = on_this_device("x", x)
        window, backend, dtype = self._window(x.shape), backend_for(x), compute_dtype(x.dtype)
        sides = window.output if x.ndim == 4 else window.output[1:]
        shape = (len(x), *sides, x.shape[-1])
        y = step.empty(backend, shape, dtype)
        winners = None if fusion else as_images(step.empty(backend, shape, dtype))
        backend.max_pool(window, as_images(c_ordered(x, dtype)), as_images(y), winners)
        self._save(step, (x.shape, x.dtype, window, y, winners, x if fusion else None), fusion)
        return c_ordered(y, x.dtype)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        step, (shape, dtype, window, y, winners, x) = self._recall(backward)
        backend = backend_for(y)
        if winners is None:
            winners = step.empty(backend, y.shape, y.dtype)
            backend.max_pool(window, x, step.empty(backend, y.shape, y.dtype), winners)
        dx = step.empty(backend, shape, y.dtype)
        backend.max_unpool(window, as_images(upstream(dy, y.shape, y)), winners, as_images(dx))
        return c_ordered(dx, dtype)

    def _window(self, shape: Shape) -> Window:
        require_channels_last(shape, self._size[-self._axes :])
        height = shape[1] if self._axes == 2 else 1
        width = shape[-2]
        return Window(self._size, self._size, (0, 0), (height // self._size[0], width // self._size[1]))


class MaxPool2D(_MaxPool):
    """The maximum of each `size` × `size` window of channels-last images.

    Windows do not overlap, and rows and columns that fill none are dropped. `size` may be a pair. Of equal
    maxima, the first gets all the gradient.

    Examples
    --------
    >>> nn.MaxPool2D(2)(np.arange(8.0).reshape(1, 2, 4, 1)).ravel()
    array([5., 7.])
    """

    _axes = 2

    def __init__(self, size: int | tuple[int, int]) -> None:
        self._size = pair("size", size)


class MaxPool1D(_MaxPool):
    """The maximum of each run of `size` values of channels-last signals. A shorter last run is dropped.

    Examples
    --------
    >>> nn.MaxPool1D(2)(np.arange(5.0).reshape(1, 5, 1)).ravel()
    array([1., 3.])
    """

    _axes = 1

    def __init__(self, size: int) -> None:
        self._size = 1, integer("size", size, 1, 2**31)
