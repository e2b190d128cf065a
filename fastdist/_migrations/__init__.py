"""From what earlier releases stored to what the code reads today. Nothing else knows an old format."""

from collections import Counter
from typing import Any

from numpy.typing import NDArray

from fastdist._migrations.models import model_fields as model_fields
from fastdist._migrations.pickles import averages_state as averages_state
from fastdist._migrations.pickles import keep_old_names as keep_old_names
from fastdist._migrations.pickles import model_ema_state as model_ema_state
from fastdist._migrations.pickles import variable_state as variable_state
from fastdist._migrations.runs import run_state as run_state

# A run that was begun before format 3 has `former_rules`, for good. Its checkpoint gives the encoding of the
# examples. Their choice, and the targets, must follow these rules to give its fingerprint again. Besides, its
# held-out fifth may take all of a class, it follows no link in an HDF5 file, its pictures have 8 bits, and
# the folders of its splits have exactly the usual names.
FORMER_MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "?", "<NA>")  # even in quotes
FORMERLY_SKIPPED_PICTURES = (".avif",)


def former_label(text: str) -> str:
    """Return a label of text as the former rules spelled it. Labels that are all numbers were numbers."""
    return text.lower() if text.lower() in ("true", "false") else text


def former_moments(columns: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the targets' means and deviations, with the rounding of NumPy's own order of sums."""
    return columns.mean(axis=0), columns.std(axis=0)


def former_column_names(names: list[str]) -> list[str]:
    """Return the names by which a model of format 2 knows these columns: `T` and `t` were `T` and `t_1`."""
    seen: Counter[str] = Counter()
    former = []
    for name in names:
        former.append(f"{name}_{seen[name.lower()]}" if seen[name.lower()] else name)
        seen[name.lower()] += 1
    return former
