"""Making sure that a call is that of the run which it would resume. Each function is a collective."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm.agreement import gather_json
from fastdist._data.dataset import Dataset
from fastdist._migrations.runs import has_same_labels
from fastdist._training import attributes, checks
from fastdist._training.errors import OtherRunError
from fastdist._training.protocols import Call
from fastdist._training.resumed_data import resumed_data
from fastdist._training.run_folder import CHECKPOINT, RunFolder
from fastdist._wording import setting

RATE = "learning_rate"  # how the names of the optimizer's settings start that may change between tries
_MOST_NAMED = 5
_PROBED_VALUES = 64


def refuse(folder: RunFolder, differences: Iterable[str]) -> None:
    """Raise an error on every rank if rank 0, which wrote the checkpoint, finds a difference."""
    found = gather_json(folder.group, list(differences) if folder.group.rank == 0 else [])[0]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED:,} more"]
    if found:
        raise OtherRunError(
            f"cannot resume the run in {folder.path}: {'; '.join(found)}. "
            f"Repeat its options, or name another {setting('out')}."
        )


def require_same_command(folder: RunFolder, saved: Mapping[str, Any]) -> None:
    if (saved["command"] is None) != (folder.command is None):
        trainer = "fd.fit" if folder.command is None else "`fastdist train`"
        raise OtherRunError(
            f"{folder.path / CHECKPOINT} was not written by {trainer}. Name another {setting('out')}."
        )
    refuse(folder, of_settings(saved["command"] or {}, folder.command or {}))


def require_same_call(folder: RunFolder, saved: Mapping[str, Any], call: Call) -> None:
    require_same_command(folder, saved)
    refuse(folder, of_settings(saved["settings"], checks.settings_of_call(call)))


def same_data(folder: RunFolder, saved: Mapping[str, Any], data: Dataset) -> Dataset:
    """Return the data with the run's encoding and split, if it has the run's examples."""
    data, stored = resumed_data(data, saved["data"], folder.group)
    splits = [data.train] if data.test is None else [data.train, data.test]
    is_same = data.fingerprint == stored["fingerprint"]
    is_same = is_same or folder.group.rank > 0 or has_same_labels(saved, splits)
    refuse(
        folder, [] if is_same else [f"{setting('data')} holds other examples or labels, or is read otherwise"]
    )
    return data


def of_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Give the arguments that differ. What an earlier release did not store cannot be compared."""
    for name, value in now.items():
        if name in then and value != then[name]:
            yield f"{setting(name.replace('-', '_'))} is {value}, not {then[name]}"


def of_optimizer(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name, (value, then) in attributes.conflicts(stored, now).items():
        if not name.startswith(RATE):
            subject = setting(name) if name == "weight_decay" else f"the optimizer's {name}"
            yield f"{subject} is {value}, not {then}"


def of_structure(then: Mapping[str, str] | None, now: Mapping[str, str]) -> Iterator[str]:
    for path in {**then, **now} if then is not None else ():
        assert then is not None
        if now.get(path) != then.get(path):
            place = f"its {path}" if path else "it"
            found, wanted = now.get(path, "absent"), then.get(path, "absent")
            yield f"the network does not fit: {place} is {found}, but was {wanted}"
            return  # the layers after it have probably only moved


def of_attributes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for path, (value, then) in attributes.conflicts(stored, now).items():
        if attributes.decides_the_result(path) and not is_mode(path):
            yield f"the network's {path} is {value}, not {then}"


def is_mode(path: str) -> bool:
    """Return whether an attribute is a module's mode, which a resumed run takes from its checkpoint."""
    return path.rpartition(".")[2] == "training"


def sample_of(outputs: NDArray[Any]) -> list[float]:
    """Return a few of a probe's values, by which a resume knows what the network computes."""
    places = np.linspace(0, outputs.size - 1, min(outputs.size, _PROBED_VALUES)).astype(np.int64)
    return outputs.reshape(-1)[places].astype(np.float64).tolist()


def are_close(first: list[float], second: list[float], tolerance: float) -> bool:
    """Compare two samples, to within a part of their largest value. Masked values set no scale."""
    if len(first) != len(second):
        return False
    sizes = np.abs(first)
    scale = sizes[sizes < 1e4].max(initial=0)
    return np.allclose(first, second, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
