"""What `Model` needs of a kind of network: `nn`'s layers, or PyTorch's modules."""

from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._data.dataset import Inputs, Split
from fastdist._data.examples import Examples
from fastdist._data.targets import Targets
from fastdist._model.losses import Loss
from fastdist._model.scores import Evaluation, Infer

Weights: TypeAlias = dict[str, Any]  # dense arrays or tensors, by their names in a state dict


class ModelAdapter(Protocol):
    """A Python module that stores and runs one kind of trained network."""

    def weights_of(self, network: Any) -> Weights:
        """Return the network's state as a model file holds it. It may share the network's memory."""

    def copy_for_model(self, network: Any, weights: Weights) -> tuple[Any, Weights | None]:
        """Return a copy on the CPU that has these weights and is ready for inference.

        If getting ready changed its state, the second result is the state from before, for its file.
        """

    def load_for_model(self, network: Any, weights: Weights) -> Weights | None:
        """Do as `copy_for_model` in place, with a file's weights, or raise ValueError and change nothing."""

    def inference(self, network: Any, inputs: Inputs) -> Infer:
        """Return the function from a batch of encoded examples to its outputs, on the host."""

    def encode_targets(self, y: Any, examples: Examples, inputs: Inputs, targets: Targets) -> NDArray[Any]:
        """Return the y of `Model.evaluate` as the loss takes it."""

    def evaluate(
        self, network: Any, inputs: Inputs, targets: Targets, loss: Loss, split: Split, group: Group
    ) -> Evaluation:
        """Score a trained network. A collective."""

    def onnx_model(self, network: Any, inputs: Inputs) -> tuple[Any, tuple[int, ...]] | None:
        """Return its own exporter's ModelProto, if it has one, and the shape of one example's outputs."""
