"""What `fit` and `Model` need of a kind of network: `nn`'s layers, or PyTorch's modules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._data.dataset import Dataset, Inputs
from fastdist._random import Draws
from fastdist._training.losses import Loss
from fastdist._training.scores import Infer
from fastdist._training.settings import Settings

Transform: TypeAlias = Callable[[NDArray[Any], Draws], Any]


class Call(NamedTuple):
    """The arguments of `fit` whose meaning depends on the kind of network."""

    network: Any
    optimizer: Any
    loss: Any
    transform: Transform | None
    device: str
    reproducible: bool
    settings: Settings
    group: Group


class Facts(NamedTuple):
    """What the log says of a network and its optimizer, and what ranks and resumed runs must share."""

    parameters: int
    dtype: str
    variables: list[tuple[Any, ...]]  # each one's name, shape and dtype, and whether it is frozen
    optimizer: str
    weight_decay: Any
    next_step: Any  # all the optimizer's settings


class Learner(Protocol):
    """A network in training, with its optimizer and its moving average. Methods may be collectives."""

    data: Dataset
    group: Group
    learning_rate: float
    loss: Loss
    close: Callable[[], None]

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        """Learn from the examples of one global batch, and return its loss."""

    def measured(self, *, averaged: bool) -> AbstractContextManager[None]:
        """Give the network the latest or the averaged weights for a block, with statistics to match."""

    def infer(self, x: NDArray[Any]) -> Any:
        """Return the outputs of the network, as it is now, for some of this rank's examples."""

    def state(self) -> dict[str, Any]:
        """Return the objects that a checkpoint saves and restores, with the network under "model"."""

    def is_sound(self) -> bool:
        """Return whether the state is finite, and not so large that the network overflows."""

    def digest(self) -> str:
        """Return a short hash of the latest weights and moving statistics."""

    def notes(self) -> Iterator[str]:
        """Give the log's lines before training."""


class Setup(Protocol):
    """The way from a call to its learner. `fit` takes these steps in order, and each is a collective."""

    def dataset(self, data: Any, validation: Any) -> Dataset:
        """Read `fit`'s arguments, or take the `Dataset` of a `Data`."""

    def try_out(self, data: Dataset) -> Facts:
        """Run a few examples through it all, which changes nothing but creates what is made lazily."""

    def learner(self, data: Dataset) -> Learner:
        """Start from rank 0's weights."""


class Framework(Protocol):
    """A Python module with these functions."""

    def group_for(self, comm: Any) -> Group:
        """Return the ranks that `fit`'s argument means."""

    def setup(self, call: Call) -> Setup:
        """Check the kinds of the arguments."""

    def optimizer_named(self, name: str, network: Any, learning_rate: float, **options: float) -> Any:
        """Return the command's "adam", "adamw", "adagrad" or "sgd"."""

    def dtype_of(self, network: Any) -> str:
        """Return that of its first variable of floats."""

    def copy_for_model(self, network: Any) -> Any:
        """Return a copy on the CPU, for inference."""

    def load_weights(self, network: Any, weights: dict[str, NDArray[Any]]) -> None:
        """Give it a model file's weights, or else raise ValueError and change nothing."""

    def inference(self, network: Any, inputs: Inputs) -> Infer:
        """Return the function from a batch of encoded examples to its outputs, on the host."""

    def onnx_model(self, network: Any, inputs: Inputs) -> tuple[Any, tuple[int, ...]] | None:
        """Return its own exporter's ModelProto, if it has one, and the shape of one example's outputs."""
