"""The data of a resumed run, whichever release began it."""

from typing import Any

from fastdist._comm import Group
from fastdist._data import resuming
from fastdist._data.dataset import Dataset
from fastdist._data.decisions import Origin
from fastdist._data.loading import load_dataset
from fastdist._migrations import run_data


def load_for_run(
    source: Any, group: Group, stored: dict[str, Any] | None, *, form: str | None = None, **options: Any
) -> Dataset:
    """Read the data as the run's `stored` state says, or afresh if there is none. A collective."""
    if stored is None:
        return load_dataset(source, group, form=form, **options)
    origin = Origin(source, options, form)
    return resuming.load_as_stored(origin, run_data.state_of_source(stored, origin, group), group)


def resumed_data(data: Dataset, stored: dict[str, Any], group: Group) -> tuple[Dataset, dict[str, Any]]:
    """Return loaded data as the run has it, and the run's state of it in today's form. A collective."""
    if data.origin is None:
        stored = run_data.state_of_arrays(stored, data)
    else:
        stored = run_data.state_of_source(stored, data.origin, group)
    return resuming.as_stored(data, stored, group), stored
