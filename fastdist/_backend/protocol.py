"""What a device must supply. Callers check every argument first, so a back end checks none."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.layers.schedule import Leaves, Sum

Array: TypeAlias = Any  # a NumPy or CuPy array
Shape: TypeAlias = tuple[int, ...]


@dataclass(slots=True)
class Operands:
    """The inputs of one batch norm.

    `x`, `residual`, and the `y`, `dy`, `dx` and `dresidual` that go with them, have one dtype, and their
    memory is a C-ordered block of `extents`, whatever their shape says. Any extent may be zero.
    """

    extents: tuple[int, int, int]  # outer, channels, inner
    x: Array
    mask: Array = None  # bool, C-ordered (outer, inner)
    gamma: Array = None  # (channels,), of any float dtype and stride
    beta: Array = None
    epsilon: float = 0.0
    relu: bool = False
    residual: Array = None
    ceiling: float = 0.0  # of the ReLU, as 6 for ReLU6; 0 is none. Only the CPU takes one


@dataclass(slots=True, eq=False)
class Statistics:
    """Each channel's mean and biased variance, and the number of x's values that they were measured from.

    All three are zero for an empty batch. `given` statistics come from the caller, so backward treats them as
    constants, and their count is zero.
    """

    packed: Array  # as kernels and messages hold them: C-ordered float64 (3, channels)
    given: bool = False

    @property
    def mean(self) -> Array:
        return self.packed[0]

    @property
    def variance(self) -> Array:
        return self.packed[1]

    @property
    def counts(self) -> Array:
        """The number of values in each channel, which is the same in all of them."""
        return self.packed[2]

    def count(self) -> int:
        """Return the number of values in a channel. On a GPU, this waits for the stream."""
        return int(self.packed[2, 0]) if self.packed.size else 0


@dataclass(slots=True)
class Running:
    """Running statistics, and how a batch moves them: old + (new - old) * rate, in float64."""

    mean: Array  # (channels,), of any float dtype and stride
    variance: Array
    rate: float | None  # 1 copies; None is 1 / (batches + 1), for a plain average
    unbiased: bool = False  # the batch's variance gets the factor n / (n - 1)
    batches: Array = None  # an int64 scalar that counts the updates


@dataclass(slots=True)
class Destination:
    """Where the gradient of a (channels,) parameter goes. The array may have any float dtype and stride."""

    array: Array
    add: bool = False

    def take(self, gradient: Array) -> None:
        if self.add:
            self.array += gradient
        else:
            self.array[...] = gradient


Destinations: TypeAlias = tuple[Destination | None, Destination | None]  # of dgamma and dbeta
NOWHERE: Destinations = (None, None)


@dataclass(slots=True)
class OptimizerStep:
    """The coefficients of one step of an optimizer.

    With g = gradient * gradient_scale + weight_decay * p, a step is p = p * shrink - rate * u, where

    sgd      u = g; or with a slot, m = momentum * m + g and u = m (nesterov: g + momentum * m)
    adam     m += (g - m) * first_rate;  v += (g² - v) * second_rate;  u = m / (√v * second_correction + ε)
    adagrad  v += g²;  u = g / (√v + ε)
    """

    rule: Literal["sgd", "adam", "adagrad"]
    rate: float
    gradient_scale: float = 1.0
    weight_decay: float = 0.0
    shrink: float = 1.0
    epsilon: float = 0.0
    momentum: float = 0.0
    nesterov: bool = False
    first_rate: float = 0.0
    second_rate: float = 0.0
    second_correction: float = 1.0
    average_rate: float = 0.0  # then average += (p - average) * average_rate


@dataclass(frozen=True, slots=True)
class Window:
    """A window sliding over C-ordered float32 or float64 images (n, height, width, channels)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]  # zeros above and to the left; `output` implies the rest
    output: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Rectified:
    """The outputs of a batch norm with a ReLU, which a convolution makes as it reads x."""

    x: Array  # C-ordered images
    coefficients: Array  # from `Cpu.coefficients`

    @property
    def shape(self) -> Shape:
        return self.x.shape


class Backend(Protocol):
    """One device. There is one object per device, so `is` compares them."""

    name: str
    xp: Any  # numpy or cupy

    def activate(self) -> AbstractContextManager[Any]:
        """Make `xp` create and compute on this device, in the current thread."""

    def put(self, array: Array) -> Array:
        """Return the array itself if it is on this device, or a copy here. The CPU takes only its own."""

    def to_host(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return this device's array as a NumPy array: `out`, a new one, or the array itself."""

    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    def empty(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> Array:
        """Return a new array. `strides` are those of a dense array; the default is C order."""

    def empty_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return host memory that this device copies to and from at full speed."""

    def forward(self, operands: Operands, statistics: Statistics | None, y: Array) -> Statistics:
        """Measure the statistics if they are None, write `y` unless it is None, and return the statistics.

        Where variance + epsilon is zero, so is the scale.
        """

    def inference(self, operands: Operands, mean: Array, variance: Array, y: Array) -> Statistics:
        """Do `forward` with given statistics, and return a copy of them. `y` may be `x` or `residual`."""

    def backward(
        self,
        operands: Operands,
        statistics: Statistics,
        dy: Array,
        sums: Array,
        dx: Array,
        dresidual: Array,
        destinations: Destinations = NOWHERE,
    ) -> Array:
        """Measure the sums if they are None, write `dx` and `dresidual` unless None, and return the sums.

        The sums are float64 (2, channels): Σ g·x̂ and Σ g, where g is `dy` behind the ReLU and the mask.
        Measured sums also go to the `destinations`. `dx` may be `dy`, and `dresidual` needs a `dx`.
        On the CPU, `dresidual` may be x if the sums are given.
        """

    def sum_by_grain(
        self, operands: Operands, edges: Array, statistics: Statistics | None = None, dy: Array = None
    ) -> Array:
        """Return a row for each run of `outer`: a zero, then its statistics or, with `dy`, backward's sums.

        A device without this cannot give reproducible sums.
        """
        raise TypeError(f"{self.name} has no reproducible sums.")

    def transposed_products(self, a: Array, b: Array, leaves: Leaves) -> list[Sum]:
        """Return a.T @ b for each subtree of some grains of the rows. It is for reproducible sums too."""
        raise TypeError(f"{self.name} has no reproducible sums.")

    def weight_gradients(self, window: Window, images: Array, dy: Array, leaves: Leaves) -> list[Sum]:
        """Do as `transposed_products`, for `weight_gradient`."""
        raise TypeError(f"{self.name} has no reproducible sums.")

    def merge(self, parts: Array, between: bool) -> Statistics:
        """Return the statistics of a whole from the packed ones of its parts, (parts, 3, channels).

        Without `between`, the variance leaves out the spread between the parts' means.
        """

    def track(self, batch: Statistics, running: Running, warning: str) -> None:
        """Move the running statistics, unless the batch was empty or any of them would not be finite.

        The latter gives a RuntimeWarning, unless `warning` is empty. It may come later, to avoid waiting.
        """

    def average(
        self,
        targets: list[Array],
        values: list[Any],
        rates: list[float],
        dtype: Any,
        remainders: list[Array] | None = None,
    ) -> bool:
        """Do target += (value - target) * rate for each pair; a rate of 1 copies, and one of 0 does nothing.

        Targets are dense and have `compute_dtype(dtype)`. This alone checks its input, being the fast path:
        unless every value is an array of `dtype` on this device, with its target's shape and memory order,
        nothing is changed and the result is False.

        `remainders` lie as their targets do, and carry what each step's rounding lost into the next (Kahan's
        summation). Where value - target is not finite, the step is target * (1 - rate) + value * rate.
        """

    def optimize(
        self,
        step: OptimizerStep,
        parameters: Sequence[Array],
        gradients: Sequence[Array],
        slots: Sequence[Sequence[Array]],
        averages: Sequence[Array] = (),
        others: Sequence[Array] = (),
    ) -> None:
        """Update each parameter and its slots, and then move the `averages`, if any, in place.

        The averages follow the parameters and then the `others`. All arrays are C-ordered and of one dtype.
        """

    def cross_entropy(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """Return each row's softmax cross entropy and gradient. Inputs are C-ordered; labels are int64."""

    def product(self, a: Array, b: Array, out: Array) -> None:
        """Set out = a @ b. `a` and `out` are C-ordered, and `b` is C- or Fortran-ordered."""

    def transposed_product(self, a: Array, b: Array, out: Array) -> None:
        """Set out = a.T @ b. `b` and `out` are C-ordered, and `a` is some columns of such a matrix."""

    def convolve(self, window: Window, images: Array, weight: Array, y: Array) -> None:
        """Write `y`. `weight` is C-ordered (window height, window width, input channels, output channels)."""

    def weight_gradient(self, window: Window, images: Array, dy: Array) -> Array:
        """Return the gradient of sum(convolve(window, images, weight) * dy) for `weight`."""

    def input_gradient(self, window: Window, dy: Array, weight: Array, dx: Array, adds: bool = False) -> None:
        """Write to `dx` the gradient of that sum for `images`. With `adds`, add it to what `dx` holds."""

    def max_pool(self, window: Window, images: Array, pooled: Array, winners: Array) -> None:
        """Write the maxima of windows that do not overlap, and a like array of the first place of each."""

    def max_unpool(self, window: Window, pooled: Array, winners: Array, images: Array) -> None:
        """Overwrite `images` with `pooled` at the recorded places and zero elsewhere."""
