"""Random numbers that depend on an example's place in the global batch, and not on who holds it."""

import itertools
import math
import secrets
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._core import box_muller
from fastdist._util.arguments import integer

Key: TypeAlias = tuple[int, int, int, int]  # the seed, what it is for, the step, and the draw
WEIGHTS, DROPOUT, TRANSFORM, SAMPLING = range(4)


def keys_for(seed: int, purpose: int, step: int = 0) -> Iterator[Key]:
    """Return the keys of draws 0, 1, 2 and so on. Unlike a generator, the iterator is safe among threads."""
    repeat = itertools.repeat
    return zip(repeat(seed), repeat(purpose), repeat(step), itertools.count(), strict=False)


_keys: dict[int, Iterator[Key]] = {}  # empty until there is a seed
seedings = 0  # the calls of set_seed so far


def set_seed(seed: int) -> None:
    """Make layers that are created with ``seed=None``, and `nn.Dropout`, repeat from run to run.

    The call restarts both sequences for the whole process, and never communicates. With several ranks, it
    is rank 0's seed that counts.

    Examples
    --------
    >>> def weight():
    ...     fd.set_seed(0)
    ...     return nn.Dense(1, 1).weight.numpy().item()
    >>> weight() == weight()
    True
    """
    global seedings
    seed = integer("seed", seed, 0, 2**64 - 1)
    seedings += 1
    _keys.update({purpose: keys_for(seed, purpose) for purpose in (WEIGHTS, DROPOUT)})


def next_key(purpose: int) -> Key:
    """Return the next key after `set_seed`, or a random one if there is no seed."""
    return next(_keys.get(purpose) or keys_for(secrets.randbits(64), purpose))


def words(key: Key, first: int, rows: int, each: int) -> NDArray[np.uint64]:
    """Return `each` random words for each of `rows` examples, from example `first` on.

    NumPy promises never to change PCG64's raw stream.
    """
    stream = np.random.PCG64(np.array(key, np.uint64).view(np.uint32))
    return stream.advance(first * each).random_raw((rows, each))


def unit_interval(random_words: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (random_words >> 11) * 2.0**-53


class Draws:
    """The `random` that a transform is given. Each result has a row for each of its examples."""

    def __init__(self, seed: int, step: int, first: int, rows: int) -> None:
        self._keys, self._first, self._rows = keys_for(seed, TRANSFORM, step), first, rows

    def uniform(self, shape: int | tuple[int, ...] = ()) -> NDArray[np.float64]:
        """Return numbers from 0 up to, but not including, 1."""
        return unit_interval(self._words(shape))

    def normal(self, shape: int | tuple[int, ...] = ()) -> NDArray[np.float64]:
        """Return normal numbers of mean 0 and deviation 1, by Box and Muller's method."""
        return box_muller(self.uniform(shape), self.uniform(shape))

    def integers(self, high: int, shape: int | tuple[int, ...] = ()) -> NDArray[np.int64]:
        """Return integers from 0 to ``high - 1``."""
        return (self._words(shape) % np.uint64(integer("high", high, 1, 2**40))).astype(np.int64)

    def _words(self, shape: Any) -> NDArray[np.uint64]:
        if not isinstance(shape, tuple | list):
            shape = [shape]
        sizes = [integer("shape", size) for size in shape]
        flat = words(next(self._keys), self._first, self._rows, math.prod(sizes))
        return flat.reshape(self._rows, *sizes)
