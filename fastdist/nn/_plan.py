"""A network as a list of operations, and the two loops that run one.

A built-in layer without parts is an operation itself, and a user's layer is one opaque operation. A direct
call of any layer runs the same lists as the trainer does.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from fastdist._backend import Array
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._util.arguments import flag
from fastdist.nn._attributes import finish_building
from fastdist.nn._layer import Layer, freeze_members, has_trainable_variables, layers_in, step_for
from fastdist.nn._passes import FRESH, REPLACED, SPENT, USED, awaits_backward, spent_error
from fastdist.nn._sums import Backward

_MEMBERS = ("bias", "layers", "body", "shortcut")  # arguments that are attributes too


class Operation:
    """One item of a plan: something with a forward and a backward pass."""

    # True if nobody else holds the dx that backward returns. None if that holds whenever it held for dy.
    _owns_dx: bool | None = True
    _is_slow = False  # True if backward takes long enough for messages to travel meanwhile

    def _run_forward(self, x: Any, step: Step) -> Array:
        raise NotImplementedError

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        """Add to the parameters' gradients, and return dx if needed. It may overwrite an owned dy."""
        raise NotImplementedError

    def _add_backward(self, dy: Any, backward: Backward, owns_dy: bool, total: Array) -> Array:
        """Do `_run_backward`, and return dx + total. It may overwrite `total`."""
        return added(total, self._run_backward(dy, backward, True, owns_dy))

    def _learns(self) -> bool:
        """Return whether the operation has a parameter that is not frozen."""
        raise NotImplementedError


Plan: TypeAlias = Sequence[Operation]


def run_forward(plan: Plan, x: Any, step: Step) -> Array:
    for operation in plan:
        x = operation._run_forward(x, step)
    return x


def added(total: Array, dx: Array) -> Array:
    """Return the sum of two gradients, in the memory of the first if it fits there."""
    if total.shape != dx.shape:
        return total + dx.astype(total.dtype, copy=False)
    total += dx.astype(total.dtype, copy=False)
    return total


def run_backward(
    plan: Plan, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool, total: Array = None
) -> tuple[Array, bool]:
    """Run a plan backward. Return dx, and whether nobody else holds that array.

    Unless `need_dx`, the pass stops at the first operation that learns. With a `total`, which may be
    overwritten, the result is dx + total.
    """
    if total is not None and not plan:
        return added(total, dy), True
    first = 0
    while not need_dx and first < len(plan) and not plan[first]._learns():
        first += 1
    for place in reversed(range(first, len(plan))):
        operation = plan[place]
        if operation._is_slow and backward.waiting and backward.sums.sends_in_background:
            backward.send_ahead()
        if place == 0 and total is not None:
            return operation._add_backward(dy, backward, owns_dy, total), True
        dy = operation._run_backward(dy, backward, need_dx or place > first, owns_dy)
        if operation._owns_dx is not None:
            owns_dy = operation._owns_dx
    dx = dy if need_dx else None
    return dx, owns_dy


def differentiate(plan: Plan, dy: Any, need_dx: bool, *, last_use: bool = False) -> Array:
    """Run a whole backward pass. At their `last_use`, the activations are freed as it goes."""
    backward = Backward(last_use)
    dx, _ = run_backward(plan, dy, backward, need_dx, False)
    backward.complete()
    return dx


class BuiltIn(Layer, Operation):
    """A layer whose passes are a plan. Unless it lists other operations, it is the only one."""

    _parameters: tuple[str, ...] = ()  # the attributes that may hold a parameter
    _saves_only_a_shape = False

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        is_argument = kind.__module__ == "fastdist.nn" and name in _fixed_arguments(kind.__init__)
        if is_argument and not hasattr(kind, name):
            raise AttributeError(f"A {kind.__name__}'s {name} cannot be changed. Create another one with it.")
        super().__setattr__(name, value)

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        return run_forward(self._plan(), x, step_for(x, training))

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input, and add to the parameters' ``grad``."""
        return differentiate(self._plan(), dy, flag("input_gradient", input_gradient))

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments that rebuild this layer. Each is a layer, a list of layers or a JSON value."""
        return {}

    def _plan(self) -> Plan:
        return (self,)

    def _learns(self) -> bool:
        for name in self._parameters:
            parameter = getattr(self, name)
            if parameter is not None and not storage_of(parameter).frozen:
                return True
        return False

    def _save(self, step: Step, values: Any, fusion: object = None) -> None:
        """Keep values for this replica's backward. Layers that have run as one keep the same `fusion`."""
        saved = vars(self).setdefault("_saved", {})
        state = FRESH
        if step.index in saved and not self._saves_only_a_shape:
            last_step, _, _, last_state = saved[step.index]
            # The usual case is spared the call: the last step's backward has used what it kept.
            is_usual = last_state is USED and last_step.identity is not step.identity
            if not is_usual and awaits_backward(last_state, last_step, step):
                state = REPLACED
        saved[step.index] = step, values, fusion, state

    def _recall(self, backward: Backward) -> tuple[Step, Any]:
        """Return what the last forward pass gave to `_save`."""
        saved = vars(self).get("_saved", {})
        if backward.index not in saved:
            raise RuntimeError(f"{type(self).__name__}.backward was called before its forward pass.")
        step, values, fusion, state = saved[backward.index]
        if state is SPENT:
            raise spent_error(self)
        if state is REPLACED:
            saved[backward.index] = step, None, None, SPENT
        elif backward.last_use:
            del saved[backward.index]
        else:
            saved[backward.index] = step, values, fusion, USED
        return step, values


@functools.cache
def _fixed_arguments(constructor: Any) -> set[str]:
    return inspect.signature(constructor).parameters.keys() - _MEMBERS


def fusion_of(first: BuiltIn, second: BuiltIn, backward: Backward) -> Any:
    """Return what two layers kept if their last forward pass was a joint one, and otherwise None."""
    saved_by_first = vars(first).get("_saved", {}).get(backward.index)
    saved_by_second = vars(second).get("_saved", {}).get(backward.index)
    if saved_by_first is None or saved_by_second is None:
        return None
    _, _, fusion, _ = saved_by_first
    _, _, other_fusion, _ = saved_by_second
    return fusion if fusion is other_fusion else None


class Container(BuiltIn):
    """A layer made of layers. It keeps its plan for as long as they stay the same."""

    def _parts(self) -> Sequence[Any]:
        raise NotImplementedError

    def _list_operations(self) -> Plan:
        raise NotImplementedError

    def _plan(self) -> Plan:
        outline: list[Any] = []  # all that the plan depends on, for each layer at any depth
        waiting = [*self._parts()]
        while waiting:
            layer = waiting.pop()
            own = getattr(layer, "__dict__", {})
            outline += id(layer), type(layer), "forward" in own, "backward" in own, len(waiting)
            if own.get("trainable") is False:
                freeze_members(layer)
            if isinstance(layer, Container) and is_built_in(layer):
                waiting += layer._parts()
        kept_outline, plan = vars(self).get("_kept_plan", (None, ()))
        if kept_outline != outline:
            plan = self._list_operations()
            vars(self)["_kept_plan"] = outline, plan
        return plan


def check_parts(parts: dict[str, Any]) -> None:
    """Raise unless each of a container's parts is a layer, and no layer object is used twice."""
    seen: set[int] = set()
    for name, part in parts.items():
        if not isinstance(part, Layer):
            raise TypeError(f"{name} is {part!r}, but must be a layer object, such as nn.ReLU().")
        for layer in layers_in(part):
            if id(layer) in seen:
                raise ValueError(
                    f"{name} uses a {type(layer).__name__} object a second time, but a layer remembers "
                    "only its last forward pass. Create another; to tie weights, give it the same Variable."
                )
        seen.update(map(id, layers_in(part)))


def is_built_in(layer: Any) -> bool:
    """Return whether a layer is exactly one of ours. A subclass, or a replaced method, may do anything."""
    own = getattr(layer, "__dict__", ())
    exact = type(layer).__module__ == "fastdist.nn" and isinstance(layer, BuiltIn)
    return exact and "forward" not in own and "backward" not in own


def plan_of(layer: Any) -> Plan:
    if not is_built_in(layer):
        return (Opaque(layer),)
    finish_building(layer)
    return layer._plan()


class Opaque(Operation):
    """A user's layer, about which nothing is assumed."""

    _owns_dx = False

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def _run_forward(self, x: Any, step: Step) -> Array:
        with step:
            return self.layer(x, step.training)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        backward.complete()  # it may read a gradient, or overwrite an array that is still to be sent
        if not need_dx and "backward" not in vars(self.layer) and _can_skip_dx(type(self.layer).backward):
            return self.layer.backward(dy, input_gradient=False)  # type: ignore[call-arg]
        return self.layer.backward(dy)

    def _learns(self) -> bool:
        return has_trainable_variables(self.layer)


@functools.cache
def _can_skip_dx(method: Any) -> bool:
    return "input_gradient" in inspect.signature(method).parameters


def forget(layers: Iterable[Layer]) -> None:
    """Free what these layers keep for backward, on all of the rank's replicas, unless it is a user's own."""
    for layer in layers:
        own = vars(layer)
        if "_steps" in own:
            del own["_steps"]
            own.pop("_passes", None)
        if isinstance(layer, BuiltIn):
            own.pop("_saved", None)
