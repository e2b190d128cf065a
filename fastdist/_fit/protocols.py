"""What `fit` needs of a kind of network: `nn`'s layers, or PyTorch's modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._data.dataset import Dataset, Split
from fastdist._fit.settings import Settings
from fastdist._model.losses import Loss
from fastdist._model.protocols import Weights
from fastdist._model.scores import Evaluation
from fastdist._util.randomness import Draws

Transform: TypeAlias = Callable[[NDArray[Any], Draws], Any]

RATE = "learning_rate"  # how the names of an optimizer's rates start, among its settings


class FitArguments(NamedTuple):
    """The arguments of `fit` whose meaning depends on the kind of network."""

    network: Any
    optimizer: Any
    loss: Any
    transform: Transform | None
    device: str
    reproducible: bool
    settings: Settings
    group: Group
    collate: Callable[[list[Any]], Any] | None = None
    weights: Any = None
    resume: bool = False

    @property
    def wants_same_bits(self) -> bool:
        """Only CPUs give them. On GPUs, `reproducible` asks for the same result to rounding."""
        return self.reproducible and self.device == "cpu"


class Description(NamedTuple):
    """What the log says of a network and its optimizer, and what ranks and resumed runs must share."""

    parameters: int
    dtype: str
    variables: list[tuple[Any, ...]]  # each one's name, shape and dtype, and whether it is trained
    optimizer: str
    optimizer_settings: dict[str, Any]  # plain values
    loss: str


class Learner(Protocol):
    """A network in training, with its optimizer and its moving average. Methods may be collectives."""

    data: Dataset
    group: Group
    loss: Loss  # on arrays, for the model

    @property
    def learning_rate(self) -> float | None:
        """The rate of the optimizer's first group. An optimizer that chooses its own may have none."""

    def describe(self) -> Description:
        """Describe the network, the optimizer and the loss as they are now."""

    def notes(self) -> Iterator[str]:
        """Give the log's lines before training."""

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        """Learn from the examples of one global batch, and return its loss."""

    def calling_back(self) -> AbstractContextManager[None]:
        """Lend the network and the optimizer to a block of the user's code, which may change them."""

    def measured(self, *, averaged: bool) -> AbstractContextManager[None]:
        """Give the network the latest or the averaged weights for a block, with statistics to match."""

    def evaluate(self, split: Split, *, keep_outputs: bool = False) -> Evaluation:
        """Score the network as it is now, by the loss that it is trained on."""

    def probe(self) -> NDArray[Any]:
        """Return the network's outputs for the first two training examples. It never communicates."""

    def is_finite(self) -> bool:
        """Return whether this rank's weights and slots are finite. It never communicates."""

    def digest(self) -> str:
        """Return a short hash of this rank's latest weights and moving statistics."""

    def weights(self) -> Weights:
        """Return a copy of the network's state."""

    def hidden_state(self, given: Mapping[str, Any]) -> Weights:
        """Return what else a model's file must hold, for a network that had the `given` attributes."""

    def load_weights(self, weights: Weights) -> None:
        """Give the network a state that `weights` returned. It never communicates."""

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Set some of the settings that `describe` lists."""

    def gather_state(self) -> None:
        """Bring to rank 0 whatever the ranks hold in shares, for its `state_dict`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the learner's entries of a checkpoint, which may share its memory. It never communicates."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the learner from a checkpoint's entries. It never communicates."""


class FitAdapter(Protocol):
    """A Python module that makes the learner for one kind of network."""

    def group_for(self, comm: Any, device: str) -> Group:
        """Return the ranks that `fit`'s argument means, ready to send from the device."""

    def learning(
        self, call: FitArguments, data: Any, validation: Any, prepare: Callable[[Dataset], Dataset]
    ) -> AbstractContextManager[Learner]:
        """Check the call, and give a learner that starts from rank 0's weights. A collective.

        `data` is `fit`'s argument, or the `Dataset` of a `Data`. `prepare` is applied once it has been read.
        """

    def structure_of(self, network: Any) -> dict[str, str]:
        """Return the class of each layer by its path, and the name of each function that a layer holds."""

    def attributes_of(self, network: Any) -> dict[str, Any]:
        """Return the layers' plain attributes by their paths, with their modes and what is frozen."""

    def set_attributes(self, network: Any, attributes: Mapping[str, Any]) -> None:
        """Set those of the attributes that have another value."""
