"""Progress in whole lines. Under a launcher nobody can tell a terminal from a log, so none is redrawn."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from fastdist._util.wording import escaped

_QUIET_SECONDS = 10
_FIGURES = {
    "train_loss": "loss {:.4f}",
    "held_out_loss": "held-out loss {:.4f}",
    "test_loss": "test loss {:.4f}",
    "test_accuracy": "accuracy {:.2%}",
    "test_rmse": "RMSE {:.4g}",
    "test_r2": "R² {:.4f}",
    "ema_test_loss": "averaged {:.4f}",
    "ema_test_accuracy": "averaged {:.2%}",
    "ema_test_r2": "averaged {:.4f}",
    "weights": "weights {}",
    "samples_per_second": "{:,.0f} samples/s",
}


class Progress:
    """Prints a run's log, on the one rank that `speaks`."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self.start(0, 0, 0)

    def start(self, step: int, steps: int, epochs: int | None) -> None:
        """Begin at a step. Without `epochs`, the run's length is unknown."""
        self._first_step, self._steps, self._epochs = step, steps, epochs
        self._started_at = self._spoke_at = time.perf_counter()

    def say(self, line: str) -> None:
        self._spoke_at = time.perf_counter()
        if self._speaks:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may have no "²"
            try:
                print(escaped(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)
            except OSError:  # a closed pipe or a full log is no reason to lose the run
                self._speaks = False

    def stepped(self, epoch: int, step: int, train_loss: float) -> None:
        """Print a sign of life if the log has been quiet for long."""
        if time.perf_counter() - self._spoke_at > _QUIET_SECONDS:
            self._bar(epoch, step, f"loss {train_loss:.4f}")

    def measured(self, metrics: Mapping[str, Any]) -> None:
        """Print an epoch's line. The user's own metrics stand before the digest and the speed."""
        known = {name: value for name, value in metrics.items() if value is not None}
        figures = [form.format(known[name]) for name, form in _FIGURES.items() if name in known]
        own = [name for name in known if name.startswith("test_") and name not in _FIGURES]
        figures[-2:-2] = [f"{name.removeprefix('test_')} {known[name]:.4g}" for name in own]
        self._bar(metrics["epoch"], metrics["step"], "  ".join(figures))

    def _bar(self, epoch: int, step: int, figures: str) -> None:
        if not self._speaks:
            return
        from tqdm import tqdm

        if self._epochs is None:
            self.say(
                f"epoch {epoch:>3} {tqdm.format_interval(time.perf_counter() - self._started_at)}  {figures}"
            )
            return
        bar = tqdm.format_meter(
            step,
            self._steps,
            time.perf_counter() - self._started_at,
            ascii=".#",
            bar_format="[{bar:10}] {percentage:3.0f}% {elapsed}<{remaining}",
            initial=self._first_step,
        )
        self.say(f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs} {bar}  {figures}")
