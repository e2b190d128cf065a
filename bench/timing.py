"""A fair race: contenders must agree first, and then take turns."""

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.options import Options
from bench.tables import Measurement

Call = Callable[[], Any]

# A call this long dwarfs the cost of waking its threads, so it needs no untimed calls before each turn.
LONG_CALL_SECONDS = 0.03


class DisagreementError(Exception):
    """The contenders do not compute the same thing, so their times cannot be compared."""


@dataclass(frozen=True)
class Contender:
    call: Call  # the work that is timed
    read: Callable[[Any], Sequence[Any]]  # from what `call` returns to host arrays; never timed


def check_agreement(results: Mapping[str, Sequence[Any]], tolerance: float) -> None:
    """Hold each contender's arrays to the first one's, by the relative norm of the difference.

    A norm, because a ReLU input within rounding of zero may rightly fall on either side.
    """
    (first, expected), *others = results.items()
    for name, arrays in others:
        shapes, expected_shapes = ([np.shape(array) for array in side] for side in (arrays, expected))
        if shapes != expected_shapes:
            raise DisagreementError(f"{name} gives shapes {shapes}, but {first} gives {expected_shapes}")
        for index, pair in enumerate(zip(arrays, expected, strict=True)):
            found, wanted = (np.asarray(array, np.float32) for array in pair)
            error, size = (np.sqrt(np.square(a).sum(dtype=np.float64)) for a in (found - wanted, wanted))
            if not error <= tolerance * size:
                raise DisagreementError(
                    f"output {index} of {name} is {error:.3g} away from {first}'s, whose norm is {size:.3g}"
                )


def wait_until_idle() -> None:
    """Wait for thread pools to stop spinning, or they would take a core from the next contender."""
    deadline = time.perf_counter() + 0.25
    while time.perf_counter() < deadline:
        # Linux updates another core's CPU time only at its tick, which may be 4 ms away.
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def seconds_per_call(call: Call, repeats: int, finish: Call = lambda: None) -> float:
    finish()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    finish()
    return (time.perf_counter() - start) / repeats


def interleave(
    calls: Mapping[str, Call],
    rounds: int,
    turn_seconds: float,
    *,
    finish: Call = lambda: None,
    slowest: Callable[[float], float] = float,
) -> dict[str, Measurement]:
    """Return the seconds per call. Each round starts with another contender, so that drift favours none.

    `finish` waits for work that a call only queued, as on a GPU. Across ranks, `slowest` is their maximum:
    it gives all the same number of calls, and lines them up before each turn.
    """

    def turn(name: str) -> float:
        repeats = max(1, round(turn_seconds / least[name]))
        wait_until_idle()
        if least[name] < LONG_CALL_SECONDS:
            # Refills the caches, and lets threads that were asleep wake and spread over the cores.
            seconds_per_call(calls[name], max(1, repeats // 2), finish)
        slowest(0)
        seconds = slowest(seconds_per_call(calls[name], repeats, finish))
        least[name] = min(least[name], seconds)
        return seconds

    names = list(calls)
    least = dict.fromkeys(names, math.inf)
    samples: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for name in names:  # not counted: these turns find how many calls fill one
            if turn(name) < LONG_CALL_SECONDS:
                turn(name)
        for start in range(rounds):
            for name in names[start % len(names) :] + names[: start % len(names)]:
                samples[name].append(turn(name))
    finally:
        gc.enable()
    return {name: Measurement.of(samples[name]) for name in names}


def race(
    contenders: Mapping[str, Contender],
    options: Options,
    *,
    tolerance: float = 5e-3,
    rounds: int = 9,
    stretch: float = 1,
    finish: Call = lambda: None,
    slowest: Callable[[float], float] = float,
) -> dict[str, Measurement]:
    """Check and time the contenders, for one row of a table. `stretch` lengthens the turns."""
    check_agreement({name: each.read(each.call()) for name, each in contenders.items()}, tolerance)
    calls = {name: each.call for name, each in contenders.items()}
    seconds = stretch * options.turn_seconds
    return interleave(calls, options.rounds_or(rounds), seconds, finish=finish, slowest=slowest)


def quickest(*calls: Call) -> Call:
    """Return the quickest of several ways in which a peer can do the same work."""
    times = interleave({str(index): call for index, call in enumerate(calls)}, rounds=2, turn_seconds=0.002)
    return calls[int(min(times, key=lambda index: times[index].low))]
