"""curves.png."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdist._files import replacing

_PANELS = {
    "cross-entropy loss": {"train_loss": "training", "test_loss": "test"},
    "test accuracy": {"test_accuracy": "latest weights", "ema_test_accuracy": "averaged weights"},
}


def draw_curves(path: Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    steps = [line["step"] for line in history]
    for axes, (title, series) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for key, label in series.items():
            axes.plot(
                steps, [line[key] for line in history], label=label, marker="." if len(steps) < 50 else ""
            )
        axes.set(xlabel="step", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    with replacing(path) as staged:
        figure.savefig(staged, dpi=120, format="png")
