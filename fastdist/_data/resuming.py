"""The data of a resumed run, which keeps the encoding and the splits that its checkpoint holds."""

from dataclasses import replace
from typing import Any

from fastdist._comm import Group
from fastdist._data.dataset import Dataset, StoredReading, inputs_from_json
from fastdist._data.decisions import Decisions, Origin
from fastdist._data.loading import load_dataset
from fastdist._data.reading import ReadOptions
from fastdist._data.targets import targets_from_json
from fastdist._util.wording import warn


def load_as_stored(origin: Origin, state: dict[str, Any], group: Group) -> Dataset:
    """Load the data as the run's `state` describes it. A collective.

    If the options differ from the run's, the data is read afresh. Its fingerprint then shows whether the
    difference matters.
    """
    stored = _stored(origin, state)
    data = load_dataset(origin.source, group, form=origin.form, stored=stored, **origin.options)
    return adopting(data, state)


def as_stored(data: Dataset, state: dict[str, Any], group: Group) -> Dataset:
    """Load the data again if today's guesses have read it otherwise than the run did. A collective."""
    is_alike = data.fingerprint == state["fingerprint"]
    if is_alike or data.origin is None or _stored(data.origin, state) is None:
        return adopting(data, state)
    again = load_as_stored(data.origin, state, group)
    is_reshaped = again.fingerprint == state["fingerprint"] and again.inputs.shape != data.inputs.shape
    if is_reshaped and group.rank == 0:
        warn(
            f"the resumed run reads {data.source} as before, with examples of shape {again.inputs.shape}. "
            f"Its network must take that shape, and not the data's example_shape, {data.inputs.shape}."
        )
    return again


def adopting(data: Dataset, state: dict[str, Any]) -> Dataset:
    """Give the data the run's encoding, and the rows that choose its epoch."""
    if data.fingerprint != state["fingerprint"] and data.origin is not None:
        return data  # its own encoding must build the network, before the run can refuse it
    return replace(data, inputs=inputs_from_json(state["inputs"]), held_out_rows=state["held_out_rows"])


def _stored(origin: Origin, state: dict[str, Any]) -> StoredReading | None:
    """Return what the run stored of its data, or None if it stored nothing or had other options."""
    if (
        state["decisions"] is None
        or state["decisions"]["options"] != ReadOptions(**origin.options).state_dict()
    ):
        return None
    inputs = inputs_from_json(state["inputs"])
    targets = targets_from_json(state["targets"])
    return StoredReading(inputs, targets, Decisions(**state["decisions"]))
