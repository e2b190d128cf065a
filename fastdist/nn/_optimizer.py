"""What every optimizer does: sum the gradients over the replicas, clip them, and update once."""

import copy
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fastdist._backend import CPU, Array, Operands, OptimizerStep, backend_for, move
from fastdist._backend.arrays import FLOAT32, FLOAT64, copy_of, filled, overwrite
from fastdist._comm import CollectiveError, Group, launch_size
from fastdist._comm.agreement import gather_json
from fastdist._comm.resolve import is_usable
from fastdist._comm.sums import Sums
from fastdist._ops.sampler import Shares
from fastdist._strategy.cluster import Frame, created_once, entered, once_per_rank
from fastdist._strategy.drift import STEPS_BETWEEN_COMPARISONS, find_differing
from fastdist._strategy.states import check_keys, matching_array
from fastdist._strategy.storage import Storage, storage_of
from fastdist._strategy.strategy import DEFAULT
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import integer, real, settable
from fastdist.nn._update import Update

_OUTSIDE_STRATEGIES = (
    "These parameters were created outside every strategy, so each rank trains a model of its own. Use "
    "fd.fit, or create them in the scope of a MultiWorkerMirroredStrategy; if it is meant so, in that of a "
    "OneDeviceStrategy."
)
_FIXED = {"lr": "Set its learning_rate.", "initial_accumulator_value": "Pass it as the optimizer is made."}


class _State:
    """An optimizer's step count and slots. Optimizers that replicas create together in `run` share one."""

    summed = False  # whether the gradients are those of the global batch already
    steps_on_shares = 0  # of a sampler's batches, outside every strategy

    def __init__(self, parameters: list[Variable], slots: Mapping[str, float]) -> None:
        self.steps = 0
        self.slots: dict[Variable, list[Array]] = {
            p: [filled(storage_of(p).backend, v, p.shape, p.dtype) for v in slots.values()]
            for p in parameters
        }
        self.arrange()

    def arrange(self) -> None:
        """Make an update for each dtype, over the arrays that the parameters and slots now have."""
        cluster = storage_of(next(iter(self.slots))).cluster
        assert cluster is not None
        self.cluster = cluster
        self.updates: list[Update] = []
        for dtype in (FLOAT32, FLOAT64):
            parameters = [parameter for parameter in self.slots if parameter.dtype == dtype]
            if parameters:
                slots = [self.slots[parameter] for parameter in parameters]
                self.updates.append(Update(parameters, slots, cluster))

    def renew_slots(self) -> None:
        """Replace the slots by private copies, on their parameters' device."""
        for parameter, slots in self.slots.items():
            slots[:] = [copy_of(move(slot, storage_of(parameter).backend)) for slot in slots]

    def __getstate__(self) -> tuple[int, Any]:
        return self.steps, self.slots

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.steps, self.slots = state
        self.arrange()


def _checked_norm(name: str, value: Any) -> float | None:
    return None if value is None else real(name, value, positive=True)


class Optimizer:
    """The base class of the optimizers. Their arguments are attributes, which every rank may set alike."""

    weight_decay = settable("weight_decay", real, "The weight decay.")
    max_grad_norm = settable(
        "max_grad_norm", _checked_norm, "The norm to which the gradient is clipped, or None.", "_max_norm"
    )
    _settings: tuple[str, ...] = ("weight_decay", "max_grad_norm")  # all but the learning rate
    _first_settings: Mapping[str, Any] = {}  # as it was made

    def __init__(
        self,
        parameters: Iterable[Variable],
        learning_rate: float,
        weight_decay: float,
        max_grad_norm: float | None,
        slots: Mapping[str, float],
    ) -> None:
        self._parameters = _checked_parameters(parameters)
        self.learning_rate = learning_rate
        self._weight_decay = real("weight_decay", weight_decay)
        self._max_norm = _checked_norm("max_grad_norm", max_grad_norm)
        self._first_settings = self._current_settings()
        self._slot_names = list(slots)
        self._state = created_once("an optimizer", lambda: _State(self._parameters, slots))

    @property
    def learning_rate(self) -> float:
        """The learning rate. Set it, on every rank, to follow a schedule."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learning_rate = real("learning_rate", value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and type(self).__module__ == "fastdist.nn":  # a subclass may use the name
            raise AttributeError(f"An optimizer's {name} cannot be set. {_FIXED[name]}")
        super().__setattr__(name, value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Sum each parameter's ``grad`` over all replicas, update it once, and clear it. A collective.

        `closure`, if given, is called first, to compute the gradients, and its result is returned.

        Examples
        --------
        >>> w = fd.Variable([1.0])
        >>> w.grad += 4
        >>> nn.SGD([w], 0.1).step()
        >>> w.numpy(), w.grad
        (array([0.6]), array([0.]))
        """
        if closure is not None and not callable(closure):
            raise TypeError(f"closure is a {type(closure).__name__}, but must be a function.")
        result = None if closure is None else closure()
        self._step(summed=False)
        return result

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Like `step`, with these arrays, in the parameters' order, in place of ``grad``.

        Across replicas they are taken as already summed, and so must be the same on every rank.

        Examples
        --------
        >>> w = fd.Variable([1.0])
        >>> nn.SGD([w], 0.1).apply_gradients([[4.0]])
        >>> w.numpy()
        array([0.6])
        """
        given = list(gradients) if isinstance(gradients, Iterable) else None
        if given is None or len(given) != len(self._parameters):
            found = f"is a {type(gradients).__name__}" if given is None else f"has {len(given)} arrays"
            raise ValueError(
                f"gradients {found}, but must be a list of {len(self._parameters)}, one per parameter."
            )
        arrays = [storage_of(p).checked(f"gradients[{i}]", given[i]) for i, p in enumerate(self._parameters)]
        replica = storage_of(self._parameters[0]).replica()
        for parameter, array in zip(self._parameters, arrays, strict=True):
            gradient = storage_of(parameter).gradient(0 if replica is None else replica.index)
            gradient.set(move(array, gradient.backend))
        self._step(summed=replica is None)

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, the learning rate and copies of the slots. It never communicates.

        Any other setting that has been changed since the optimizer was made is under ``settings``.

        Examples
        --------
        >>> nn.SGD([fd.Variable([1.0])], 0.1, momentum=0.9).state_dict()
        {'optimizer': 'SGD', 'steps': 0, 'learning_rate': 0.1, 'slots': {'0.momentum': array([0.])}}
        """
        state = {
            "optimizer": self._kind(),
            "steps": self._state.steps,
            "learning_rate": self._learning_rate,
            "slots": {
                name: backend_for(slot).to_host(slot).copy() for name, slot in self._named_slots().items()
            },
        }
        current = self._current_settings()
        changed = {
            name: current[name] for name, first in self._first_settings.items() if current[name] != first
        }
        return state | {"settings": changed} if changed else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, on this rank. If anything does not match, nothing is changed.

        Examples
        --------
        >>> w = fd.Variable([1.0])
        >>> optimizer = nn.Adam([w])
        >>> optimizer.load_state_dict(nn.Adam([w], 0.5).state_dict())
        >>> optimizer.learning_rate
        0.5
        """
        slots = self._named_slots()
        optional = ["settings"] if isinstance(state, Mapping) and "settings" in state else []
        check_keys("state", state, ["optimizer", "steps", "learning_rate", "slots", *optional])
        if state["optimizer"] != self._kind():
            raise ValueError(f"state is that of {state['optimizer']}, but this optimizer is {self._kind()}.")
        check_keys("state['slots']", state["slots"], slots)
        values = {name: matching_array(f"slot {name}", state["slots"][name], s) for name, s in slots.items()}
        steps, rate = integer("steps", state["steps"]), real("learning_rate", state["learning_rate"])
        settings = state.get("settings", {})
        check_keys("state['settings']", settings, [name for name in self._settings if name in settings])
        trial = copy.copy(self)
        for name, value in settings.items():
            setattr(trial, name, value)

        def load() -> None:
            self._state.steps = steps
            self._state.cluster.writes += 1
            self._state.renew_slots()  # other ranks may be reading the old ones
            for name, slot in self._named_slots().items():
                overwrite(slot, values[name])
            for update in self._state.updates:
                update.forget_arrays()

        self._once("load_state_dict", load)
        self._learning_rate = rate
        for name, value in settings.items():
            setattr(self, name, value)

    def _rule(self, step: int) -> OptimizerStep:
        """Return the kernel's coefficients for this step. The first step is number 1."""
        raise NotImplementedError

    def _kind(self) -> str:
        """Return the name of the built-in optimizer that this one is, or derives from."""
        return next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("fastdist."))

    def _named_slots(self) -> dict[str, Array]:
        return {
            f"{i}.{name}": slot
            for i, parameter in enumerate(self._parameters)
            for name, slot in zip(self._slot_names, self._state.slots[parameter], strict=True)
        }

    def _once(self, what: str, action: Callable[[], None]) -> None:
        storage_of(self._parameters[0]).replica()  # raises under another strategy
        once_per_rank(what, self._state, action)

    def _current_settings(self) -> dict[str, Any]:
        return dict(zip(self._settings, _settings_getter(self._settings)(self), strict=True))

    def _description(self) -> str:
        """Return what the ranks must agree on in a step, beside the parameters."""
        if self._state.cluster.comm.size == 1:
            return ""
        values = _settings_getter(self._settings)(self)
        return _describe(type(self).__name__, self.learning_rate, self._settings, values)

    def _step(self, summed: bool) -> None:
        state = self._state
        is_outside_strategies = state.cluster.strategy is DEFAULT
        if is_outside_strategies and state.steps == 0 and Shares.group is None and launch_size() > 1:
            warnings.warn(_OUTSIDE_STRATEGIES, stacklevel=3)
        self._once("optimizer.step", lambda: self._update(summed))
        if Shares.group is not None:
            if state.cluster.comm.size > 1 or not is_usable(Shares.group):
                Shares.group = None
            elif is_outside_strategies:
                _check_sharers_agree(Shares.group, state)

    def _update(self, summed: bool, average_rate: float = 0.0) -> None:
        state = self._state
        rule = self._rule(state.steps + 1)
        rule.average_rate = average_rate
        settings = self._description()
        if state.summed:  # by the trainer, so there is nothing to check
            totals = [update.summed_gradients(None) for update in state.updates]
        elif summed:
            totals = [update.summed_gradients(settings) for update in state.updates]
        else:
            totals = [update.sum_gradients(settings) for update in state.updates]
        if self._max_norm is not None:
            norm = math.sqrt(sum(map(_sum_of_squares, totals)))
            rule.gradient_scale = self._max_norm / max(norm, self._max_norm)
        for update, total in zip(state.updates, totals, strict=True):
            update.apply(rule, total)
        state.steps += 1


def _stored_name(setting: str) -> str:
    return "_max_norm" if setting == "max_grad_norm" else f"_{setting}"


@functools.cache
def _settings_getter(settings: tuple[str, ...]) -> Callable[[Optimizer], tuple[Any, ...]]:
    return operator.attrgetter(*map(_stored_name, settings))


@functools.lru_cache(maxsize=16)
def _describe(kind: str, learning_rate: float, names: tuple[str, ...], values: tuple[Any, ...]) -> str:
    settings = "".join(f", {name}={value}" for name, value in zip(names, values, strict=True) if value)
    return f"{kind}(learning_rate={learning_rate}{settings}) in "


def _check_sharers_agree(group: Group, state: _State) -> None:
    """Raise if ranks train apart on parts of the same batches. They may have summed the gradients by hand."""
    state.steps_on_shares += 1
    if state.steps_on_shares > 2 and state.steps_on_shares % STEPS_BETWEEN_COMPARISONS:
        return
    parameters = dict(enumerate(map(storage_of, state.slots)))
    if find_differing(group, parameters, "optimizer.step outside every strategy, on a sampler's shares"):
        Shares.group, state.steps_on_shares = None, 0
        raise CollectiveError(f"A sampler gives each rank only a part of each batch. {_OUTSIDE_STRATEGIES}")


def settings_of(optimizer: Optimizer) -> tuple[list[Variable], dict[str, Any]]:
    """Return an optimizer's parameters, and what ranks that train together must agree on."""
    rule = optimizer._rule(optimizer._state.steps + 1)
    settings = {"optimizer": optimizer._kind().lower(), "weight_decay": optimizer._weight_decay}
    return optimizer._parameters, settings | {"rule": f"{rule}, max_grad_norm={optimizer._max_norm}"}


def relocate(optimizer: Optimizer) -> None:
    """Give an optimizer private slots beside its parameters, which have moved to another cluster."""
    optimizer._state.renew_slots()
    optimizer._state.arrange()


def trainers_step(
    optimizer: Optimizer, averages: dict[Variable, Storage], sums: Sums
) -> Callable[[float, float], None]:
    """Return the function by which `fit` takes an optimizer step. Both it and this call are collectives.

    The function serves a rank's only replica, until `relocate`. It also moves the averages that this call
    takes out of the dict. Its arguments are a factor on the learning rate, and the rate of those averages.
    """
    state = optimizer._state
    is_ours = type(optimizer).step is Optimizer.step and "step" not in vars(optimizer)
    needs_whole_gradient = optimizer._max_norm is not None
    can_divide = is_ours and not needs_whole_gradient and state.cluster.home is CPU
    all_can_divide = all(gather_json(sums.group, can_divide))
    if is_ours:
        for update in state.updates:
            update.follow(averages)
            if all_can_divide:
                update.divide(sums)

    def step(rate_factor: float, average_rate: float) -> None:
        rate = optimizer._learning_rate
        vars(optimizer)["_learning_rate"] = rate * rate_factor
        try:
            if is_ours:
                optimizer._update(False, average_rate)
            else:
                _users_step(optimizer)
        finally:
            vars(optimizer)["_learning_rate"] = rate

    return step


def _users_step(optimizer: Optimizer) -> None:
    """Call a step of the user's as one process would: with whole gradients, and outside the replica."""
    state = optimizer._state
    gradients = [gradient for update in state.updates for gradient in update.buffers[0].gradients]
    exposed = [gradient.exposed for gradient in gradients]
    for update in state.updates:
        update.sum_gradients(optimizer._description())
    state.summed = True
    try:
        with entered(Frame(state.cluster, busy_in="optimizer.step")), state.cluster.home.activate():
            optimizer.step()
    finally:
        state.summed = False
        for gradient, was_exposed in zip(gradients, exposed, strict=True):
            gradient.exposed = was_exposed


def _sum_of_squares(flat: Array) -> float:
    """Add up the squares through the moments, which unlike BLAS do not depend on the rank's threads.

    With an epsilon, squares that underflow count as zero.
    """
    backend = backend_for(flat)
    statistics = backend.forward(Operands((flat.size, 1, 1), flat, epsilon=1.0), None, None)
    mean, variance, count = backend.to_host(statistics.packed)[:, 0]
    return float(count * (variance + mean * mean))


def _checked_parameters(parameters: Any) -> list[Variable]:
    items = list(parameters) if isinstance(parameters, Iterable) else []
    if not items or not all(isinstance(item, Variable) for item in items):
        raise TypeError(
            f"parameters is a {type(parameters).__name__}, but must be a non-empty list of Variables, "
            "such as model.parameters()."
        )
    if len(set(items)) < len(items):
        raise ValueError("parameters lists a variable twice. List each once.")
    for i, item in enumerate(items):
        storage = storage_of(item)
        if not item.trainable or storage.on_read or item.dtype not in (FLOAT32, FLOAT64):
            raise ValueError(
                f"parameters[{i}], {item.name!r}, must be trainable, 'on_write', and float32 or float64."
            )
        storage.replica()  # raises under another strategy
        first = storage_of(items[0]).cluster
        if first is None or storage.cluster is None:
            raise TypeError(f"parameters[{i}], {item.name!r}, is an average, which has no gradient.")
        storage.require_owner(first)
    return items
