"""A run's folder, as users hold it."""

import contextlib
import inspect
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from fastdist._comm import Group, resolve_group
from fastdist._comm.agreement import failing_together
from fastdist._data.data import Data, data_of, internal_form, load_data
from fastdist._fit import resuming
from fastdist._fit.locked_folder import LockedFolder, locked_folder
from fastdist._fit.resumed_data import load_for_run
from fastdist._fit.signals import StopSignals
from fastdist._model.errors import SettingError
from fastdist._util.arguments import flag


class RunFolder:
    """A run's folder, opened before the data is read and the network is built. Give it to `fit` as `out`.

    Entering it is a collective. It locks the folder, refuses one that must not be overwritten, and loads
    the checkpoint. From then on, SIGUSR1 and SIGTERM wait until `fit` can save the run. It serves one `fit`.

    Parameters
    ----------
    path : path
    resume : bool
        Continue the run in the folder, or start it if it has not begun. `fit` takes this from the folder.
    options : dict, optional
        Your program's own settings, each a text, a number, a bool or None. The run stores them, and refuses
        to resume with others. The one named "model" is what the log calls the network.
    comm
        The ranks that train together, as for `fit`.

    Examples
    --------
    >>> with fd.RunFolder("run", resume=True, options={"model": "linear"}) as folder:  # doctest: +ELLIPSIS
    ...     data = folder.load_data(None)
    ...     network = nn.Sequential(nn.Flatten(), nn.Dense(64, data.outputs))
    ...     model = fd.fit(network, data, epochs=1, batch_size=512, out=folder)
    Data: ...
    >>> with fd.RunFolder("run", resume=True, options={"model": "linear"}) as folder:
    ...     folder.settings["batch_size"]
    512
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        resume: bool = False,
        options: Mapping[str, Any] | None = None,
        comm: Any = "auto",
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise SettingError(f"path is {path!r}, but must be the path of a folder.")
        self._path = Path(path)
        self._resume = flag("resume", resume)
        self._options = _checked_options(options)
        self._comm = comm
        self._held = contextlib.ExitStack()
        self._folder: LockedFolder | None = None  # from entering until `fit` takes it
        self._settings: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<fastdist.RunFolder {self._path}>"

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(StopSignals())
            folder = stack.enter_context(locked_folder(self._path, self._resume, resolve_group(self._comm)))
            folder.options = self._options
            if folder.saved:
                resuming.require_same_options(folder, folder.saved)
            self._settings = _settings_of(folder.saved) if folder.saved else None
            self._folder, self._path = folder, folder.path
            self._held = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder = None
        self._held.close()

    @property
    def path(self) -> Path:
        """The folder's path. Once the folder has been entered, it is rank 0's on every rank."""
        return self._path

    @property
    def settings(self) -> dict[str, Any] | None:
        """What the stored run was started with, or None if the folder held no run when it was entered.

        The keys are "batch_size", "seed", "schedule", "dtype", "optimizer" (a name, such as "adamw"),
        "learning_rate" (the latest), and "auto_epochs", which says whether `epochs` was "auto".
        """
        return self._settings

    def load_data(self, source: Any, target: Any = None, **options: Any) -> Data:
        """Load the data as `fd.load_data` does, but with the stored run's encoding and splits. A collective.

        The result has the `example_shape` that the run's network takes, even if an earlier release began
        the run and read the data by other rules. `features` defaults to the run's.
        """
        folder = self._open_folder()
        if "comm" in options:
            raise TypeError("comm is the folder's own. Give it to RunFolder instead.")
        stored = folder.saved["data"] if folder.saved else None
        if stored and stored["features"]:
            options.setdefault("features", stored["features"])
        call = inspect.signature(load_data).bind(source, target, **options)
        call.apply_defaults()
        reading = dict(call.arguments)
        del reading["source"], reading["comm"]
        form = internal_form(reading.pop("form"))
        return data_of(load_for_run(source, folder.group, stored, form=form, **reading))

    def _open_folder(self) -> LockedFolder:
        if self._folder is None:
            raise SettingError(
                f"The RunFolder of {self._path} is not open, or has served a fit already. Open it for each "
                "fit, as in `with fd.RunFolder(path) as folder:`."
            )
        return self._folder


def is_resumed(folder: RunFolder) -> bool:
    return folder._resume


def take_for_fit(folder: RunFolder, group: Group) -> LockedFolder:
    """Hand an entered folder to `fit`. A second fit would not know of the first one's run. A collective."""
    with failing_together(group, SettingError):
        locked = folder._open_folder()
        if (locked.group.rank, locked.group.size) != (group.rank, group.size):
            raise SettingError("out was opened for other ranks than fit's. Give both the same comm.")
    folder._folder = None
    return locked


def _checked_options(options: Any) -> dict[str, Any] | None:
    if options is None:
        return None
    if not isinstance(options, Mapping):
        raise TypeError(f"options is {options!r}, but must be a dict.")
    for name, value in options.items():
        is_nan = isinstance(value, float) and math.isnan(value)  # it would never equal its stored copy
        if not isinstance(name, str) or not isinstance(value, str | int | float | None) or is_nan:
            raise TypeError(
                f"options has {name!r}: {value!r}, but must map names to texts, numbers, bools or None."
            )
    return dict(options)


def _settings_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    stored = saved["settings"]
    return {
        "batch_size": stored["batch-size"],
        "seed": stored["seed"],
        "schedule": stored["schedule"],
        "dtype": stored["dtype"],
        "optimizer": stored["optimizer"],
        "learning_rate": saved["optimizer"]["learning_rate"],
        "auto_epochs": stored["epochs"] == "auto",
    }
