"""The mode under which a module is called on a part of a batch.

It gives batch norms the whole batch's statistics and each grain its own random numbers, and notes whatever
the module does that has not been examined.
"""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastdist._comm.sums import LOCAL, Sums
from fastdist.torch._passes import autograd_functions, dropout, generators
from fastdist.torch._passes.arguments import leaves_of, tensors_in
from fastdist.torch._passes.batch_norm import Normalization, NormCall
from fastdist.torch._passes.functions import DROPOUTS, Traits, traits_of
from fastdist.torch._passes.kernels import OnKernels
from fastdist.torch._passes.plan import Plan
from fastdist.torch._passes.shares import Share
from fastdist.torch._passes.sites import Chain, Pattern, Site, chain_of, describe_caller, numbers_in, site_of
from fastdist.torch._passes.snapshot import Snapshot

_TORCHS_LAYERS = os.path.dirname(nn.modules.__file__)
# Their code only passes a call on to the mode.
_RELAYS = {
    part.__file__
    for part in (
        torch.overrides,
        nn.functional,
        torch.functional,
        torch._tensor,
        torch._jit_internal,
        torch.autograd.function,
        autograd_functions,
    )
}


@dataclass
class Rehearsal:
    """Makes runs on different examples comparable: they have no dropout, and the first run's statistics."""

    statistics: dict[Any, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    is_first: bool = True


@dataclass
class Observations:
    """What one call of the module did."""

    new_sites: set[Site] = field(default_factory=set)
    new_chains: dict[Chain, Pattern] = field(default_factory=dict)  # each with the pattern that was assumed
    escaped: list[tuple[Site, Any]] = field(default_factory=list)  # the numbers that it read from tensors
    trains_batch_norm: bool = False
    # Only in a rehearsal:
    numbers: dict[Chain, list[tuple[int, ...]]] = field(default_factory=dict)
    activation_bytes: int = 0
    has_backward_code: bool = False  # a hook or an autograd function ran in the backward pass
    has_drawn_apart: bool = False
    last_escape: str | None = None


@dataclass(frozen=True)
class PassContext:
    """What all the calls of one attempt at a pass have in common."""

    module: nn.Module
    plan: Plan
    snapshot: Snapshot
    in_grains: bool = False
    channels_last: bool = False
    rehearsal: Rehearsal | None = None


class Watcher(OnKernels):
    """Runs a module on one share of a batch. `sums` joins its batch norms to those of the other shares."""

    def __init__(self, context: PassContext, share: Share, sums: Sums = LOCAL) -> None:
        super().__init__(channels_last=context.channels_last, in_grains=context.in_grains)
        self.context = context
        self.plan = context.plan
        self.rehearsal = context.rehearsal
        self.share = share
        self.sums = sums
        self.seen = Observations()
        self.is_backward = False
        self.is_half = False  # whether a rehearsal has computed in half precision, as under autocast
        self._has_whole_batch = share.batch_grains == 1 and self.rehearsal is None
        self._norm_calls: dict[Any, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = traits_of(func)
        if traits.is_metadata:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename in _RELAYS:
            frame = frame.f_back
        if frame is not None:
            self._note_site(frame)
        if traits.writes or kwargs or traits.updates:
            self._keep_before_write(traits, args, kwargs)

        result = self.dispatch(func, traits, args, kwargs)
        if self.rehearsal is not None and isinstance(result, Tensor):
            self.seen.has_backward_code |= self.is_backward and not torch.is_grad_enabled()
            self.is_half |= result.dtype in (torch.float16, torch.bfloat16)
            if result.grad_fn is not None and result._base is None and not self.is_backward:
                self.seen.activation_bytes += result.numel() * result.itemsize
        if traits.escapes and frame is not None:
            site = site_of(frame)
            self._note_escape(site, traits, result)
            if type(result) is bool and self.plan.branches.get(site) is not None:
                return self.of_whole_batch(result, site)
        return result

    def adopt(self, inputs: Any) -> None:
        """Take note of the module's arguments, whose first axes hold the examples."""

    def finish(self) -> None:
        """Do whatever has been put off, as the module's code has ended."""

    def of_whole_batch(self, answer: bool, site: Site) -> bool:
        """Return the answer to go on with, at a branch where parts of a batch may answer differently."""
        return answer

    def batch_norm(self, call: NormCall) -> Tensor | None:
        if not call.training:
            return self.normalize(call)
        for buffer in call.mean, call.variance, call.batches:
            if buffer is not None and self.rehearsal is None:
                self.context.snapshot.before_write(buffer)
        if self.rehearsal is not None:
            self.pattern("batch_norm", [call.x])
            return self.normalize(self._with_fixed_statistics(call, self.rehearsal))
        return self.normalize(call)

    def normalize(self, call: NormCall) -> Tensor | None:
        if not call.training or self._has_whole_batch or not self.spans_batch(call.x):
            return Normalization(call, LOCAL).outputs()
        self.seen.trains_batch_norm = True
        return Normalization(call, self.sums, counts=self.share.counts).outputs()

    def spans_batch(self, x: Tensor) -> bool:
        """Return whether a batch norm's input has the examples. That of a weight's norm has none."""
        return spans_batch(self.pattern("batch_norm", [x]))

    def other(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.differentiates and self.is_backward and function is torch.autograd.backward:
            return self.nested_backward(args, kwargs)
        if self._has_whole_batch or not (traits.draws or (traits.is_sized and self.rehearsal)):
            return super().other(function, traits, args, kwargs)
        pattern = self.pattern(traits.name, leaves_of((args, kwargs)))
        if not (traits.draws and pattern.varying):
            return function(*args, **kwargs)

        token = generators.take_token()
        generators.seed_grain(token, self.share.grains.start)
        rate = dropout.rate_of(function, args, kwargs) if self.rehearsal is None else None
        if rate and args[0].ndim:
            noise = dropout.noise(args[0], rate, token, self.share.grains[:1], [len(args[0])])
            result = args[0].mul_(noise) if kwargs.get("inplace") else args[0] * noise
        elif self.rehearsal is None:
            result = function(*args, **kwargs)
        elif traits.name in DROPOUTS:
            result = tensors_in((args, kwargs))[0]
        else:
            before = generators.torch_fingerprint()
            result = function(*args, **kwargs)
            self.seen.has_drawn_apart |= before != generators.torch_fingerprint()
        generators.seed_grain(token, None)
        return result

    def nested_backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Run the backward pass of a reentrant checkpoint."""
        torch.autograd.backward(*args, **kwargs)

    def pattern(self, name: str, leaves: list[Any]) -> Pattern:
        """Return how the numbers of the present call follow the size of the batch."""
        numbers = numbers_in(leaves)
        chain = chain_of(name, len(numbers))
        if self.rehearsal is not None:
            self.seen.numbers.setdefault(chain, []).append(numbers)
        pattern = self.plan.patterns.find(chain, numbers, self.share.size)
        if pattern is None:  # only a single value is surely for the whole batch
            pattern = Pattern(numbers, varying=(0,) if any(number > 1 for number in numbers) else ())
            self.seen.new_chains[chain] = pattern
        return pattern

    def describe(self, action: str) -> str:
        return describe_caller(self.context.module, action)

    def _note_site(self, frame: Any) -> None:
        """Note the line of the module's code that is running, if it has not been examined."""
        layer = 0
        if frame.f_code.co_filename.startswith(_TORCHS_LAYERS):  # whose lines serve many of the module's
            layer = id(frame.f_locals.get("self"))
            layer = layer if self.context.snapshot.has_seen(layer) else 0
        instruction = frame.f_code, frame.f_lasti, layer
        if instruction not in self.plan.instructions:
            site = f"{site_of(frame)} {layer}"
            if site in self.plan.sites:
                self.plan.instructions.add(instruction)
            else:
                self.seen.new_sites.add(site)

    def _note_escape(self, site: Site, traits: Traits, result: Any) -> None:
        """Note that a tensor's value has become a Python value, on which the module may branch."""
        if isinstance(result, bool | int | float) and traits.name != "data_ptr":
            self.seen.escaped.append((site, repr(result)))
        if self.rehearsal is not None and not isinstance(result, bool):
            self.seen.last_escape = self.describe(f"reads a tensor's values, by {traits.name}")

    def _keep_before_write(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        """Have the snapshot copy any tensor that this call may overwrite."""
        if traits.updates or kwargs.get("max_norm") is not None:
            targets = tensors_in((args, kwargs))
        elif traits.writes or kwargs.get("inplace"):
            targets = tensors_in(args[0] if args else kwargs)
        elif kwargs.get("out") is not None:
            targets = tensors_in(kwargs["out"])
        else:
            return
        for target in targets:
            if target.grad_fn is None:
                self.context.snapshot.before_write(target)

    def _with_fixed_statistics(self, call: NormCall, rehearsal: Rehearsal) -> NormCall:
        """Return the call with the statistics that this batch norm had in the rehearsal's first run."""
        layer = call.x.shape[1], id(call.mean)
        known = rehearsal.statistics.setdefault(layer, [])
        place = self._norm_calls.get(layer, 0)
        self._norm_calls[layer] = place + 1
        if rehearsal.is_first or not known:
            values = call.x.detach().transpose(0, 1).flatten(1).double().nan_to_num(0, 0, 0)
            variance, mean = torch.var_mean(values, 1, correction=0)
            # A channel that is nearly constant in so few examples would magnify every rounding.
            known.append((mean.float(), (variance + variance.mean() / 10).float()))
        mean, variance = known[place % len(known)]
        return call._replace(mean=mean, variance=variance, training=False)


def spans_batch(pattern: Pattern) -> bool:
    """Return whether a batch norm's input with this pattern has the examples on another axis than 1."""
    return bool(pattern.varying) and 1 not in pattern.proportional
