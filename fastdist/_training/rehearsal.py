"""Trying the promise of the same bits on a user's own layers and transform, before a run relies on it.

Copies of the network take one step on a few examples: whole, and then split among ranks that are threads.
"""

import contextlib
import copy
import inspect
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastdist import nn
from fastdist._backend import Array
from fastdist._comm import ALONE, Group
from fastdist._comm.tree import grains_of
from fastdist._data.dataset import Dataset
from fastdist._distribute.rendezvous import Meeting, ReplicaThreads, meet
from fastdist._random import Draws
from fastdist._training.learner import LayerLearner
from fastdist._training.protocols import Call, Transform
from fastdist.nn._layer import named_layers, variables_of
from fastdist.nn._plan import is_built_in

_EXAMPLES, _RANKS = 5, 3  # one rank then has a single row, for which BLAS has other kernels
_MOST_PARAMETERS = 1 << 24  # the copies of a larger network would take too much time and memory
_WARNING = "This run will not give the same bits on another number of ranks: {}"
_OF_TRANSFORM = (
    "transform gives an example another result when its batch is split. It gets only one rank's rows, so "
    "treat each row by itself, and draw from its `random` argument."
)
_OF_LAYER = (
    "{} gives an example another result when its batch is split. Take products with nn.Dense in place of "
    "BLAS (@, np.dot), the batch's statistics with nn.BatchNorm, and random numbers with nn.Dropout."
)
_OF_GRADIENT = "a layer adds to the grad of {} by itself. Give its terms to nn.add_gradient."

_Trace: TypeAlias = list[tuple[str, Any, Any]]  # for each call of the user's code: its name, input and result


def find_irreproducible(call: Call, data: Dataset) -> str | None:
    """Return a warning about the first of the user's code that depends on the split. It changes nothing."""
    batch = np.arange(_EXAMPLES) * len(data.train) // _EXAMPLES
    code = [call.transform, *(type(layer).forward for layer in named_layers(call.network).values())]
    try:
        with _generators_kept(code), np.errstate(all="ignore"):
            transform = copy.deepcopy(call.transform)
            fault = transform and _try_transform(transform, data.inputs.batch(data.train.examples, batch))
            fault = fault or _try_layers(call._replace(transform=transform, loss=_loss), data, batch)
    except Exception:  # it may need a larger batch, or a single rank. If it matters, the run will say so
        return None
    return _WARNING.format(fault) if fault else None


def _try_transform(transform: Transform, x: Array) -> str | None:
    splits = [slice(0, len(x)), *(grains_of(len(x), rank, _RANKS).rows for rank in range(_RANKS))]
    whole, *parts = (transform(x[s].copy(), Draws(0, 0, s.start, s.stop - s.start)) for s in splits)
    return None if _are_its_rows(parts, whole) else _OF_TRANSFORM


def _try_layers(call: Call, data: Dataset, batch: Array) -> str | None:
    size = sum(math.prod(variable.shape) for variable in variables_of(call.network))
    if size > _MOST_PARAMETERS or all(map(is_built_in, named_layers(call.network).values())):
        return None
    turn = threading.Lock()  # the code may not expect threads, so only one runs at a time

    def on_rank(rank: int) -> _Trace:
        with turn:
            return _step(call, data, batch, _ThreadRank(rank, turn))[0]

    whole, summed_by_rank = _step(call, data, batch, ALONE)
    for (name, x, y), *calls in zip(whole, *ReplicaThreads(range(_RANKS)).run(on_rank), strict=False):
        _, inputs, results = zip(*calls, strict=True)
        if _are_its_rows(inputs, x) and not _are_its_rows(results, y):
            return _OF_LAYER.format(name)
    return _OF_GRADIENT.format(summed_by_rank[0]) if summed_by_rank else None


def _step(call: Call, data: Dataset, batch: Array, group: Group) -> tuple[_Trace, list[str]]:
    network, trace = copy.deepcopy(call.network), _Trace()

    def traced(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def traced_call(*args: Any, **options: Any) -> Any:
            given = _snapshot(args[0] if args else None)
            result = method(*args, **options)
            trace.append((name, given, _snapshot(result)))
            return result

        return traced_call

    for path, layer in named_layers(network).items():
        for name in () if is_built_in(layer) else ("forward", "backward"):
            where = f"{type(layer).__name__}.{name}{f' ({path})' if path else ''}"
            vars(layer)[name] = traced(getattr(layer, name), where)
    call = call._replace(network=network, optimizer=nn.SGD(network.parameters(), 0.0), group=group)
    with contextlib.closing(LayerLearner(call, data)) as learner:
        learner.step(batch, 0)
        return trace, learner.summed_by_rank()


def _snapshot(value: Any) -> Array:
    return value.copy() if isinstance(value, np.ndarray) else None


def _loss(outputs: Array, y: Array) -> tuple[float, Array]:
    return 0.0, outputs / 3 + 1 / 7


def _are_its_rows(parts: Sequence[Any], whole: Any) -> bool:
    """Return whether the ranks' results make up the whole one, or are not of a kind that could."""
    if any(not getattr(part, "ndim", 0) or part.shape[1:] != whole.shape[1:] for part in (whole, *parts)):
        return True
    joined = np.concatenate(parts)
    return joined.shape != whole.shape or np.array_equal(joined, whole, equal_nan=True)


@contextlib.contextmanager
def _generators_kept(functions: list[Any]) -> Iterator[None]:
    """Undo a block's draws from the global generators, and from those that the functions name."""
    scopes: Any = (s for f in filter(inspect.isfunction, functions) for s in inspect.getclosurevars(f)[:2])
    with contextlib.ExitStack() as undo:
        for source in (random, np.random, *(value for scope in scopes for value in scope.values())):
            if source is random or isinstance(source, random.Random):
                undo.callback(source.setstate, source.getstate())
            elif source is np.random or isinstance(source, np.random.RandomState):
                undo.callback(source.set_state, source.get_state())
            elif isinstance(source, np.random.Generator):
                undo.callback(setattr, source.bit_generator, "state", source.bit_generator.state)
        yield


class _ThreadRank(Group):
    """A thread that stands in for a rank. It holds `turn` except while it waits for the others."""

    def __init__(self, rank: int, turn: threading.Lock) -> None:
        self.rank, self.size, self._turn = rank, _RANKS, turn

    def _gather(self, array: Array, what: str) -> Array:
        self._turn.release()
        try:
            return meet(Meeting(what, None, np.concatenate, array)).copy()
        finally:
            self._turn.acquire()
