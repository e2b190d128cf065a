"""A convolution's three passes over arrays of any layout.

The methods need each pixel's channels adjacent. Other pictures are transposed a few at a time, so that the
copies stay in a cache.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry
from fastdist._backend.layers.layouts import Array, copy_transposed, is_adjacent, with_adjacent_channels
from fastdist._backend.layers.methods import Method, bias_gradient
from fastdist._backend.layers.schedule import Leaves, Sum, join_siblings
from fastdist._core import aligned_empty
from fastdist._util.threads import get_num_threads


class ConvolutionPasses:
    """Pictures are (count, height, width, channels), and weights are (outputs, taps, inputs)."""

    def __init__(self, geometry: Geometry, method: Method, gradient_method: Method) -> None:
        self.geometry, self._method, self._gradient_method = geometry, method, gradient_method
        self._of_input = (*geometry.picture, geometry.groups * geometry.inputs)
        self._of_output = (*geometry.output, geometry.groups * geometry.outputs)
        self._of_weights = (geometry.groups * geometry.outputs, geometry.taps, geometry.inputs)

    def forward(self, x: Array, weights: Array, bias: Array | None, channels_last: bool) -> Array:
        _check(x, (len(x), *self._of_input), x)
        return self._run(self._method.forward, x, weights, bias, self._of_output, channels_last)

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, channels_last: bool) -> Array:
        _check(dy, (len(dy), *self._of_output), dy)
        return self._run(self._method.input_gradient, dy, weights, bias, self._of_input, channels_last)

    def parameter_gradients(
        self, x: Array, dy: Array, leaves: Leaves, taps_last: bool, bias_from: int | None
    ) -> tuple[list[Sum], list[Sum]]:
        """Return the roots of the weights' gradient, and of the bias's, which sums `x` (0) or `dy` (1)."""
        _check(x, (len(dy), *self._of_input), dy)
        _check(dy, (len(x), *self._of_output), x)
        of_weights: list[Sum] = []
        of_bias: list[Sum] = []
        for pictures, some in self._pieces(leaves, is_adjacent(x, 3) and is_adjacent(dy, 3)):
            pair = with_adjacent_channels(x[pictures]), with_adjacent_channels(dy[pictures])
            of_weights = join_siblings(
                of_weights + self._gradient_method.weight_gradient(*pair, some, taps_last)
            )
            if bias_from is not None:
                of_bias = join_siblings(of_bias + bias_gradient(pair[bias_from], some))
        return of_weights, of_bias

    def pictures_in_a_piece(self) -> int:
        values = math.prod(self._of_input) + math.prod(self._of_output)
        return max(1, choices.values_in_a_piece(self.geometry) // values) * get_num_threads()

    def _run(
        self,
        convolve: Callable[[Array, Array, Array | None, Array], None],
        source: Array,
        weights: Array,
        bias: Array | None,
        shape: tuple[int, int, int],
        channels_last: bool,
    ) -> Array:
        count, (height, width, channels), dtype = len(source), shape, source.dtype
        _check(weights, self._of_weights, source)
        if bias is not None:
            _check(bias, (channels,), source)
        if channels_last:
            result = aligned_empty((count, *shape), dtype)
        else:
            planes = aligned_empty((count, channels, height * width), dtype)
            result = planes.mT.reshape(count, *shape)
        writes_in_place = channels_last or channels == 1 or height * width == 1
        step = max(count, 1) if writes_in_place and is_adjacent(source, 3) else self.pictures_in_a_piece()
        for start in range(0, count, step):
            some = slice(start, start + step)
            inputs = with_adjacent_channels(source[some])
            outputs = result[some] if writes_in_place else aligned_empty((len(inputs), *shape), dtype)
            convolve(inputs, weights, bias, outputs)
            if not writes_in_place:
                copy_transposed(outputs.reshape(len(inputs), -1, channels), planes[some], from_planes=False)
        return result

    def _pieces(self, leaves: Leaves, whole: bool) -> Iterator[tuple[slice, Leaves]]:
        """Yield a power of two of the grains at a time: their pictures, and their leaves among those."""
        grains = len(leaves.nodes)
        if whole and grains:
            yield slice(None), leaves
            return
        longest = max((stop - start for start, stop in itertools.pairwise(leaves.edges)), default=0)
        step = 1 << (max(1, self.pictures_in_a_piece() // max(longest, 1)).bit_length() - 1)
        for first in range(0, grains, step):
            edges = leaves.edges[first : first + step + 1]
            own_edges = tuple(edge - edges[0] for edge in edges)
            yield slice(edges[0], edges[-1]), Leaves(leaves.nodes[first : first + step], own_edges)


def _check(array: Array, shape: tuple[int, ...], like: Array) -> None:
    """Raise unless an operand has this shape, and the dtype of `like`.

    The kernels trust their arguments, and a tensor can change between a lookup and a pass.
    """
    if array.shape != shape or array.dtype != like.dtype:
        raise ValueError(
            f"A layer's operand is {array.dtype} of shape {array.shape}, with its channels last, but the "
            f"layer was set up for {like.dtype} of shape {shape}."
        )
