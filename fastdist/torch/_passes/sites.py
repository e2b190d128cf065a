"""Places in a module's code, and the sizes at each place that follow the size of the batch.

`torch.zeros(len(x), 4)` does not say that its rows are examples. Running the module on two batch sizes does.
"""

import os
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

Site: TypeAlias = str  # a file and a line
# A function, how many numbers it was given, and the lines of all the calls that led to it.
Chain: TypeAlias = tuple[Hashable, ...]

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_TORCH_FOLDER = os.path.dirname(torch.__file__)
_MODULE_CALL_FILE = os.path.join(os.path.dirname(__file__), "module_call.py")
# A checkpoint's function runs a second time under other callers.
_ENDS_OF_CHAINS = (_MODULE_CALL_FILE, checkpoint.__file__)


def site_of(frame: FrameType) -> Site:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _frames() -> Iterator[FrameType]:
    """Yield the frames of the module's running code, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != _MODULE_CALL_FILE:
        if not frame.f_code.co_filename.startswith(_OWN_FOLDER):
            yield frame
        frame = frame.f_back


def chain_of(name: str, numbers: int) -> Chain:
    """Return what tells this call of a function from the module's others."""
    chain: list[Hashable] = [name, numbers]
    for frame in _frames():
        file = frame.f_code.co_filename
        if file in _ENDS_OF_CHAINS:
            break
        if not file.startswith(_TORCH_FOLDER) or frame.f_code.co_name == "forward":
            chain += file, frame.f_lineno
    return tuple(chain)


def numbers_in(leaves: list[Any]) -> tuple[int, ...]:
    """Return a call's whole numbers, and after them the sizes of its tensors."""
    numbers = [leaf for leaf in leaves if type(leaf) is int]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            numbers += leaf.shape
    return tuple(numbers)


def describe_caller(module: nn.Module, action: str) -> str:
    """Return words for the layer or hook that is running, as in "the layer 'head' (Critic) calls std"."""
    line, layer = "", None
    for frame in _frames():
        code = frame.f_code
        if not line and not code.co_filename.startswith(_TORCH_FOLDER):
            line = f" in {code.co_name} ({os.path.basename(code.co_filename)}, line {frame.f_lineno})"
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module):
            layer = owner
            # Hooks are called from torch's own frames, and `forward` is a method of its layer.
            is_hook = code.co_name == "inner" and code.co_filename.startswith(_TORCH_FOLDER)
            break
    if layer is None:
        return f"the network {action}{line}"
    path = next((path for path, part in module.named_modules() if part is layer), "")
    name = f"the layer {path!r}" if path else "the network"
    if is_hook:
        name = f"a hook of {name}"
    return f"{name} ({type(layer).__name__}) {action}{line}"


@dataclass(frozen=True)
class Pattern:
    """How the numbers of a call follow the size of the batch."""

    numbers: tuple[int, ...]  # for a batch of one example
    proportional: tuple[int, ...] = ()  # the places of those that are multiples of the batch's size
    varying: tuple[int, ...] = ()  # and of all that differ between batches

    @classmethod
    def between(cls, calls: list[tuple[int, tuple[int, ...]]]) -> "Pattern":
        """Return the pattern of one call in several runs. Each is a batch's size and the call's numbers."""
        examples, numbers = calls[0]
        varying = [place for place in range(len(numbers)) if len({seen[place] for _, seen in calls}) > 1]
        proportional = [
            place
            for place in varying
            if numbers[place] % examples == 0
            and all(seen[place] * examples == numbers[place] * size for size, seen in calls)
        ]
        for_one = (n // examples if place in proportional else n for place, n in enumerate(numbers))
        return cls(tuple(for_one), tuple(proportional), tuple(varying))

    def fits(self, numbers: tuple[int, ...], examples: int) -> bool:
        """Return whether a call on so many examples has exactly this pattern."""
        return all(
            found == (wanted * examples if place in self.proportional else wanted)
            for place, (found, wanted) in enumerate(zip(numbers, self.numbers, strict=True))
        )


class Patterns:
    """The patterns of a module's calls, by their chains. A loop over layers gives several to one chain."""

    def __init__(self) -> None:
        self._known: dict[Chain, list[Pattern]] = {}

    def add(self, chain: Chain, pattern: Pattern) -> None:
        known = self._known.setdefault(chain, [])
        if pattern not in known:
            known.append(pattern)
            known.sort(key=lambda each: not each.varying)  # if two fit, prefer one that follows the batch

    def find(self, chain: Chain, numbers: tuple[int, ...], examples: int) -> Pattern | None:
        known = self._known.get(chain)
        if known is None:
            return None
        if len(known) == 1:
            return known[0]
        return next((pattern for pattern in known if pattern.fits(numbers, examples)), known[0])

    def __contains__(self, chain: Chain) -> bool:
        return chain in self._known
