"""The mode that keeps the bits while a module is called on several grains at once.

Each tensor that comes from the batch is tagged with the axis of its examples. Our kernels take the grains'
edges. Views and exact functions run as they are, and any other function runs on one grain at a time.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils import checkpoint

from fastdist._comm.sums import LOCAL, Sums
from fastdist.torch._layers import LayerCall
from fastdist.torch._passes import axes, dropout, generators
from fastdist.torch._passes.arguments import leaves_of, tensors_in
from fastdist.torch._passes.autograd_functions import AutogradFunction
from fastdist.torch._passes.axes import FIRST, Axis, Lost
from fastdist.torch._passes.batch_norm import Normalization, NormCall
from fastdist.torch._passes.calls import FunctionCall
from fastdist.torch._passes.functions import DROPOUTS, Traits
from fastdist.torch._passes.fusion import Fusion
from fastdist.torch._passes.grainwise import UnevenError, run_by_grains
from fastdist.torch._passes.probe import Count, Rule, probe
from fastdist.torch._passes.shared import SharedTensors, collect_gradients
from fastdist.torch._passes.shares import Share
from fastdist.torch._passes.sites import Site
from fastdist.torch._passes.watcher import PassContext, Watcher

_MOST_RULES = 1 << 14
_KEEPING_VALUES = {"getitem", "to", "long", "int", "clone", "contiguous", "detach", "expand", "expand_as"}
_NUMBERS = Axis(0, numbers_them=True)
_owners = itertools.count()


class Tracker(Watcher):
    """Follows the examples through one call of a module.

    After the call, `lost` is None, or says why the gradients cannot be trusted.
    """

    def __init__(self, context: PassContext, share: Share, sums: Sums = LOCAL) -> None:
        super().__init__(context, share, sums)
        self.shared = SharedTensors(share)
        self.lost: Lost | None = None
        self.has_backward_code = False
        self._owner = next(_owners)
        self._fusion = Fusion(self._owner, poisons=self.rehearsal is not None)

    def dispatch(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        fused = self._fusion.meet(traits, args, kwargs)
        if fused is not None:
            return self._tagged(fused, FIRST)
        return super().dispatch(function, traits, args, kwargs)

    def finish(self) -> None:
        self._fusion.finish()

    def tag_of(self, tensor: Tensor) -> Axis | Lost | None:
        """Return where a tensor has its examples, or None if all the examples share it."""
        found = axes.tag_of(tensor)
        if found is None:
            return None
        if found[0] != self._owner:
            return Lost(self.describe("reads a tensor that it kept from an earlier batch"), mixes=True)
        return found[1]

    def lose(self, lost: Lost) -> None:
        """Note why the examples could not be followed. A cause that mixes them overrides any other."""
        if self.lost is None or (lost.mixes and not self.lost.mixes):
            self.lost = lost

    def adopt(self, inputs: Any) -> None:
        for tensor in tensors_in(inputs):
            self._tagged(tensor, FIRST)

    def of_whole_batch(self, answer: bool, site: Site) -> bool:
        """Return the answer that one rank would get for the whole batch. A collective.

        All ranks must go that way, since the other way may round differently.
        """
        prevailing = self.plan.branches[site]
        answers = self.sums.group._gather(np.array([answer]), "a branch on the examples' values")
        return answer if prevailing is None or prevailing not in answers else prevailing

    def layer(self, call: LayerCall, traits: Traits) -> Tensor | None:
        axis = self.tag_of(call.x)
        weight, bias = call.weight, call.bias
        if not isinstance(axis, Axis) or not self._are_shared(weight, bias):
            return None
        free_axes = {"linear": call.x.ndim - 1, "embedding": call.x.ndim}.get(traits.layer or "", 1)
        trains_weight, trains_bias = _is_trained(weight), _is_trained(bias)
        if axis.index >= free_axes or (trains_bias and not trains_weight):
            return None
        collect = None
        if trains_weight:
            of_bias = self.shared.for_kernel(bias) if bias is not None and trains_bias else None
            collect = functools.partial(
                collect_gradients, self.share, self.shared.for_kernel(weight), of_bias
            )
            call = call._replace(
                weight=weight.detach().requires_grad_(), bias=bias if bias is None else bias.detach()
            )

        def run(x: Tensor) -> Tensor:
            return call._replace(x=x).run(channels_last=self.channels_last, collect=collect)

        return self._with_examples_first(run, call.x, axis)

    def normalize(self, call: NormCall) -> Tensor | None:
        tag, counts = self.tag_of(call.x), self.share.counts
        if not self._are_shared(call.weight, call.bias, call.mean, call.variance):
            return None
        if tag is None and not (call.training and self.spans_batch(call.x)):
            return Normalization(call, LOCAL).outputs()
        if isinstance(tag, Axis) and tag.index == 1:
            return None
        if not isinstance(tag, Axis) or (call.mask is not None and tag != FIRST):
            tag = tag if isinstance(tag, Lost) else self._lost("batch_norm", mixes=False)
            if call.training:  # the other ranks expect the collective
                self.lose(tag)
            return self._tagged(
                Normalization(call, self.sums if call.training else LOCAL, counts=counts).outputs(), tag
            )

        weight, bias = self._whole(call.weight), self._whole(call.bias)
        has_sums = call.training or weight is not call.weight or bias is not call.bias

        def run(x: Tensor) -> Tensor:
            own = call._replace(x=x, weight=weight, bias=bias)
            norm = Normalization(own, self.sums, counts=counts) if has_sums else Normalization(own, LOCAL)
            return self._fusion.put_off(norm) if x is call.x and call.mask is None else norm.outputs()

        return self._with_examples_first(run, call.x, tag)

    def nested_backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        super().nested_backward(args, kwargs)
        self.shared.backward_passes += 1

    def other(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.differentiates:
            if not self.is_backward:
                self.lose(self._lost(traits.name, mixes=False))
            return super().other(function, traits, args, kwargs)
        if traits.is_custom and (
            function.kind is BackwardHookFunction or function.kind.__module__ == checkpoint.__name__
        ):
            return self._torchs_autograd_function(function, args)

        leaves = leaves_of((args, kwargs))
        tags: list[Any] = [self.tag_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        if traits.is_sized:
            self._tag_counts(traits, leaves, tags)
        place = traits.template_place
        if place is not None and place < len(leaves) and isinstance(leaves[place], Tensor):
            leaves[place], tags[place] = leaves[place].new_empty(0), None
        self.has_backward_code |= traits.is_custom or traits.name == "register_hook"
        if not any(tags):
            return super().other(function, traits, args, kwargs)

        call = FunctionCall(function, traits, args, kwargs, leaves, tags)
        if traits.name in ("register_hook", "set_data") or traits.escapes:
            return self._unfollowed(call)
        token = generators.take_token() if traits.draws else None
        result = self._followed(call, token)
        if token is not None:
            generators.seed_grain(token, None)
        return result

    def _followed(self, call: FunctionCall, token: int | None) -> Any:
        """Run a function that has the examples among its arguments, and tag its results."""
        name, leaves, tags, examples = call.traits.name, call.leaves, call.tags, self.share.size
        if self.rehearsal is not None and name in DROPOUTS:
            return leaves[0]
        if call.traits.reshapes and not isinstance(tags[0], Lost):
            return self._reshape(call)
        lost = call.lost()
        if lost is not None:
            return self._run_losing(call, lost)
        axis = call.pointwise_axis(examples)
        if axis is not None:
            return self._tagged(call.run(), axis)
        rate = None if token is None else dropout.rate_of(call.function, call.args, call.kwargs)
        if token is not None and rate:
            return self._dropout(leaves[0], tags[0], rate, token, in_place=call.kwargs.get("inplace", False))
        if name == "arange":
            return self._arange(call.run())
        if (
            name == "getitem"
            and tags[0] == FIRST
            and type(leaves[1]) is range
            and leaves[1] == range(examples)
        ):
            leaves[1], tags[1] = torch.arange(examples), _NUMBERS
        if name == "randperm" or call.has_ragged_results():
            return self._run_losing(call, self._lost(name, mixes=name == "randperm"))
        return self._by_rule(call, token)

    def _by_rule(self, call: FunctionCall, token: int | None) -> Any:
        """Run a function as its probed `Rule` allows: on all the grains at once, or on one at a time."""
        name, first = call.traits.name, call.tags[0]
        numbers_them = isinstance(first, Axis) and first.numbers_them and name in _KEEPING_VALUES
        if numbers_them:
            call.tags[0] = Axis(first.index)
        rule = self._rule(call)
        if not rule.follows:
            # Whole numbers are combined to sort the examples by their lengths, or to trim their padding.
            return self._run_losing(
                call, self._lost(name, mixes=rule.mixes and call.has_examples_of_floats())
            )

        if call.can_run_whole(rule):
            result = call.run()
        else:
            own_token = generators.take_token() if token is None and rule.draws else None
            try:
                result = run_by_grains(call, rule, self.share, self.shared, own_token or token)
            except UnevenError:
                return self._run_losing(call, self._lost(name, mixes=False))
            if own_token is not None:
                generators.seed_grain(own_token, None)
        for leaf, axis in zip(leaves_of(result), rule.axes, strict=True):
            if axis is not None:
                self._tagged(leaf, Axis(axis.index, numbers_them=True) if numbers_them else axis)
        return result

    def _rule(self, call: FunctionCall) -> Rule:
        """Return the rule for this function and these kinds of arguments, which is probed the first time."""
        rules, signature = self.plan.rules, call.signature(self.share.size)
        if signature not in rules:
            if len(rules) >= _MOST_RULES:
                rules.clear()
            has_no_values = call.traits.name in ("empty", "new_empty")
            run = (lambda leaves: call.run(leaves).zero_()) if has_no_values else call.run
            rules[signature] = probe(run, call.leaves, call.tags, self.share.size)
        return rules[signature]

    def _tag_counts(self, traits: Traits, leaves: list[Any], tags: list[Any]) -> None:
        """Tag the whole numbers among a call's arguments that are multiples of the number of examples."""
        pattern, examples = self.pattern(traits.name, leaves), self.share.size
        places = [place for place, leaf in enumerate(leaves) if type(leaf) is int]
        for number, place in enumerate(places):
            if number in pattern.proportional and leaves[place] % examples == 0:
                tags[place] = Count(leaves[place] // examples)

    def _unfollowed(self, call: FunctionCall) -> Any:
        """Run a function of the examples that returns no tensor."""
        result, tags = call.run(), call.tags
        if call.traits.name == "set_data":
            self._tagged(call.args[0], tags[1] if tags[0] and tags[1] else self._lost("data", mixes=True))
        elif type(result) is int and isinstance(tags[0], Lost):  # sizes may follow it, and bits follow sizes
            self.lose(Lost(self.describe("reads a whole number that several examples decide"), mixes=False))
        return result

    def _reshape(self, call: FunctionCall) -> Any:
        x, axis = call.leaves[0], call.tags[0]
        old = x.shape
        result = self.run_by_torch(call.function, call.traits, call.args, call.kwargs)
        if axis is None:
            return result
        if result.dtype is not x.dtype:  # a view of the same bytes
            found = axis if result.shape == old else None
        else:
            found = axes.reshaped(axis, old, result.shape, self.share.size)
        return self._tagged(result, found or self._lost(call.traits.name, mixes=False))

    def _dropout(self, x: Tensor, axis: Axis, rate: float, token: int, *, in_place: bool) -> Tensor:
        share = self.share
        rows = axes.examples_first(x.detach(), axis, share.size)
        noise = axes.examples_back(dropout.noise(rows, rate, token, share.grains, share.sizes), axis)
        return self._tagged(x.mul_(noise) if in_place else x * noise, axis)

    def _arange(self, result: Tensor) -> Tensor:
        if result.tolist() == list(range(self.share.size)):
            return self._tagged(result, _NUMBERS)
        return self._tagged(result, self._lost("arange", mixes=False))

    def _with_examples_first(self, run: Callable[[Tensor], Tensor], x: Tensor, axis: Axis) -> Tensor:
        """Run a kernel, which takes a grain to be a run of its first axis."""
        if axis.index == 0 and axis.outer == 1:
            return self._tagged(run(x), FIRST)
        rows = axes.examples_first(x, axis, self.share.size)
        y = torch.unflatten(run(rows.flatten(0, 1)), 0, rows.shape[:2])
        return self._tagged(axes.examples_back(y, axis).contiguous(), axis)

    def _run_losing(self, call: FunctionCall, lost: Lost) -> Any:
        """Run a function as it is, and tag its results as lost. That matters only if they reach the loss."""
        tensors = [leaf for leaf in call.leaves if isinstance(leaf, Tensor) and not leaf.is_inference()]
        versions = [tensor._version for tensor in tensors]
        result = self.run_by_torch(call.function, call.traits, call.args, call.kwargs)
        for tensor, version in zip(tensors, versions, strict=True):
            if tensor._version != version:
                self._tagged(tensor, lost)
                if tensor._base is not None:
                    self._tagged(tensor._base, lost)
        for tensor in tensors_in(result):
            self._tagged(tensor, lost)
        return result

    def _lost(self, name: str, *, mixes: bool) -> Lost:
        if self.seen.last_escape and not mixes:  # the values have probably come back in a new tensor
            return Lost(self.seen.last_escape, mixes)
        return Lost(self.describe(f"combines examples, by {name}" if mixes else f"calls {name}"), mixes)

    def _tagged(self, tensor: Tensor, tag: Axis | Lost) -> Tensor:
        if isinstance(tensor, Tensor):
            axes.set_tag(tensor, self._owner, tag)
        return tensor

    def _are_shared(self, *tensors: Tensor | None) -> bool:
        return all(tensor is None or axes.tag_of(tensor) is None for tensor in tensors)

    def _whole(self, tensor: Tensor | None) -> Tensor | None:
        return self.shared.whole(tensor) if tensor is not None and _is_trained(tensor) else tensor

    def _torchs_autograd_function(self, function: AutogradFunction, args: Any) -> Any:
        """Run a checkpoint or a backward hook's function, in which this mode stays on."""
        # A reentrant one wants its inputs' gradients at once, and a shared one's comes only after the tree.
        has_shared = any(
            isinstance(arg, Tensor) and _is_trained(arg) and self._are_shared(arg) for arg in args
        )
        if function.kind is checkpoint.CheckpointFunction and has_shared:
            self.lose(Lost(self.describe("gives a parameter to a reentrant checkpoint"), mixes=False))
        with self:
            results = function(*args)
        if function.kind is BackwardHookFunction:
            self.has_backward_code = True
            for given, result in zip(args, results, strict=True):
                tag = self.tag_of(given)
                if tag is not None:
                    self._tagged(result, tag)
        return results


def _is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
