"""What is known of a module, and so how its passes are run."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastdist.torch._passes.axes import Axis
from fastdist.torch._passes.probe import Rule
from fastdist.torch._passes.sites import Patterns, Site

_FEW_BYTES = 1 << 23
_ACTIVATIONS_PER_WEIGHT = 4  # about half of them are kept, and the tree would hold three sets of gradients

# What a checkpoint keeps. The rest of a plan can be learnt again, with the same result.
_DECISIONS = (
    "channels_last",
    "by_grains",
    "has_backward_code",
    "loss_by_parts",
    "seeds_apart",
    "rounding",
    "is_suspect",
    "mixing",
    "output_bytes",
    "activation_bytes",
)


@dataclass
class Plan:
    """What `examination.py` has found out about a module. It holds until a pass does something new."""

    reproducible: bool
    on_gpu: bool = False  # where torch's operators do not give the same bits

    sites: set[Site] = field(default_factory=set)  # the lines that have been examined
    # Some of those, by code object, instruction and layer, which are quicker to look up.
    instructions: set[tuple[Any, int, int]] = field(default_factory=set)
    patterns: Patterns = field(default_factory=Patterns)
    # Where parts of a batch may read different values, each with the answer that a whole batch then gives.
    branches: dict[Site, bool | None] = field(default_factory=dict)
    output_axes: dict[tuple[int, ...], list[Axis | None]] = field(default_factory=dict)  # by their ndims
    rules: dict[Any, Rule] = field(default_factory=dict)
    leftovers: set[str] = field(default_factory=set)  # attributes that hold something of the latest examples
    reached: set[Tensor] = field(default_factory=set)  # the parameters on which the loss was seen to depend

    output_bytes: int | None = None  # of one example, at the first check
    activation_bytes: int | None = None
    channels_last: bool = True  # the module gives the same results if its pictures lie that way
    by_grains: bool = True  # it can be called on one grain at a time, having no batch norm and no state
    has_backward_code: bool = False  # which must see gradients at their true scale
    loss_by_parts: bool = True  # the loss is a mean of values that each depend on one example
    seeds_apart: bool = False  # it draws for each example from NumPy or Python
    rounding: str | None = None  # why its examples cannot be followed through one call
    is_suspect: bool = False  # it combines examples, though so far to no effect
    mixing: str | None = None  # how an example's result depends on the others

    def holds_bits(self, *, has_hooks: bool) -> bool:
        """Return whether the module gets the same bits on any number of ranks."""
        if not self.reproducible or self.on_gpu or self.mixing or self.is_suspect:
            return False
        return self.rounding is None or (self.by_grains and not has_hooks)

    def accumulates(self, examples: int, weight_bytes: int, *, has_hooks: bool) -> bool:
        """Return whether to call a module that `holds_bits` on one grain at a time.

        That saves activations, but each call goes over all the weights and leaves a gradient of their size.
        """
        if not self.by_grains or has_hooks:
            return False
        affordable = max(_FEW_BYTES, _ACTIVATIONS_PER_WEIGHT * weight_bytes)
        return self.rounding is not None or examples * (self.activation_bytes or 0) > affordable

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DECISIONS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _DECISIONS:
            setattr(self, name, state[name])
