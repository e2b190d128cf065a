"""A PyTorch loss, for training and for the trainer's scores."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fastdist import nn
from fastdist._data.targets import Classes, Targets
from fastdist._training.losses import Loss

_COUNTERPARTS: list[tuple[Any, Any]] = [
    (nn.softmax_cross_entropy, functional.cross_entropy),
    (nn.mean_squared_error, functional.mse_loss),
]
# Those of torch's losses, with their defaults.
_OPTIONS = {
    "reduction": "mean",
    "weight": None,
    "pos_weight": None,
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "beta": 1.0,
    "delta": 1.0,
}


@dataclass(frozen=True)
class Objective:
    """`function(outputs, y)` takes the tensors of a whole batch, and returns a scalar."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, loss: Any) -> "Objective":
        if isinstance(loss, type):
            raise TypeError(f"loss is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
        return cls(next((theirs for ours, theirs in _COUNTERPARTS if ours is loss), loss))

    @property
    def is_cross_entropy(self) -> bool:
        return self._is(functional.cross_entropy, torch.nn.CrossEntropyLoss)

    @property
    def is_squared_error(self) -> bool:
        return self._is(functional.mse_loss, torch.nn.MSELoss)

    @property
    def ignored_label(self) -> int:
        return self._options().get("ignore_index", -100)

    @property
    def name(self) -> str:
        """What a resumed run knows the loss by. Of torch's own, that includes the options that are set."""
        given = self.function.func if isinstance(self.function, functools.partial) else self.function
        if not getattr(given, "__module__", "").startswith("torch.nn."):
            return "your own"
        name = getattr(given, "__name__", type(given).__name__).lower().replace("_", "").removesuffix("loss")
        options = {
            key: f"{zlib.crc32(repr(value.tolist()).encode()):08x}" if torch.is_tensor(value) else value
            for key, value in sorted(self._options().items())
            if key in _OPTIONS and (torch.is_tensor(value) or value != _OPTIONS[key])
        }
        return " ".join([f"torch's {name}", *(f"{key}={value}" for key, value in options.items())])

    def takes_weights(self, targets: Targets) -> bool:
        """Return whether it is a plain mean over examples, which the scores can weigh too."""
        options = self._options()
        is_mean = options.get("reduction", "mean") == "mean" and options.get("weight") is None
        return is_mean and (self.is_cross_entropy if isinstance(targets, Classes) else self.is_squared_error)

    def for_scores(self, targets: Targets) -> Loss:
        """Return the loss on arrays: that of `nn` if there is one, as a model file can name it."""
        if self.is_cross_entropy and isinstance(targets, Classes):
            return nn.softmax_cross_entropy
        return nn.mean_squared_error if self.is_squared_error else self.on_arrays

    def __call__(self, outputs: Tensor, y: Tensor, weights: NDArray[np.float64] | None = None) -> Tensor:
        if y.is_floating_point() or self.is_squared_error:
            y = y.to(outputs.dtype)
        elif self.is_cross_entropy:
            y = y.long()
        if self.is_squared_error:  # torch would broadcast (n, 1) against (n,)
            if y.squeeze().shape != outputs.squeeze().shape:
                raise ValueError("the squared error needs a target for each output")
            y = y.reshape(outputs.shape)
        if weights is None:
            return self.function(outputs, y)
        if self.is_squared_error:
            losses = (outputs - y).square().reshape(len(y), -1).mean(1)
        else:
            smoothing = self._options().get("label_smoothing", 0.0)
            losses = functional.cross_entropy(outputs, y, reduction="none", label_smoothing=smoothing)
        return (losses * torch.tensor(weights).to(losses)).mean()

    def on_arrays(self, outputs: NDArray[Any], y: NDArray[Any]) -> tuple[float, None]:
        """Compute it where its own tensors are, such as the classes' weights."""
        own = self.function.state_dict().values() if isinstance(self.function, torch.nn.Module) else ()
        device = next((tensor.device for tensor in own), "cpu")
        with torch.no_grad():
            return self(torch.tensor(outputs, device=device), torch.tensor(y, device=device)).item(), None

    def _is(self, function: Any, kind: type) -> bool:
        given = self.function
        return (
            type(given) is kind or (given.func if isinstance(given, functools.partial) else given) is function
        )

    def _options(self) -> dict[str, Any]:
        if isinstance(self.function, torch.nn.Module):
            return vars(self.function) | self.function._buffers
        return getattr(self.function, "keywords", {})
