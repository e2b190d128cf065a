"""Making sure that a call is that of the run which it would resume."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastdist._comm.agreement import gather_json
from fastdist._data.dataset import Dataset
from fastdist._fit import checks
from fastdist._fit.locked_folder import CHECKPOINT, LockedFolder
from fastdist._fit.protocols import FitArguments
from fastdist._fit.resumed_data import resumed_data
from fastdist._migrations.runs import has_same_labels
from fastdist._model.errors import OtherRunError
from fastdist._util.wording import setting

_MOST_NAMED = 5


def refuse(folder: LockedFolder, differences: Iterable[str]) -> None:
    """Raise an error on all ranks if rank 0, which wrote the checkpoint, finds a difference. A collective."""
    found = gather_json(folder.group, list(differences) if folder.group.rank == 0 else [])[0]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED:,} more"]
    if found:
        raise OtherRunError(
            f"cannot resume the run in {folder.path}: {'; '.join(found)}. "
            f"Repeat its options, or name another {setting('out')}."
        )


def require_same_options(folder: LockedFolder, saved: Mapping[str, Any]) -> None:
    """Compare the program's own options with those that the run has stored. A collective."""
    then, now = saved["command"], folder.options
    if (then is None) != (now is None):
        trainer = "fd.fit alone, as it has options" if now is None else "`fastdist train`, or with options"
        raise OtherRunError(
            f"{folder.path / CHECKPOINT} was not written by {trainer}. Name another {setting('out')}."
        )
    if then is None or now is None:
        then = now = {}
    absent = dict.fromkeys([*now, *then])  # an option that only one side has is None on the other
    refuse(folder, differing_settings(absent | then, absent | now))


def require_same_call(folder: LockedFolder, saved: Mapping[str, Any], call: FitArguments) -> None:
    require_same_options(folder, saved)
    refuse(folder, differing_settings(saved["settings"], checks.settings_of_call(call)))


def same_data(folder: LockedFolder, saved: Mapping[str, Any], data: Dataset) -> Dataset:
    """Return the data with the run's encoding and split, if it has the run's examples. A collective."""
    data, stored = resumed_data(data, saved["data"], folder.group)
    splits = [data.train] if data.test is None else [data.train, data.test]
    is_same = data.fingerprint == stored["fingerprint"]
    is_same = is_same or folder.group.rank > 0 or has_same_labels(saved, splits)
    difference = f"{setting('data')} holds other examples or labels, or is read otherwise"
    refuse(folder, [] if is_same else [difference])
    return data


def differing_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the arguments that differ. What an earlier release did not store cannot be compared."""
    return [
        f"{setting(name.replace('-', '_'))} is {value}, not {then[name]}"
        for name, value in now.items()
        if name in then and value != then[name]
    ]
