"""A moving average of a model."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdist import _migrations
from fastdist._ops.average import check_decay, debias, needs_remainders, warmed_up
from fastdist._util.arguments import choice, flag, integer, real
from fastdist.torch import _averaging
from fastdist.torch._spectral_norms import fit_singular_vectors, singular_vectors
from fastdist.torch._state import tensors_of

# What DDP, torch.compile, activation checkpointing and FSDP add to a tensor's name.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class ModelEma:
    """An exponential moving average of a model's weights. It never communicates.

    The averages start as copies. Those of half-precision tensors are float32, where a small step would
    otherwise round to nothing. With a decay above 0.999, float32 averages take twice the memory, to keep
    what rounding would lose.

    Parameters
    ----------
    model : torch.nn.Module
    decay : float
        The weight of the old value, from 0 to 1. It can be set later, as ``ema.decay``.
    zero_debias : bool
        Keep the weighted mean of the values at each `update`, in which the starting weights have no part.
    buffers : {"copy", "average"}
        What `update` does with floating-point buffers, such as running statistics. Integers are always
        copied. Buffers that are not in the model's ``state_dict`` are left out.
    warmup : bool
        Lower the decay to ``min(decay, (1 + n) / (10 + n))`` after n updates, so that a young average
        keeps up.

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
        self,
        model: nn.Module,
        decay: float,
        *,
        zero_debias: bool = False,
        buffers: str = "copy",
        warmup: bool = False,
    ) -> None:
        self._zero_debias = flag("zero_debias", zero_debias)
        self.decay = decay
        self._average_buffers = choice("buffers", buffers, ("copy", "average")) == "average"
        self._warmup = flag("warmup", warmup)
        self._model = model
        self._weight = 0.0  # of all the values seen so far
        self._updates = 0 if warmup else None  # counted only for the warm-up
        self._swapped = False
        self._averages: dict[str, Tensor] = {}
        self._averaged: set[str] = set()  # the others are copied
        self._infinite: set[str] = set()  # those of them that may hold an infinity
        self._remainders: dict[str, Tensor] = {}  # what rounding has left out of them
        self._start(_saved_tensors(model))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.model_ema_state(state))

    @property
    def decay(self) -> float:
        """The weight of the old value. A new one takes effect at the next `update`."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        self._decay = check_decay(value, self._zero_debias)

    def update(self) -> None:
        """Move the averages towards the model's current values. Call it after each optimizer step.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> fdt.ModelEma(torch.nn.Linear(2, 2), 0.99).update()
        """
        tensors = self._model_tensors("update()")
        self._start(self._with_new_shapes(tensors))
        decay = self._decay
        if self._updates is not None:
            decay = warmed_up(decay, self._updates)
            self._updates += 1
        rate = 1 - decay
        if self._zero_debias:
            self._weight, rate = debias(self._weight, decay)
        compensated = needs_remainders(self._decay) and rate < 1
        if not compensated:
            self._remainders.clear()
        copied, moved = [], []
        with torch.no_grad():
            for name, tensor in tensors.items():
                average = self._averages[name]
                if rate == 1 or name not in self._averaged:
                    copied.append((average, tensor))
                elif rate > 0:
                    if compensated and name not in self._remainders and average.dtype.to_real().itemsize == 4:
                        self._remainders[name] = _copy_of(torch.zeros_like(average))
                    remainder = self._remainders.get(name)
                    if name in self._infinite:
                        _averaging.move_with_infinities(average, remainder, tensor.to(average), rate)
                    elif remainder is None and _averaging.are_alike(average, tensor):
                        moved.append((average, tensor))
                    else:
                        _averaging.move_towards(average, remainder, tensor.to(average), rate)
            _averaging.copy_all(copied)
            _averaging.move_all(moved, rate)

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
            _put(tensors, self._averages)
            fit_singular_vectors(self._model)
            yield
        finally:
            self._swapped = False
            # Looked up again, as a forward pass may have put a new tensor in a buffer's place.
            _put(_saved_tensors(self._model), originals)

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the ``averages`` by name, and the ``weight`` of the values seen so far.

        A decay above 0.999 adds ``remainders``, and a warm-up the number of ``updates``.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> list(fdt.ModelEma(torch.nn.Linear(2, 2), 0.99).state_dict()["averages"])
        ['weight', 'bias']
        """
        averages = {name: average.clone() for name, average in self._averages.items()}
        state = {"averages": averages, "weight": self._weight if self._zero_debias else 1.0}
        if self._remainders:
            state["remainders"] = {name: remainder.clone() for name, remainder in self._remainders.items()}
        if self._updates is not None:
            state["updates"] = self._updates
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If it does not fit the model, nothing changes.

        Either model may be inside wrappers, such as DDP's or ``torch.compile``'s.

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
        updates = integer("state['updates']", state["updates"]) if "updates" in state else None
        names = _renaming(state["averages"], {*self._averages, *_buffer_names(self._model)})
        averages = _renamed(state["averages"], names)
        remainders = _renamed(state.get("remainders", {}), names)
        self._check_fit("state", averages, complete=True)
        for name, remainder in remainders.items():
            if remainder.shape != _shape(averages, name):
                raise ValueError(f"state's remainder of {name!r} does not have the shape of its average.")

        self._start(self._with_new_shapes(averages))
        _put(self._averages, averages)
        self._remainders = {
            name: _copy_of(self._averages[name]).copy_(remainders[name])
            for name in remainders.keys() & self._averaged
        }
        self._infinite |= {name for name in self._averaged if _averaging.has_infinity(self._averages[name])}
        self._weight = weight
        self._updates = updates if self._warmup else None

    def _with_new_shapes(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that have no average of their shape."""
        return {
            name: tensor for name, tensor in tensors.items() if _shape(self._averages, name) != tensor.shape
        }

    def _start(self, tensors: Mapping[str, Tensor]) -> None:
        """Start the averages of these tensors as copies: at first, and when a buffer changes its shape."""
        if not tensors:
            return
        vectors = singular_vectors(self._model)
        buffers = _buffer_names(self._model)
        for name, tensor in tensors.items():
            self._remainders.pop(name, None)
            self._averaged.discard(name)
            is_float = tensor.is_floating_point() or tensor.is_complex()
            is_wanted = name not in buffers or (self._average_buffers and tensor not in vectors)
            if is_float and is_wanted:
                self._averaged.add(name)
                tensor = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
                # A parameter that becomes infinite later has diverged, and may as well give NaN.
                if name in buffers or _averaging.has_infinity(tensor):
                    self._infinite.add(name)
            self._averages[name] = _copy_of(tensor)

    def _model_tensors(self, call: str) -> dict[str, Tensor]:
        self._refuse_while_swapped(call)
        tensors = _saved_tensors(self._model)
        self._check_fit("The model", tensors, complete=False)
        return tensors

    def _refuse_while_swapped(self, call: str) -> None:
        if self._swapped:
            raise RuntimeError(f"{call} was called inside swapped(). Call it after the with block.")

    def _check_fit(self, source: str, tensors: Mapping[str, Tensor], *, complete: bool) -> None:
        """Raise unless the tensors have the names and shapes of the averages.

        A buffer may have any shape. Unless `tensors` must be `complete`, a buffer may also be absent.
        """
        for name in {**self._averages, **tensors}:
            found, wanted = _shape(tensors, name), _shape(self._averages, name)
            if found != wanted and (name not in _buffer_names(self._model) or (complete and found is None)):
                there, here = _shape_in_words(found), _shape_in_words(wanted)
                raise ValueError(
                    f"{source} does not fit this ModelEma: {name!r} is {there} there, but {here} here. "
                    "Create the ModelEma from a model with the same tensors."
                )


def _shape(tensors: Mapping[str, Tensor], name: str) -> torch.Size | None:
    return tensors[name].shape if name in tensors else None


def _shape_in_words(shape: torch.Size | None) -> str:
    return "absent" if shape is None else f"shaped {tuple(shape)}"


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Tensor]:
    return {names.get(name, name): torch.as_tensor(value) for name, value in values.items()}


def _renaming(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Map each saved name to our name that differs from it only by wrappers, unless any is ambiguous."""

    def bare(name: str) -> tuple[str, ...]:
        return tuple(part for part in str(name).split(".") if part not in _WRAPPERS)

    by_bare_name = {bare(name): name for name in ours}
    if len(by_bare_name) < len(ours) or len(set(map(bare, theirs))) < len(theirs):
        return {}
    return {name: by_bare_name.get(bare(name), name) for name in theirs}


def _buffer_names(model: nn.Module) -> set[str]:
    """Return the names of the persistent buffers, including those that are still None."""
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name in module._buffers.keys() - module._non_persistent_buffers_set
    }


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    return tensors_of(model, only_persistent=True)


def _copy_of(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # or it could be updated only in that mode
        return tensor.detach().clone()


def _put(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Give each target the values, and if need be the shape, of the source with its name."""
    with torch.no_grad():
        for name in sources.keys() & targets.keys():
            target, source = targets[name], sources[name]
            if target.shape == source.shape:
                target.copy_(source)
            else:
                target.data = source.to(target, copy=True)
    torch.clear_autocast_cache()  # it holds casts of the former values
