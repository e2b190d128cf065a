"""Results as data: measurements, the ratios between them, and the targets for those ratios."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

OURS = "fastdist"
MEAN = "geometric mean"
AT_LEAST = ("speedup", "lead")  # the comparisons in which more is better


@dataclass(frozen=True)
class Measurement:
    """A median and the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        return cls(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())

    def times(self, factor: float) -> "Measurement":
        return Measurement(self.median * factor, self.low * factor, self.high * factor)

    def rate(self, amount: float) -> "Measurement":
        """Convert from seconds to `amount` a second."""
        return Measurement(amount / self.median, amount / self.high, amount / self.low)


@dataclass(frozen=True)
class Target:
    """A bound on a table's ratios: the least for a speedup or a lead, and the most for any other."""

    bound: float
    over: str = "every row"  # or MEAN, or the label of one row
    rival: str | None = None  # one column, in place of the table's rivals
    without: str | None = None  # a row that would flatter a mean


@dataclass(frozen=True)
class Verdict:
    target: Target
    measured: float
    met: bool


@dataclass
class Table:
    """Rows of cases by columns of contenders. Each row compares fastdist with the best of `rivals`."""

    title: str
    setting: str  # "2 threads", "4 ranks"
    rows: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    # speedup: how many times better we are; cost and share: ours over theirs; overhead: ours minus theirs;
    # lead: the same, for a score.
    comparison: Literal["speedup", "cost", "share", "overhead", "lead"] = "speedup"
    unit: Literal["s", "bytes", "GB/s", "GFLOP/s", "samples/s", "score"] = "s"
    rivals: list[str] | None = None  # None: every other column
    note: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        rows = {
            label: {name: Measurement(**value) for name, value in row.items()}
            for label, row in fields["rows"].items()
        }
        return cls(**{**fields, "rows": rows, "targets": [Target(**target) for target in fields["targets"]]})

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows.values() for name in row))

    @property
    def against(self) -> list[str]:
        """The rivals that were really measured."""
        return [n for n in self.columns if n != OURS and (self.rivals is None or n in self.rivals)]

    def ratios(self, rival: str | None = None) -> dict[str, float]:
        """Return each row's ratio. A row without fastdist or without a rival has none."""
        rivals = [rival] if rival else self.against
        ratios = {}
        for label, row in self.rows.items():
            theirs = [row[name].median for name in rivals if name in row]
            if theirs and OURS in row:
                ratios[label] = self._compare(row[OURS].median, theirs)
        return ratios

    def verdicts(self) -> list[Verdict]:
        """Return a verdict for each target whose rows were measured."""
        verdicts, at_least = [], self.comparison in AT_LEAST
        for target in self.targets:
            ratios = self.ratios(target.rival)
            ratios.pop(target.without or "", None)
            if not ratios:
                continue
            if target.over == MEAN:
                measured = statistics.geometric_mean(ratios.values())
            elif target.over == "every row":
                measured = min(ratios.values()) if at_least else max(ratios.values())
            elif target.over in ratios:
                measured = ratios[target.over]
            else:
                continue
            met = measured >= target.bound if at_least else measured <= target.bound
            verdicts.append(Verdict(target, measured, met))
        return verdicts

    def _compare(self, ours: float, theirs: list[float]) -> float:
        if self.comparison == "lead":
            return ours - max(theirs)
        if self.unit.endswith("/s") and self.comparison != "share":
            ours, theirs = 1 / ours, [1 / rate for rate in theirs]
        if self.comparison == "overhead":
            return ours - min(theirs)
        return min(theirs) / ours if self.comparison == "speedup" else ours / min(theirs)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
