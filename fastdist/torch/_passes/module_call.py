"""One call of the user's module on some examples, and its backward pass."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.utils import _pytree as pytree

from fastdist.torch._passes import generators
from fastdist.torch._passes.autograd_functions import shown_to
from fastdist.torch._passes.tracker import Tracker
from fastdist.torch._passes.watcher import Watcher
from fastdist.torch._structures import mapped, tensors_in


class GlobalBatch(Protocol):
    """A global batch. An example's tensors must not depend on which whole grains are asked for with it."""

    def __len__(self) -> int: ...

    def inputs(self, rows: slice) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the module's arguments, as new tensors that have the examples on their first axes."""

    def targets(self, rows: slice) -> Any:
        """Return a tree of such tensors."""

    def loss(self, outputs: Any, y: Any, rows: slice) -> Tensor | tuple[Tensor, Any]:
        """Return a scalar; or values, of which the loss is the mean; or the sum of those, and its weight."""


class ModuleCall:
    """One call of the module under a mode. Creating it makes the call, with the key's random numbers."""

    def __init__(
        self, mode: Watcher, inputs: tuple[tuple[Any, ...], dict[str, Any]], key: generators.Key
    ) -> None:
        self.mode, self.share = mode, mode.share
        generators.seed(key)
        if mode.plan.seeds_apart:
            generators.seed_python((*key, self.share.grains.start))
        args, kwargs = inputs
        mode.adopt(inputs)
        with self._seeing_autograd_functions(), mode:
            outputs = mode.context.module(*args, **kwargs)
        mode.finish()
        leaves, self._structure = pytree.tree_flatten(outputs)
        self.leaves = leaves.copy()
        leaves.clear()  # torch's function leaves this list in a cycle, which would keep the graph alive
        self.tensors = tensors_in(self.leaves)  # to torch, a dataclass is one leaf

    def outputs(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """Return the module's result, or one like it that holds other tensors."""
        others = iter(self.tensors if tensors is None else tensors)
        return pytree.tree_unflatten(mapped(lambda _: next(others), self.leaves), self._structure)

    def drop_outputs(self) -> None:
        """Let the outputs' memory go as soon as the graph has done with it."""
        self.leaves, self.tensors = [], []

    def backward(self, gradients: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Run autograd from some tensors with the mode on, as a checkpoint runs the module's code again."""
        gradients = [(tensor, gradient) for tensor, gradient in gradients if tensor.requires_grad]
        if not gradients:
            return
        tensors, upstream = zip(*gradients, strict=True)
        self.mode.is_backward = True
        if isinstance(self.mode, Tracker):
            self.mode.shared.backward_passes += 1
        # torch.autograd.backward would go to the mode, and so run without it.
        with self._seeing_autograd_functions(), self.mode:
            _engine_run_backward(
                tensors, upstream, False, False, (), allow_unreachable=True, accumulate_grad=True
            )
        self.mode.finish()

    def _seeing_autograd_functions(self) -> contextlib.AbstractContextManager[None]:
        return shown_to(self.mode) if isinstance(self.mode, Tracker) else contextlib.nullcontext()
