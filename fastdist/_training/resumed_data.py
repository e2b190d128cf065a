"""The data of a resumed run, which keeps the encoding and the split that its checkpoint holds."""

from typing import Any

from fastdist._comm import Group
from fastdist._data.dataset import Dataset
from fastdist._data.loading import load_dataset
from fastdist._migrations.models import input_fields


def load_for_run(source: Any, group: Group, stored: dict[str, Any] | None, **options: Any) -> Dataset:
    """Read the data as the run's `stored` state says, or afresh if there is none. A collective."""
    if stored and stored.get("former_rules"):
        recorded = stored["inputs"] and input_fields(stored["inputs"])
        return load_dataset(source, group, **options, former_rules=True, recorded=recorded)
    return load_dataset(source, group, **options)


def resumed_data(data: Dataset, stored: dict[str, Any], group: Group) -> tuple[Dataset, dict[str, Any]]:
    """Return loaded data as the run has it, and the run's state of it in today's form. A collective."""
    return data.encoded_as(stored["inputs"] and input_fields(stored["inputs"])), stored
