"""Trying a user's own layers and transform on a split batch, before a run relies on them.

Copies of the network take one step on a few examples: whole, and then split among ranks that are threads.
Code whose result then differs may only round otherwise, or draw its own noise, which costs the same bits.
Or it mixes the examples, and would be another function on each number of ranks.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastdist import nn
from fastdist._backend import CPU, Array, backend_for, move
from fastdist._backend.devices import is_gpu_array
from fastdist._comm import ALONE, Group
from fastdist._comm.agreement import failing_together
from fastdist._comm.tree import grains_of
from fastdist._data.dataset import Dataset
from fastdist._fit.learner import LayerLearner
from fastdist._fit.protocols import FitArguments, Transform
from fastdist._model.errors import SettingError
from fastdist._strategy.rendezvous import Meeting, ReplicaThreads, meet
from fastdist._util.randomness import Draws
from fastdist._util.wording import setting
from fastdist.nn._layer import layers_in, named_layers, variables_of
from fastdist.nn._layers.batch_norm import is_unsynchronized
from fastdist.nn._plan import is_built_in

_EXAMPLES, _RANKS = 5, 3  # one rank then has a single row, for which BLAS has other kernels
_ROWS = [grains_of(_EXAMPLES, rank, _RANKS).rows for rank in range(_RANKS)]
_MOST_PARAMETERS = 1 << 24  # the copies of a larger network would take too much time and memory
_ROUNDING = {2: 3e-2, 4: 1e-4}  # of the largest value, for halves and for wider floats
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


class _Fault(NamedTuple):
    message: str
    mixes: bool = False


class _TracedCall(NamedTuple):
    """One call of a user's forward or backward."""

    name: str
    given: Any
    result: Any
    communicates: bool
    may_mix: bool  # the user has asked for each rank's own statistics


def find_irreproducible(call: FitArguments, data: Dataset) -> str | None:
    """Return a warning about the user's code that depends on the split. A collective that changes nothing.

    On several ranks, code that mixes the examples of a batch is an error.
    """
    if call.group.size == 1 and not call.wants_same_bits:
        return None
    with failing_together(call.group, SettingError):
        faults = _find_faults(call, data)
        mixing = [fault.message for fault in faults if fault.mixes]
        if mixing and call.group.size > 1:
            raise SettingError(
                f"Each rank has only a part of the batch, but the examples are mixed: {mixing[0]} To accept "
                f"that each rank mixes its own, pass {setting('reproducible', False)}."
            )
    return _WARNING.format(faults[0].message) if faults and call.wants_same_bits else None


def _find_faults(call: FitArguments, data: Dataset) -> list[_Fault]:
    batch = np.arange(_EXAMPLES) * len(data.train) // _EXAMPLES
    code = [call.transform, *(type(layer).forward for layer in layers_in(call.network))]
    faults: list[_Fault] = []
    # The code may need a larger batch, or a single rank. If that matters, the run will say so.
    with contextlib.suppress(Exception), _generators_kept(code), np.errstate(all="ignore"):
        if call.transform is not None:
            faults += _try_transform(call.transform, data.inputs.batch(data.train.examples, batch), code)
        call = call._replace(transform=copy.deepcopy(call.transform), loss=_stand_in_loss)
        for fault in _try_layers(call, data, batch, code):
            faults.append(fault)  # one by one, as a later trial may raise
    return faults


def _try_transform(transform: Transform, x: Array, code: list[Any]) -> Iterator[_Fault]:
    def apply(rows: Array, times: int = 1) -> Array:
        with _generators_kept(code):
            copied = copy.deepcopy(transform)
            results = [copied(rows.copy(), Draws(0, 0, 0, len(rows))) for _ in range(times)]
        return np.asarray(results[-1])

    shared_copy = copy.deepcopy(transform)

    def transform_rows(rows: slice) -> Array:
        draws = Draws(0, 0, rows.start, len(x[rows]))
        return np.asarray(shared_copy(x[rows].copy(), draws))

    with _generators_kept(code):
        whole = transform_rows(slice(0, len(x)))
        parts = [transform_rows(rows) for rows in _ROWS]
    if not _parts_make_whole(parts, whole, _are_equal):
        yield _Fault(_OF_TRANSFORM, _mixes(apply, x, whole, parts, communicates=False))


def _try_layers(call: FitArguments, data: Dataset, batch: Array, code: list[Any]) -> Iterator[_Fault]:
    size = sum(math.prod(variable.shape) for variable in variables_of(call.network))
    if size > _MOST_PARAMETERS or all(map(is_built_in, layers_in(call.network))):
        return
    turn = threading.Lock()  # the code may not expect threads, so only one runs at a time

    def result_for(number: int, given: Array, times: int = 1) -> Array:
        with _generators_kept(code):
            records, _ = _traced_step(call, data, batch, ALONE, {number: given}, {}, times)
        return records[number].result

    def on_rank(rank: int) -> dict[int, _TracedCall]:
        with turn:
            records, _ = _traced_step(call, data, batch, _ThreadRank(rank, turn), {}, whole)
        return records

    with _generators_kept(code):
        whole, summed_by_rank = _traced_step(call, data, batch, ALONE, {}, {})
        of_ranks = ReplicaThreads(range(_RANKS)).run(on_rank)
    for number, record in whole.items():
        records = [each[number] for each in of_ranks if number in each]
        results = [each.result for each in records]
        has_same_input = _parts_make_whole([each.given for each in records], record.given, _equality(call))
        if has_same_input and not _parts_make_whole(results, record.result, _equality(call)):
            apply = functools.partial(result_for, number)
            mixes = _mixes(apply, record.given, record.result, results, records[0].communicates)
            yield _Fault(_OF_LAYER.format(record.name), mixes and not record.may_mix)
    if summed_by_rank:
        yield _Fault(_OF_GRADIENT.format(summed_by_rank[0]))


def _mixes(
    apply: Callable[..., Array], x: Array, whole: Array, parts: list[Array], communicates: bool
) -> bool:
    """Return whether code whose `parts` do not make up its `whole` mixes examples.

    `apply(x, times)` runs it so many times from its first state, and gives the last result.
    """
    if _are_close(np.concatenate(parts), whole) or not _is_by_example(x) or not _are_close(apply(x), whole):
        return False
    # Noise differs from call to call, or between equal examples. Without, nothing else explains the parts.
    alike = apply(np.repeat(x[:1], len(x), axis=0))
    if _are_close(apply(x, 2), whole) and _are_close(alike, np.repeat(alike[:1], len(alike), axis=0)):
        return True
    if communicates:  # as a batch norm inside does, which mixes the examples of all ranks alike
        return False
    for kept in (0, len(x) - 1):
        others = (3 * x[::-1] + 1).astype(x.dtype) if x.dtype.kind == "f" else np.zeros_like(x)
        others[kept] = x[kept]
        if not _are_close(apply(others)[kept], whole[kept]):
            return True
    return False


def _traced_step(
    call: FitArguments,
    data: Dataset,
    batch: Array,
    group: Group,
    inputs: dict[int, Array],
    whole: dict[int, _TracedCall],
    times: int = 1,
) -> tuple[dict[int, _TracedCall], list[str]]:
    """Take a step with a copy of the network, and record each call of the user's code as it ends.

    The calls are numbered as they begin, and `inputs` replace their own. One that is given its rows of the
    `whole` batch's input also returns its rows of that result, so that its fault does not hide a later one.
    """
    network, records = copy.deepcopy(call.network), dict[int, _TracedCall]()

    def traced(method: Callable[..., Any], name: str, may_mix: bool) -> Callable[..., Any]:
        def traced_call(*args: Any, **options: Any) -> Any:
            number, meetings = next(numbers), getattr(group, "meetings", 0)
            if args:
                args = (_replaced(args[0], inputs.get(number)), *args[1:])
            given = _snapshot(args[0] if args else None)
            result = method(*args, **options)
            communicates = getattr(group, "meetings", 0) > meetings
            records[number] = _TracedCall(name, given, _snapshot(result), communicates, may_mix)
            if number in whole and _equality(call)(given, _rows_of(whole[number].given, group.rank)):
                return _replaced(result, _rows_of(whole[number].result, group.rank))
            return result

        return traced_call

    for path, layer in named_layers(network).items():
        if is_built_in(layer):
            continue
        place = f" ({path})" if path else ""
        may_mix = any(map(is_unsynchronized, layers_in(layer)))
        for name in ("forward", "backward"):
            where = f"{type(layer).__name__}.{name}{place}"
            vars(layer)[name] = traced(getattr(layer, name), where, may_mix)
    call = call._replace(network=network, optimizer=nn.SGD(network.parameters(), 0.0), group=group)
    with contextlib.closing(LayerLearner(call, data)) as learner:
        for _ in range(times):
            numbers = itertools.count()
            learner.step(batch, 0)
        return records, learner.summed_by_rank()


def _replaced(value: Any, other: Array) -> Any:
    fits = other is not None and _is_array(value) and value.shape == other.shape
    return backend_for(value).put(other.copy()) if fits else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_gpu_array(value)


def _is_by_example(array: Array) -> bool:
    return array is not None and array.shape[:1] == (_EXAMPLES,)


def _rows_of(array: Array, rank: int) -> Array:
    return array[_ROWS[rank]] if _is_by_example(array) else None


def _equality(call: FitArguments) -> Callable[[Array, Array], bool]:
    """Return the test of two results. On a GPU, even the built-in layers round by the number of rows."""
    return _are_equal if call.wants_same_bits else _are_close


def _are_equal(found: Array, expected: Array) -> bool:
    return found is not None and expected is not None and np.array_equal(found, expected, equal_nan=True)


def _are_close(found: Array, expected: Array) -> bool:
    """Return whether two results differ by no more than rounding."""
    if found is None or expected is None or found.shape != expected.shape:
        return False
    tolerance = _ROUNDING.get(min(expected.itemsize, 4), 0.0) if expected.dtype.kind not in "biu" else 0.0
    found, expected = found.astype(np.complex128), expected.astype(np.complex128)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def _snapshot(value: Any) -> Array:
    return move(value, CPU).copy() if _is_array(value) else None


def _stand_in_loss(outputs: Array, y: Array) -> tuple[float, Array]:
    return 0.0, outputs / 3 + 1 / 7


def _parts_make_whole(parts: Sequence[Any], whole: Any, equality: Callable[[Array, Array], bool]) -> bool:
    """Return whether the ranks' results make up the whole one, or are not of a kind that could."""
    if any(not getattr(part, "ndim", 0) or part.shape[1:] != whole.shape[1:] for part in (whole, *parts)):
        return True
    joined = np.concatenate(parts)
    return joined.shape != whole.shape or equality(joined, whole)


@contextlib.contextmanager
def _generators_kept(functions: list[Any]) -> Iterator[None]:
    """Undo a block's draws from the global generators, and from those that the functions name."""
    sources: list[Any] = [random, np.random]
    for function in filter(inspect.isfunction, functions):
        named = inspect.getclosurevars(function)
        sources += [*named.nonlocals.values(), *named.globals.values()]
    with contextlib.ExitStack() as undo:
        for source in sources:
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
        self.meetings = 0

    def _gather(self, array: Array, what: str) -> Array:
        self.meetings += 1
        self._turn.release()
        try:
            return meet(Meeting(what, None, np.concatenate, array)).copy()
        finally:
            self._turn.acquire()
