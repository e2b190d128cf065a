import itertools

import numpy as np
import pytest

from bench import timing
from bench.options import Options
from bench.timing import Contender, DisagreementError, check_agreement, interleave, race


class Clock:
    """Stands in for the `time` module, so that no test depends on the machine's speed."""

    def __init__(self):
        self.now = self.spinning_until = self.cpu = 0.0
        self.log = []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.cpu += np.clip(self.spinning_until - self.now, 0, seconds)
        self.now += seconds

    def work(self, name, seconds, spin=0.0):
        def call():
            disturbed = self.now < self.spinning_until and self.log[-1] != name
            self.log.append(f"{name} disturbed" if disturbed else name)
            self.now += seconds
            self.spinning_until = self.now + spin

        return call


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_contenders_take_turns_and_get_the_time_of_one_call(clock):
    times = interleave(
        {name: clock.work(name, cost) for name, cost in zip("abc", (1e-4, 2e-3, 1), strict=True)}, 3, 0.01
    )
    assert [each.median for each in times.values()] == pytest.approx([1e-4, 2e-3, 1])
    assert "".join(name for name, _ in itertools.groupby(clock.log)) == "abc" + "abc" + "bca" + "cab"


def test_a_turn_waits_for_the_last_contenders_threads_to_stop_spinning(clock):
    interleave({"spinner": clock.work("spinner", 1e-3, spin=0.05), "next": clock.work("next", 1e-3)}, 3, 0.01)
    assert set(clock.log) == {"spinner", "next"}


def test_queued_work_is_counted(clock):
    queue = []

    def finish():
        clock.now += sum(queue)
        queue.clear()

    times = interleave({"gpu": lambda: queue.append(1e-3)}, 3, 0.01, finish=finish)
    assert times["gpu"].median == pytest.approx(1e-3)


@pytest.mark.parametrize("wrong", [[[1, 2.1]], [[1, np.nan]], [[[1, 2]]], [], [[1, 2], [3]]])
def test_a_wrong_value_shape_or_count_is_a_disagreement(wrong):
    check_agreement({"fastdist": [[1, 2]], "peer": [[1, 2.001]]}, 1e-2)
    with pytest.raises(DisagreementError, match="peer"):
        check_agreement({"fastdist": [[1, 2]], "peer": wrong}, 1e-2)


def test_contenders_that_disagree_are_not_timed(clock):
    entries = {
        "a": Contender(clock.work("a", 1), lambda _: [1]),
        "b": Contender(clock.work("b", 1), lambda _: [2]),
    }
    with pytest.raises(DisagreementError):
        race(entries, Options())
    assert clock.log == ["a", "b"]
