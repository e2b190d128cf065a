"""Detecting a backward pass that would use the activations of another forward pass than its own.

A layer remembers one forward pass. If a second has replaced the first before its backward, one backward pass
is still right, as the caller may have had no use for the first. A further one is an error.
"""

import enum
from typing import Any

from fastdist._strategy.step import Step
from fastdist._strategy.values import leaves
from fastdist.nn._attributes import ReplicaLocal, attributes


class SavedState(enum.Enum):
    """The state of what a layer has kept for backward."""

    FRESH = "no backward pass has used it"
    USED = "a backward pass has used it, and more may"
    REPLACED = "fresh, but in the place of what no backward pass had used"
    SPENT = "it has had its one backward pass"


FRESH, USED, REPLACED, SPENT = SavedState


def awaits_backward(state: SavedState, earlier: Step, later: Step) -> bool:
    """Return whether a backward pass may still be meant for the `earlier` of two forward passes."""
    if earlier.identity is later.identity:
        return True
    was_a_prediction = later.training and not earlier.training
    return (state is FRESH or state is REPLACED) and not was_a_prediction


def spent_error(layer: object) -> RuntimeError:
    return RuntimeError(
        f"One {type(layer).__name__} object was called twice, and now twice in backward, but it remembers "
        "only its last input. Follow each forward pass with its backward, or join the batches into one. "
        "Create another layer to use in a second place; to tie weights, give it the same Variables."
    )


def kept_arrays(layer: ReplicaLocal) -> dict[int, Any]:
    """Return the arrays that a user's layer has put in its attributes while in use, by their ids."""
    values = tuple(value for name, value, is_kept in attributes(layer) if is_kept)
    return {id(leaf): leaf for leaf in leaves(values) if getattr(leaf, "ndim", 0)}
