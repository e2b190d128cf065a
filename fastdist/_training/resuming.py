"""Finding the run that a folder holds, and making sure that it is the one being resumed."""

import os
from pathlib import Path
from typing import Any

from fastdist import _migrations
from fastdist._checkpoint import load_checkpoint
from fastdist._comm import Group
from fastdist._training.errors import SettingError
from fastdist._training.run_folder import CHECKPOINT
from fastdist._wording import setting


def earlier_run(folder: Path, group: Group) -> dict[str, Any] | None:
    """Return the plain values in the folder's checkpoint, or None if it has none. A collective."""
    path = folder / CHECKPOINT
    if not group.broadcast(group.rank == 0 and os.path.exists(path)):
        return None
    state = load_checkpoint(path, comm=group)
    if not all(isinstance(state.get(key), dict) for key in ("settings", "optimizer")):
        raise SettingError(
            f"{path} was not written by `fastdist train` or fd.fit. Name another {setting('out')}."
        )
    return _migrations.run_state({key: state[key] for key in state.keys() - {"model", "average", "best"}})


def require_same_run(folder: Path, then: dict[str, Any], now: dict[str, Any]) -> None:
    """Compare the settings in a checkpoint with those of the run that would continue from it."""
    if then.keys() != now.keys() or (then["model"] is None) != (now["model"] is None):
        trainer = "fd.fit" if now["model"] is None else "`fastdist train`"
        raise SettingError(
            f"{folder / CHECKPOINT} was not written by {trainer}. Name another {setting('out')}."
        )
    if differences := [
        f"{setting(name)} holds other examples or labels, or is read otherwise"
        if name == "data"
        else f"{setting(name.replace('-', '_'))} is {value}, not {then[name]}"
        for name, value in now.items()
        # The cnn gives flat images another shape, and with it another fingerprint.
        if value != then[name] and (name != "data" or then["model"] == now["model"])
    ]:
        raise SettingError(
            f"cannot resume the run in {folder}: {'; '.join(differences)}. "
            f"Repeat its options, or name another {setting('out')}."
        )
