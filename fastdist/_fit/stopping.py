"""When a run has had enough epochs, judged from its history alone."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fastdist._util.wording import setting

History: TypeAlias = Sequence[Mapping[str, Any]]

HELD_OUT = "held_out_loss"  # of the averaged weights, on the examples that `epochs="auto"` sets aside
MOST_EPOCHS = 1000
# A run ends after so many steps without a gain, within these bounds on the epochs. An epoch of small data
# may be one step, whose loss says little.
PATIENT_STEPS = 100
_FEWEST_PATIENT_EPOCHS, _MOST_PATIENT_EPOCHS = 5, 30
_LEAST_GAIN = 1e-3  # of the first epoch's loss; on separable data the loss would fall for ever


def best_line(history: History) -> Mapping[str, Any]:
    return min(history, key=lambda line: line[HELD_OUT])


def has_stalled(history: History, patient_steps: int = PATIENT_STEPS) -> bool:
    """Return whether the held-out loss has stopped improving."""
    if not history:
        return False
    least_gain = _LEAST_GAIN * abs(history[0][HELD_OUT])
    last_gain = history[0]
    for line in history:
        if line[HELD_OUT] < last_gain[HELD_OUT] - least_gain:
            last_gain = line
    epochs = history[-1]["epoch"] - last_gain["epoch"]
    steps = history[-1]["step"] - last_gain["step"]
    return epochs >= _MOST_PATIENT_EPOCHS or (epochs >= _FEWEST_PATIENT_EPOCHS and steps >= patient_steps)


def advice(history: History) -> str | None:
    """Return a line for a run of fixed length that has ended too late or too soon."""
    losses = [line["test_loss"] for line in history if "test_loss" in line]
    if len(losses) < 2 or min(losses) <= 0:
        return None
    fix = f"{setting('epochs', 'auto')} trains until a held-out tenth stops improving."
    if min(losses[-2:]) > 1.1 * min(losses):
        epoch = history[losses.index(min(losses))]["epoch"]
        return f"The run ended overfitted: its test loss was lowest at epoch {epoch}. {fix}"
    if losses[-1] < 0.95 * min(losses[:-1]):
        return f"The test loss was still falling fast. {fix}"
    return None
