"""Parameters' gradients, as sums over the examples of the global batch.

Ordinarily a replica sums its own examples, and the optimizer adds up the replicas. In a reproducible strategy
the replicas share terms instead, and each completes its part of every sum, in an order that no split changes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fastdist import _core
from fastdist._backend import Array, Shape, Window, move
from fastdist._backend.arrays import FLOAT64, as_floats, c_ordered, compute_dtype
from fastdist._backend.layers.schedule import Sum
from fastdist._comm import tree
from fastdist._comm.sums import Sums
from fastdist._strategy.cluster import current
from fastdist._strategy.gradient import Gradient
from fastdist._strategy.step import Step, current_step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.variable import Variable

# A dense layer shares x and dy, rather than subtrees, unless they have this many times its weight's values.
_MOST_FACTOR_VALUES = 4
_BUCKET_BYTES = 1 << 18  # of gradients that are worth a message of their own


# A gradient, and either a table of its subtrees, or the x and dy whose product it is.
_Terms: TypeAlias = tuple[Gradient, tuple[Array, ...]]


class Backward:
    """One backward pass. The terms of its reproducible sums wait here, to travel in few messages."""

    sums: Sums  # of the terms that wait

    def __init__(self, last_use: bool = False) -> None:
        replica = current.frame and current.frame.replica
        self.index = replica.index if replica else 0
        self.last_use = last_use  # whether the activations may be freed or overwritten
        self.waiting: list[_Terms] = []
        # The terms that are on their way, with the function that waits for all the replicas' matrices.
        self._sent: tuple[list[_Terms], Callable[[], list[Array]]] | None = None

    def add_rows(self, sums: Sums, gradient: Gradient, matrix: Array) -> None:
        """Add the sum of a matrix's rows to `gradient`."""
        if sums.grains is None:
            with gradient.backend.activate():
                gradient.add(matrix.sum(axis=0, dtype=FLOAT64).reshape(gradient.array.shape))
            return
        nodes, edges = sums.grains.cut(len(matrix))
        table = np.empty((len(nodes), 1 + matrix.shape[1]))
        table[:, 1:] = _core.sum_rows(c_ordered(matrix, compute_dtype(matrix.dtype)), edges)
        table[:, 0] = nodes
        self.sums = sums
        self.waiting.append((gradient, (tree.roots(table),)))

    def add_product(self, sums: Sums, gradient: Gradient, x: Array, dy: Array) -> None:
        """Add x.T @ dy to `gradient`. All but the last axes of x and dy count as rows."""
        inputs, outputs = gradient.array.shape
        rows, drows = x.reshape(-1, inputs), dy.reshape(-1, outputs)
        grains = sums.grains
        if grains is None:
            gradient.add_product(rows, drows)
            return
        factor_values = grains.examples * (inputs + outputs)
        if x.ndim == 2 and factor_values <= _MOST_FACTOR_VALUES * inputs * outputs:
            self.sums = sums
            self.waiting.append((gradient, (x, dy)))
        else:
            roots = gradient.backend.transposed_products(rows, drows, grains.leaves(len(rows)))
            self._add_roots(sums, gradient, roots)

    def add_convolution(
        self, sums: Sums, gradient: Gradient, window: Window, images: Array, dy: Array
    ) -> None:
        """Add the gradient of a convolution's weight to `gradient`."""
        backend = gradient.backend
        if sums.grains is None:
            gradient.add(backend.weight_gradient(window, images, dy).reshape(gradient.array.shape))
            return
        leaves = sums.grains.leaves(len(dy))
        self._add_roots(sums, gradient, backend.weight_gradients(window, images, dy, leaves))

    def send_ahead(self) -> None:
        """Send the waiting terms in the background, if that is worthwhile, as a long computation begins.

        Sent any sooner, they would hold up the small messages of a batch norm in between.
        """
        if sum(g.array.nbytes for g, _ in self.waiting) >= _BUCKET_BYTES:
            self._send()

    def complete(self) -> None:
        """Finish every sum so far. A collective."""
        if self._sent is not None and self.waiting:
            self._send()
        sent, self._sent = self._sent, None
        terms, self.waiting = self.waiting, []
        if sent is not None:
            sent_terms, receive = sent
            self._add_up(sent_terms, receive())
        elif terms:
            matrices, is_table, what = _message(terms)
            self._add_up(terms, self.sums.gather_each(matrices, is_table, what))

    def _add_roots(self, sums: Sums, gradient: Gradient, roots: list[Sum]) -> None:
        """Put the sums of this replica's subtrees in a table, which waits to be sent."""
        table = np.empty((len(roots), 1 + gradient.array.size), compute_dtype(gradient.array.dtype))
        for row, (node, values) in zip(table, roots, strict=True):
            row[0] = node
            row[1:].reshape(values.shape)[...] = values
        self.sums = sums
        self.waiting.append((gradient, (table,)))

    def _send(self) -> None:
        """Start the waiting terms on their way, and meanwhile add up those that went before them."""
        terms, self.waiting = self.waiting, []
        matrices, is_table, what = _message(terms)
        earlier = self._sent
        self._sent = terms, self.sums.start_gather_each(matrices, is_table, what)
        if earlier is not None:
            earlier_terms, receive = earlier
            self._add_up(earlier_terms, receive())

    def _add_up(self, terms: list[_Terms], matrices: list[Array]) -> None:
        """Give each gradient this replica's part of its sum, from all the replicas' terms."""
        joined, shard = iter(matrices), self.sums.shard
        for gradient, own in terms:
            if len(own) == 2:  # the product kernel adds the examples in the order of the global batch
                x, dy = next(joined), next(joined)
                gradient.add_product(x, dy, shard)
            else:
                table = next(joined)
                part = shard.part_of(gradient.array.shape)
                gradient.add_part(shard, tree.total_of_part(table, part))


def _message(terms: list[_Terms]) -> tuple[list[Array], list[bool], str]:
    """Return the matrices to send, whether each is a table of subtrees, and the collective's label."""
    matrices: list[Array] = []
    is_table, kinds = [], []
    for gradient, own in terms:
        matrices += own
        is_table += [True] if len(own) == 1 else [False, False]
        kinds.append((gradient.array.shape, own[0].dtype))
    return matrices, is_table, _label(tuple(kinds))


@functools.lru_cache(maxsize=256)
def _label(gradients: tuple[tuple[Shape, np.dtype[Any]], ...]) -> str:
    return f"the gradients of {', '.join(f'{dtype} {shape}' for shape, dtype in gradients)}"


def add_gradient(variable: Variable, terms: Any) -> None:
    """Add the sum of per-example terms to ``variable.grad``, in a layer's `backward`.

    Under `fd.fit`, or in a strategy with ``reproducible=True``, this is a collective, and the sum has the
    same bits on any number of ranks.

    Parameters
    ----------
    variable : Variable
    terms : array
        The examples are on the first axis, and the last axes have the variable's shape. All but the latter
        are summed over.

    Examples
    --------
    >>> scale = fd.Variable([1.0, 1.0])
    >>> x, dy = np.array([[1.0, 2.0], [3.0, 4.0]]), np.ones((2, 2))
    >>> nn.add_gradient(scale, dy * x)
    >>> scale.grad
    array([4., 6.])
    """
    if not isinstance(variable, Variable):
        raise TypeError(f"variable is a {type(variable).__name__}, but must be an fd.Variable.")
    gradient = storage_of(variable).gradient()
    terms, shape = as_floats("terms", terms), variable.shape
    summed = terms.ndim - len(shape)
    if summed < 1 or terms.shape[summed:] != shape:
        raise ValueError(
            f"terms has shape {terms.shape}, but must be (examples, ..., {', '.join(map(str, shape))}) for "
            f"the variable {variable.name!r}. Leave the sum over the examples to add_gradient."
        )
    rows = move(terms, gradient.backend).reshape(math.prod(terms.shape[:summed]), math.prod(shape))
    step = current_step() or Step(True)
    backward = Backward()
    backward.add_rows(step.sums or step.find_sums(len(terms)), gradient, rows)
    backward.complete()
