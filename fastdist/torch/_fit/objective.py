"""A PyTorch loss, as training and the scores take it."""

import copy
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fastdist import nn
from fastdist._data.targets import Classes, Targets
from fastdist._model.errors import SettingError
from fastdist._model.losses import Loss
from fastdist.torch._structures import logits_in, main_output, mapped, tensors_in
from fastdist.torch._tensors import widened

# A scalar for a whole batch; values whose mean is the loss; or a sum, and what it is to be divided by.
Losses: TypeAlias = Tensor | tuple[Tensor, Tensor]

_COUNTERPARTS: list[tuple[Any, Any]] = [
    (nn.softmax_cross_entropy, functional.cross_entropy),
    (nn.mean_squared_error, functional.mse_loss),
]
# torch's losses that are a mean over examples or positions, each as a class and as a function.
_MEANS: dict[type, Any] = {
    torch.nn.CrossEntropyLoss: functional.cross_entropy,
    torch.nn.NLLLoss: functional.nll_loss,
    torch.nn.MSELoss: functional.mse_loss,
    torch.nn.L1Loss: functional.l1_loss,
    torch.nn.SmoothL1Loss: functional.smooth_l1_loss,
    torch.nn.HuberLoss: functional.huber_loss,
    torch.nn.BCELoss: functional.binary_cross_entropy,
    torch.nn.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
    torch.nn.PoissonNLLLoss: functional.poisson_nll_loss,
    torch.nn.SoftMarginLoss: functional.soft_margin_loss,
    torch.nn.MultiMarginLoss: functional.multi_margin_loss,
    torch.nn.MultiLabelMarginLoss: functional.multilabel_margin_loss,
    torch.nn.MultiLabelSoftMarginLoss: functional.multilabel_soft_margin_loss,
    torch.nn.HingeEmbeddingLoss: functional.hinge_embedding_loss,
    torch.nn.KLDivLoss: functional.kl_div,
}
_OF_LABELS = functional.cross_entropy, functional.nll_loss
_OF_ERRORS = functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss
# The options of those losses that a resumed run compares, with their defaults.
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
    """A module's loss, `function(outputs, y)`. Users' pickles name this class and its `on_arrays`."""

    function: Callable[..., Any]
    class_axis: int = 1  # of the logits, for torch's losses of labels

    @classmethod
    def of(cls, loss: Any) -> "Objective":
        """Return the objective for `fit`'s `loss`, or for the loss that a model has kept."""
        if isinstance(loss, type):
            raise TypeError(f"loss is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
        if isinstance(getattr(loss, "__self__", None), cls):  # a model's
            return loss.__self__
        return cls(next((theirs for ours, theirs in _COUNTERPARTS if ours is loss), loss))

    def fitted_to(self, outputs: Any, y: Any) -> "Objective":
        """Return the objective with the `class_axis` that a batch shows: 1 for pixels, or -1 for tokens."""
        logits = main_output(outputs)
        if self._kind not in _OF_LABELS or not isinstance(y, Tensor) or logits.ndim < 3:
            return self
        fits_second = logits.shape[2:] == y.shape[1:]
        fits_last = logits.shape[:-1] == y.shape
        are_tokens = logits.ndim == 3 and logits_in(outputs) is not None
        return replace(self, class_axis=-1 if fits_last and (are_tokens or not fits_second) else 1)

    @property
    def is_cross_entropy(self) -> bool:
        return self._kind is functional.cross_entropy

    @property
    def is_squared_error(self) -> bool:
        return self._kind is functional.mse_loss

    @property
    def ignored_label(self) -> int:
        return self._options().get("ignore_index", -100)

    @property
    def name(self) -> str:
        """The name by which a resumed run knows the loss, with any options that are set on torch's own."""
        if self._kind is None:
            return "your own"
        options = []
        for key, value in sorted(self._options().items()):
            if key in _OPTIONS and isinstance(value, Tensor):
                options.append(f"{key}=<checksum {zlib.crc32(repr(value.tolist()).encode()):08x}>")
            elif key in _OPTIONS and value != _OPTIONS[key]:
                options.append(f"{key}={value}")
        return f"torch's {self._kind.__name__}({', '.join(options)})"

    def takes_weights(self, targets: Targets) -> bool:
        """Return whether the loss is a plain mean over examples, which can be weighted."""
        is_plain = self._is_mean and self._options().get("weight") is None
        return is_plain and (self.is_cross_entropy if isinstance(targets, Classes) else self.is_squared_error)

    def for_scores(self, targets: Targets) -> Loss:
        """Return the loss that a model keeps: that of `nn` if there is one, as a model file can name it."""
        if self.is_cross_entropy and isinstance(targets, Classes):
            return nn.softmax_cross_entropy
        return nn.mean_squared_error if self.is_squared_error else self.on_arrays

    def __call__(self, outputs: Any, y: Any, weights: NDArray[np.float64] | None = None) -> Losses:
        """Return the losses of some examples. torch's means are left to be taken over the global batch."""
        if any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors_in(outputs)):
            outputs = mapped(widened, outputs)
        main = main_output(outputs)
        y = mapped(lambda part: part.to(main.dtype) if part.is_floating_point() else part, y)
        if self._kind is None:
            return _checked(self.function(outputs, y))
        main, y = self._as_torch_takes_them(main, y)
        if not self._is_mean:
            return self.function(main, y)
        losses = self._unreduced(main, y)
        if weights is not None:
            return losses.reshape(len(weights), -1).mean(1) * torch.tensor(weights).to(losses)
        if self._kind not in _OF_LABELS or y.is_floating_point():
            return losses
        counted = y[y != self.ignored_label]
        class_weights = self._options().get("weight")
        divisor = losses.new_tensor(len(counted)) if class_weights is None else class_weights[counted].sum()
        return losses.sum(), divisor

    def on_arrays(self, outputs: NDArray[Any], y: NDArray[Any]) -> tuple[float, None]:
        """Return the loss of a batch of arrays, in the form of `nn`'s losses."""
        with torch.no_grad():
            total, count = sum_and_count(self(torch.tensor(outputs), torch.tensor(y)), len(y))
        return total / count, None

    def on_cpu(self) -> "Objective":
        """Return the objective with its tensors, such as the classes' weights, on the CPU."""
        if not isinstance(self.function, torch.nn.Module):
            return self
        return replace(self, function=copy.deepcopy(self.function).cpu())

    def _as_torch_takes_them(self, main: Tensor, y: Any) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets with the shapes and dtypes that torch's loss expects."""
        if not isinstance(y, Tensor):
            raise ValueError(f"torch's losses take one tensor, and y is a {type(y).__name__}")
        if self._kind in _OF_LABELS and not y.is_floating_point():
            if self.class_axis == -1 and main.shape[:-1] == y.shape:
                return main.flatten(0, -2), y.long().flatten()
            return main.movedim(self.class_axis, 1), y.long()
        if self._kind in _OF_ERRORS:  # torch would broadcast (n, 1) against (n,)
            if y.squeeze().shape != main.squeeze().shape:
                raise ValueError("it needs a target for each output")
            return main, y.to(main.dtype).reshape(main.shape)
        return main, y

    def _unreduced(self, outputs: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.function, torch.nn.Module):
            function = copy.copy(self.function)
            function.reduction = "none"  # type: ignore[assignment]
            return function(outputs, y)
        return self.function(outputs, y, reduction="none")

    @property
    def _kind(self) -> Any:
        """The function in `torch.nn.functional` that the loss is a form of, or None."""
        given = self.function.func if isinstance(self.function, functools.partial) else self.function
        return next((known for kind, known in _MEANS.items() if given is known or type(given) is kind), None)

    @property
    def _is_mean(self) -> bool:
        """Whether the loss is the plain mean of its unreduced values, or for labels their weighted mean."""
        options = self._options()
        is_unusual = options.get("size_average") is not None or options.get("reduce") is not None
        is_unusual = is_unusual or (self._kind in _OF_ERRORS and options.get("weight") is not None)
        return self._kind is not None and options.get("reduction", "mean") == "mean" and not is_unusual

    def _options(self) -> dict[str, Any]:
        if isinstance(self.function, torch.nn.Module):
            return vars(self.function) | self.function._buffers
        return getattr(self.function, "keywords", {})


def _checked(losses: Any) -> Tensor:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        found = f"a tensor of {losses.dtype}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise SettingError(
            f"loss returns {found}, but for a PyTorch module must return a tensor of floats: one number, as "
            "torch.nn.CrossEntropyLoss() does, or values whose mean is the loss."
        )
    return losses


def is_scalar(losses: Losses) -> bool:
    """Return whether the loss is one that must see a whole batch."""
    return isinstance(losses, Tensor) and losses.ndim == 0


def sum_and_count(losses: Losses, examples: int) -> tuple[float, float]:
    """Return what a batch adds to a mean over many batches. A scalar counts once for each example."""
    if isinstance(losses, tuple):
        return losses[0].item(), losses[1].item()
    if losses.ndim == 0:
        return losses.item() * examples, examples
    return losses.sum(dtype=torch.float64).item(), losses.numel()
