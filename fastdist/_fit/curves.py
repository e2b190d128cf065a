"""Drawing a run's losses and scores by epoch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdist._util.files import reason, replacing

# By the start of a metric's name: what it is about, and its colour in every panel.
_SERIES = {
    "train_": ("training", "0.45"),
    "held_out_": ("held out, averaged weights", "tab:green"),
    "test_": ("test, latest weights", "tab:blue"),
    "ema_test_": ("test, averaged weights", "tab:orange"),
}
_PANELS = {"loss": "loss", "accuracy": "accuracy", "r2": "R²"}


def draw_curves(path: Path, history: Sequence[Mapping[str, Any]], epoch_steps: int, title: str) -> str | None:
    """Draw the curves, or return what went wrong. A plot is no reason to lose a run."""
    try:
        figure = _figure(history, [line["step"] / epoch_steps for line in history], title)
        with replacing(path) as staged:
            figure.savefig(staged, dpi=120, format="png")
    except ImportError as error:
        return f"{path.name} needs matplotlib ({error})"
    except OSError as error:
        return f"{path.name} was not drawn: {reason(error)}"
    return None


def _figure(history: Sequence[Mapping[str, Any]], epochs: list[float], title: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    panels = [name for name in _PANELS if any(start + name in history[-1] for start in _SERIES)]
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for start, (label, colour) in _SERIES.items():
            if start + name in history[-1]:
                values = [line.get(start + name, math.nan) for line in history]  # a resumed run may have more
                axes.plot(epochs, values, label=label, color=colour, marker="." if len(epochs) < 50 else "")
        axes.set(xlabel="epoch", ylabel=_PANELS[name])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif name == "loss" and axes.dataLim.ymin > 0:  # a user's loss may be negative
            axes.set_yscale("log")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    return figure
