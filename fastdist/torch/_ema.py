"""A moving average of a model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdist._arguments import choice, flag, real
from fastdist._ops.average import check_decay, debias
from fastdist.torch._state import tensors_of


class ModelEma:
    """An exponential moving average of a model's weights. It never communicates.

    The averages start as copies. Those of half-precision tensors are float32, where a small step would
    otherwise round to nothing.

    Parameters
    ----------
    model : torch.nn.Module
    decay : float
        The weight of the old value, from 0 to 1.
    zero_debias : bool
        Keep the weighted mean of the values at each `update`, in which the starting weights have no part.
    buffers : {"copy", "average"}
        What `update` does with floating-point buffers, such as running statistics. Integers are always
        copied. Buffers that are not in the model's ``state_dict`` are left out.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> model = torch.nn.PReLU(init=0.0)
    >>> ema = fdt.ModelEma(model, 0.75)
    >>> _ = torch.nn.init.constant_(model.weight, 8.0)
    >>> ema.update()
    >>> with ema.swapped():
    ...     model.weight.item()
    2.0
    """

    def __init__(
        self, model: nn.Module, decay: float, *, zero_debias: bool = False, buffers: str = "copy"
    ) -> None:
        self._zero_debias = flag("zero_debias", zero_debias)
        self._decay = check_decay(decay, self._zero_debias)
        average_buffers = choice("buffers", buffers, ("copy", "average")) == "average"
        self._model = model
        self._weight = 0.0  # of all the values seen so far
        self._swapped = False
        tensors = _saved_tensors(model)
        self._averaged = {
            name
            for name, tensor in tensors.items()
            if (tensor.is_floating_point() or tensor.is_complex())
            and (average_buffers or isinstance(tensor, nn.Parameter))
        }
        self._averages = {name: self._new_average(name, tensor) for name, tensor in tensors.items()}

    def update(self) -> None:
        """Move the averages towards the model's current values. Call it after each optimizer step.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> fdt.ModelEma(torch.nn.Linear(2, 2), 0.99).update()
        """
        tensors = self._model_tensors("update()")
        rate = 1 - self._decay
        if self._zero_debias:
            self._weight, rate = debias(self._weight, self._decay)
        with torch.no_grad():
            for name, average in self._averages.items():
                if rate == 1 or name not in self._averaged:
                    average.copy_(tensors[name])
                elif rate > 0:
                    average.lerp_(tensors[name].to(average), rate)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Put the averages in the model for a ``with`` block. Its own values come back bit for bit.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> model = torch.nn.Linear(2, 2)
        >>> with fdt.ModelEma(model, 0.99).swapped():
        ...     logits = model(torch.ones(1, 2))
        """
        tensors = self._model_tensors("swapped()")
        originals = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self._swapped = True
        try:
            _copy(tensors, self._averages)
            yield
        finally:
            self._swapped = False
            # Looked up again, as a forward pass may have put a new tensor in a buffer's place.
            _copy(_saved_tensors(self._model), originals)

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the ``averages`` by name, and the ``weight`` of the values seen so far.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> list(fdt.ModelEma(torch.nn.Linear(2, 2), 0.99).state_dict()["averages"])
        ['weight', 'bias']
        """
        averages = {name: average.clone() for name, average in self._averages.items()}
        return {"averages": averages, "weight": self._weight if self._zero_debias else 1.0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If it does not fit the model, nothing changes.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> ema = fdt.ModelEma(torch.nn.Linear(2, 2), 0.99)
        >>> ema.load_state_dict(ema.state_dict())
        """
        self._refuse_while_swapped("load_state_dict()")
        if not (isinstance(state, Mapping) and isinstance(state.get("averages"), Mapping)):
            raise ValueError("state has no 'averages'. Pass the result of ModelEma.state_dict().")
        weight = real("state['weight']", state.get("weight"), 1)
        averages = {name: torch.as_tensor(value) for name, value in state["averages"].items()}
        self._check_fit("state", averages)
        _copy(self._averages, averages)
        self._weight = weight

    def _new_average(self, name: str, tensor: Tensor) -> Tensor:
        dtype = torch.promote_types(tensor.dtype, torch.float32) if name in self._averaged else tensor.dtype
        return tensor.detach().to(dtype, copy=True)

    def _model_tensors(self, call: str) -> dict[str, Tensor]:
        self._refuse_while_swapped(call)
        tensors = _saved_tensors(self._model)
        self._check_fit("The model", tensors)
        return tensors

    def _refuse_while_swapped(self, call: str) -> None:
        if self._swapped:
            raise RuntimeError(f"{call} was called inside swapped(). Call it after the with block.")

    def _check_fit(self, source: str, tensors: Mapping[str, Tensor]) -> None:
        for name in {**self._averages, **tensors}:
            found, wanted = _shape(tensors, name), _shape(self._averages, name)
            if found != wanted:
                raise ValueError(
                    f"{source} does not fit this ModelEma: {name!r} is {found} there, but {wanted} here. "
                    "Create the ModelEma from a model with the same tensors."
                )


def _shape(tensors: Mapping[str, Tensor], name: str) -> str:
    return f"shaped {tuple(tensors[name].shape)}" if name in tensors else "absent"


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    tensors = tensors_of(model)
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            tensors.pop(f"{path}.{name}" if path else name, None)
    return tensors


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, source in sources.items():
            targets[name].copy_(source)
