"""The mode that keeps the bits while a module is called on several grains at once.

Each tensor that comes from the batch is tagged with the axis of its examples. Our kernels take the grains'
edges. Views and exact functions run as they are, and any other function runs on one grain at a time.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils import checkpoint

from fastdist._comm import labelled
from fastdist._comm.sums import LOCAL, Sums
from fastdist.torch._layers import LayerCall
from fastdist.torch._passes import axes, dropout, generators
from fastdist.torch._passes.arguments import leaves_of, outline_of, tensors_in, with_leaves
from fastdist.torch._passes.axes import FIRST, Axis, Lost
from fastdist.torch._passes.batch_norm import Normalization, NormCall
from fastdist.torch._passes.functions import DROPOUTS, Traits
from fastdist.torch._passes.fusion import Fusion
from fastdist.torch._passes.probe import Count, Rule, probe
from fastdist.torch._passes.shared import Entry, SharedTensors
from fastdist.torch._passes.shares import Share
from fastdist.torch._passes.sites import Site
from fastdist.torch._passes.watcher import Setting, Watcher

_Tag = Axis | Count | None
_MOST_RULES = 1 << 14
_VECTOR_VALUES = 128  # torch's widest loops take at most this many at a time
_KEEPING_VALUES = {"getitem", "to", "long", "int", "clone", "contiguous", "detach", "expand", "expand_as"}
_HASHED = (
    int,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
    torch.layout,
)
_owners = itertools.count()


class Tracker(Watcher):
    """After a call, `lost` says why its gradients cannot be trusted, if so."""

    def __init__(self, setting: Setting, share: Share, sums: Sums = LOCAL) -> None:
        super().__init__(setting, share, sums)
        self.shared = SharedTensors(share)
        self.lost: Lost | None = None
        self.has_backward_code = False
        self._owner = next(_owners)
        self._fusion = Fusion(self._owner, poisons=self.rehearsal is not None)

    def dispatch(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        fused = self._fusion.meet(traits, args, kwargs)
        return (
            super().dispatch(function, traits, args, kwargs) if fused is None else self._tagged(fused, FIRST)
        )

    def finish(self) -> None:
        self._fusion.finish()

    def tag_of(self, tensor: Tensor) -> Axis | Lost | None:
        found = axes.tag_of(tensor)
        if found is None:
            return None
        if found[0] != self._owner:
            return Lost(self.describe("reads a tensor that it kept from an earlier batch"), mixes=True)
        return found[1]

    def lose(self, lost: Lost) -> None:
        if self.lost is None or (lost.mixes and not self.lost.mixes):
            self.lost = lost

    def adopt(self, inputs: Any) -> None:
        for tensor in tensors_in(inputs):
            self._tagged(tensor, FIRST)

    def of_whole_batch(self, answer: bool, site: Site) -> bool:
        """All ranks go the way that one rank would, since the other way may round differently."""
        prevailing = self.plan.branches[site]
        answers = labelled.gather(self.sums.group, np.array([answer]), "a branch on the examples' values")
        return answer if prevailing is None or prevailing not in answers else prevailing

    def layer(self, call: LayerCall, traits: Traits) -> Tensor | None:
        axis, weight, bias = self.tag_of(call.x), call.weight, call.bias
        if not isinstance(axis, Axis) or not self._are_shared(weight, bias):
            return None
        if axis.index >= (
            call.x.ndim - 1 if traits.layer == "linear" else call.x.ndim if traits.layer == "embedding" else 1
        ):
            return None
        collect = None
        if torch.is_grad_enabled() and bias is not None and bias.requires_grad and not weight.requires_grad:
            return None
        if torch.is_grad_enabled() and weight.requires_grad:
            of_bias = self.shared.for_kernel(bias) if bias is not None and bias.requires_grad else None
            collect = functools.partial(_collect, self.share, self.shared.for_kernel(weight), of_bias)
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
        if isinstance(function, _AutogradFunction):
            traits = Traits(function.__name__, is_custom=True)
        given = args, kwargs
        leaves = leaves_of(given)
        tags: list[Any] = [self.tag_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        if traits.is_sized:
            self._tag_counts(traits, leaves, tags)
        place = traits.template_place
        if place is not None and place < len(leaves) and isinstance(leaves[place], Tensor):
            leaves[place], tags[place] = leaves[place].new_empty(0), None
        if not any(tags):
            self.has_backward_code |= traits.is_custom
            return super().other(function, traits, args, kwargs)

        def call(own: list[Any]) -> Any:
            own_args, own_kwargs = with_leaves(given, iter(own))
            return function(*own_args, **own_kwargs)

        if traits.name in ("register_hook", "set_data") or traits.escapes:
            return self._unfollowed(traits, function, args, kwargs, tags)
        token = generators.take_token() if traits.draws else None
        result = self._followed(function, traits, given, call, leaves, tags, token)
        if token is not None:
            generators.seed_grain(token, None)
        return result

    def _followed(
        self,
        function: Any,
        traits: Traits,
        given: Any,
        call: Callable[[list[Any]], Any],
        leaves: list[Any],
        tags: list[Any],
        token: int | None,
    ) -> Any:
        """Run a function that has the examples among its arguments, and tag its results."""
        lost = max((tag for tag in tags if isinstance(tag, Lost)), key=lambda tag: tag.mixes, default=None)
        if self.rehearsal is not None and traits.name in DROPOUTS:
            return leaves[0]
        if token is not None and isinstance(tags[0], Axis) and (rate := dropout.rate_of(function, *given)):
            return self._dropout(leaves[0], tags[0], rate, token, in_place=given[1].get("inplace", False))
        if traits.reshapes and not isinstance(tags[0], Lost):
            return self._reshape(function, traits, given, tags[0])
        if lost is not None:
            return self._run_losing(lost, function, traits, given, leaves)
        if traits.is_pointwise and (axis := self._pointwise_axis(traits, given[1], leaves, tags)):
            return self._tagged(call(leaves), axis)
        if traits.name == "arange":
            return self._arange(call(leaves))
        if traits.name == "getitem" and tags[0] == FIRST and _is_range(leaves[1], self.share.size):
            leaves[1], tags[1] = torch.arange(self.share.size), Axis(0, numbers_them=True)
        if traits.name == "randperm" or _is_ragged(traits, leaves, tags):
            return self._run_losing(
                self._lost(traits.name, mixes=traits.draws), function, traits, given, leaves
            )

        numbers_them = isinstance(tags[0], Axis) and tags[0].numbers_them and traits.name in _KEEPING_VALUES
        if numbers_them:
            tags[0] = Axis(tags[0].index)
        rule = self._rule(function, traits, given, call, leaves, tags)
        if not rule.follows:
            # Whole numbers are combined to sort the examples by their lengths, or to trim their padding.
            mixes = rule.mixes and any(
                isinstance(tag, Axis) and (leaf.is_floating_point() or leaf.is_complex())
                for leaf, tag in zip(leaves, tags, strict=True)
            )
            return self._run_losing(self._lost(traits.name, mixes=mixes), function, traits, given, leaves)

        self.has_backward_code |= traits.is_custom
        if _can_run_whole(traits, rule, given[1], leaves, tags):
            result = call(leaves)
        else:
            try:
                result = self._run_by_grains(call, rule, leaves, tags, token)
            except _UnevenError:
                return self._run_losing(self._lost(traits.name, mixes=False), function, traits, given, leaves)
        for leaf, axis in zip(leaves_of(result), rule.axes, strict=True):
            if axis is not None:
                self._tagged(leaf, Axis(axis.index, numbers_them=True) if numbers_them else axis)
        return result

    def _tag_counts(self, traits: Traits, leaves: list[Any], tags: list[Any]) -> None:
        """Tag the whole numbers among a call's arguments that are multiples of the number of examples."""
        pattern, examples = self.pattern(traits.name, leaves), self.share.size
        places = [place for place, leaf in enumerate(leaves) if type(leaf) is int]
        for number, place in enumerate(places):
            if number in pattern.proportional and leaves[place] % examples == 0:
                tags[place] = Count(leaves[place] // examples)

    def _unfollowed(self, traits: Traits, function: Any, args: Any, kwargs: Any, tags: list[Any]) -> Any:
        """Run a function of the examples that returns no tensor."""
        result = function(*args, **kwargs)
        if traits.name == "register_hook":
            self.has_backward_code = True
        elif traits.name == "set_data":
            self._tagged(args[0], tags[1] if tags[0] and tags[1] else self._lost("data", mixes=True))
        elif type(result) is int and isinstance(tags[0], Lost):  # sizes may follow it, and bits follow sizes
            self.lose(
                Lost(self.describe("reads a whole number that depends on several examples"), mixes=False)
            )
        return result

    def _reshape(self, function: Any, traits: Traits, given: Any, axis: Axis | None) -> Any:
        x = tensors_in(given)[0]
        old = x.shape
        result = super(Watcher, self).other(function, traits, *given)
        if axis is None:
            return result
        if result.dtype is not x.dtype:  # a view of the same bytes
            found = axis if result.shape == old else None
        else:
            found = axes.reshaped(axis, old, result.shape, self.share.size)
        return self._tagged(result, found or self._lost(traits.name, mixes=False))

    def _pointwise_axis(self, traits: Traits, kwargs: Any, leaves: list[Any], tags: list[Any]) -> Axis | None:
        """Return the axis for a function of one value at a time, if it surely can run on all the grains."""
        first, axis = leaves[0], tags[0]
        if not isinstance(axis, Axis) or axis.numbers_them or "alpha" in kwargs or first.is_complex():
            return None
        if traits.name == "where" and len(leaves) == 1:
            return None
        for leaf, tag in zip(leaves[1:], tags[1:], strict=True):
            if tag is None and isinstance(leaf, Tensor):
                if leaf.requires_grad or leaf.numel() > 1 or leaf.ndim > first.ndim:
                    return None
            elif tag is not None and (tag != axis or leaf.shape != first.shape):
                return None
        if traits.is_exact:
            return axis
        # No example's values may fall in the last few of a loop, which torch computes another way.
        is_dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
        fills_vectors = first.numel() % (self.share.size * _VECTOR_VALUES) == 0
        return axis if axis == FIRST and is_dense and fills_vectors else None

    def _dropout(self, x: Tensor, axis: Axis, rate: float, token: int, *, in_place: bool) -> Tensor:
        share = self.share
        rows = axes.examples_first(x.detach(), axis, share.size)
        noise = axes.examples_back(dropout.noise(rows, rate, token, share.grains, share.sizes), axis)
        return self._tagged(x.mul_(noise) if in_place else x * noise, axis)

    def _arange(self, result: Tensor) -> Tensor:
        if result.tolist() == list(range(self.share.size)):
            return self._tagged(result, Axis(0, numbers_them=True))
        return self._tagged(result, self._lost("arange", mixes=False))

    def _rule(
        self,
        function: Any,
        traits: Traits,
        given: Any,
        call: Callable[[list[Any]], Any],
        leaves: list[Any],
        tags: list[_Tag],
    ) -> Rule:
        examples, rules = self.share.size, self.plan.rules
        kinds = tuple(map(_kind_of, leaves, tags, itertools.repeat(examples)))
        signature = function, outline_of(given), kinds
        if signature not in rules:
            if len(rules) >= _MOST_RULES:
                rules.clear()
            has_no_values = traits.name in ("empty", "new_empty")
            rules[signature] = probe(
                (lambda own: call(own).zero_()) if has_no_values else call, leaves, tags, examples
            )
        return rules[signature]

    def _run_by_grains(
        self,
        call: Callable[[list[Any]], Any],
        rule: Rule,
        leaves: list[Any],
        tags: list[_Tag],
        token: int | None,
    ) -> Any:
        share, is_recording = self.share, torch.is_grad_enabled()
        own_token = generators.take_token() if token is None and rule.draws else None
        parts: dict[int, Any] = {}  # by a tensor's id, since attention asks whether `query is key`
        for leaf, tag in zip(leaves, tags, strict=True):
            if isinstance(tag, Axis) and id(leaf) not in parts:
                parts[id(leaf)] = self.split(leaf, tag)
        for place in rule.written:
            parts[id(leaves[place])] = [part.clone() for part in parts[id(leaves[place])]]

        results = []
        for number, (grain, node, size) in enumerate(
            zip(share.grains, share.leaves, share.sizes, strict=True)
        ):
            own = list(leaves)
            for place, (leaf, tag) in enumerate(zip(leaves, tags, strict=True)):
                if isinstance(tag, Count):
                    own[place] = tag.factor * size
                elif tag is not None:
                    own[place] = parts[id(leaf)][number]
                elif is_recording and isinstance(leaf, Tensor) and leaf.requires_grad:
                    own[place] = self.shared.for_grain(leaf, node)
            if (seed := own_token if token is None else token) is not None:
                generators.seed_grain(seed, grain)
            results.append(call(own))
        if own_token is not None:
            generators.seed_grain(own_token, None)

        written = {}
        for place in rule.written:
            target, axis = leaves[place], tags[place]
            assert isinstance(axis, Axis)
            written[id(parts[id(target)][0])] = target.copy_(self._join(parts[id(target)], axis))
        joined = []
        for axis, *pieces in zip(rule.axes, *map(leaves_of, results), strict=True):
            if id(pieces[0]) in written:
                joined.append(written[id(pieces[0])])
            else:
                joined.append(pieces[0] if axis is None else self._join(pieces, axis))
        return with_leaves(results[0], iter(joined))

    def split(self, tensor: Tensor, axis: Axis) -> Any:
        """Return each grain's part of a tensor."""
        sizes = self.share.sizes
        if tensor.requires_grad and torch.is_grad_enabled():
            return axes.differentiable_split(tensor, axis, sizes)
        parts = axes.split(tensor, axis, sizes)
        return (
            [part - start for part, start in zip(parts, self.share.edges, strict=False)]
            if axis.numbers_them
            else parts
        )

    def _join(self, parts: list[Tensor], axis: Axis) -> Tensor:
        sizes = self.share.sizes
        if len({_example_shape(part, axis, size) for part, size in zip(parts, sizes, strict=True)}) > 1:
            raise _UnevenError
        return axes.differentiable_join(axis, sizes, *parts)

    def _with_examples_first(self, run: Callable[[Tensor], Tensor], x: Tensor, axis: Axis) -> Tensor:
        """Run a kernel, which takes a grain to be a run of its first axis."""
        if axis.index == 0 and axis.outer == 1:
            return self._tagged(run(x), FIRST)
        rows = axes.examples_first(x, axis, self.share.size)
        y = torch.unflatten(run(rows.flatten(0, 1)), 0, rows.shape[:2])
        return self._tagged(axes.examples_back(y, axis).contiguous(), axis)

    def _run_losing(self, lost: Lost, function: Any, traits: Traits, given: Any, leaves: list[Any]) -> Any:
        """Run a function as it is. That does no harm unless its results reach the loss."""
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_inference()]
        versions = [tensor._version for tensor in tensors]
        result = super(Watcher, self).other(function, traits, *given)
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
        is_trained = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        return self.shared.whole(tensor) if is_trained and tensor is not None else tensor

    @contextlib.contextmanager
    def seeing_autograd_functions(self) -> Iterator[None]:
        """Have users' autograd functions come to this mode for a block, as torch's own functions do."""
        thread = threading.get_ident()

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            function = _autograd_function(kind)
            if threading.get_ident() != thread or not self._is_current():
                return function(*args, **kwargs)
            if kind is BackwardHookFunction:
                self.has_backward_code = True
                return self._passed_through(args, function(*args, **kwargs))
            if kind.__module__ == checkpoint.__name__:
                self._check_checkpoint(kind, args)
                return function(*args, **kwargs)
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)

        _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            del _SingleLevelFunction.apply  # type: ignore[attr-defined]

    def _is_current(self) -> bool:
        is_on = torch._C._is_torch_function_mode_enabled()
        return is_on and self in torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]

    def _passed_through(self, args: Any, results: Any) -> Any:
        for given, result in zip(args, results, strict=True):
            if tag := self.tag_of(given):
                self._tagged(result, tag)
        return results

    def _check_checkpoint(self, kind: Any, args: Any) -> None:
        """A reentrant checkpoint wants its inputs' gradients at once, and a shared one's comes only later."""
        shared = [
            arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad and self._are_shared(arg)
        ]
        if kind is checkpoint.CheckpointFunction and shared:
            self.lose(Lost(self.describe("gives a parameter to a reentrant checkpoint"), mixes=False))


class _UnevenError(Exception):
    """The grains' results have shapes that depend on their values."""


class _AutogradFunction:
    """A user's autograd function, as a function that a mode can be given."""

    def __init__(self, kind: Any) -> None:
        self.__name__, self._apply = kind.__name__, super(_SingleLevelFunction, kind).apply  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply(*args, **kwargs)


_autograd_function = functools.lru_cache(maxsize=1024)(_AutogradFunction)


def _collect(
    share: Share, of_weight: Entry, of_bias: Entry | None, kernel: Any, x: Tensor, dy: Tensor, weight: Tensor
) -> None:
    """Add a layer's gradients to their entries. A tied weight's uses are added within each grain first."""
    edges = [edge * len(x) // share.size for edge in share.edges]
    cuts = [(share.leaves, edges)]
    if of_weight.uses > 1 or (of_bias is not None and of_bias.uses > 1):
        cuts = [([leaf], edges[place : place + 2]) for place, leaf in enumerate(share.leaves)]
    for nodes, own_edges in cuts:
        for node, dweight, dbias in kernel.parameter_gradients(
            x, dy, weight, bool(of_bias), nodes, own_edges
        ):
            of_weight.add(node, dweight)
            if of_bias is not None:
                of_bias.add(node, dbias)


def _is_range(index: Any, examples: int) -> bool:
    return type(index) is range and index == range(examples)


def _is_ragged(traits: Traits, leaves: list[Any], tags: list[_Tag]) -> bool:
    if traits.name == "getitem":
        return any(tag and leaf.dtype is torch.bool for leaf, tag in zip(leaves[1:], tags[1:], strict=True))
    return traits.is_ragged or (traits.name == "where" and len(leaves) == 1)


def _can_run_whole(traits: Traits, rule: Rule, kwargs: Any, leaves: list[Any], tags: list[_Tag]) -> bool:
    """Return whether a function gives each example the same bits in any batch, in both directions."""
    if rule.draws or traits.is_custom:
        return False
    tensors = [(leaf, tag) for leaf, tag in zip(leaves, tags, strict=True) if isinstance(leaf, Tensor)]
    trained = [(leaf, tag) for leaf, tag in tensors if leaf.requires_grad and torch.is_grad_enabled()]
    if any(tag is None for _, tag in trained):
        return False
    if rule.is_view:  # the gradient of one that repeats values is a sum
        return not trained or traits.name not in ("expand", "expand_as", "broadcast_to", "broadcast_tensors")
    if traits.name in ("zeros", "ones", "empty", "full") or traits.template_place == 0:
        return True
    if not traits.is_exact or "alpha" in kwargs or any(leaf.is_complex() for leaf, _ in tensors):
        return False
    if traits.is_pointwise and trained:
        shape = torch.broadcast_shapes(*(leaf.shape for leaf, _ in tensors))  # type: ignore[no-untyped-call]
        return all(leaf.shape == shape for leaf, _ in trained)
    return True


def _example_shape(tensor: Tensor, axis: Axis, examples: int) -> tuple[float, ...]:
    shape: list[float] = list(tensor.shape)
    shape[axis.index] /= examples
    return tuple(shape)


def _kind_of(leaf: Any, tag: _Tag, examples: int) -> Any:
    """Return all of an argument that a function's rule may depend on."""
    if isinstance(tag, Count):
        return tag
    if isinstance(leaf, Tensor):
        shape = leaf.is_nested or (leaf.shape if tag is None else _example_shape(leaf, tag, examples))
        return shape, leaf.dtype, tag
    if isinstance(leaf, _HASHED):
        return leaf
    return (float, leaf == 0) if isinstance(leaf, float) else type(leaf)
