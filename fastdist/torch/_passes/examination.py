"""Finding out how a module treats its examples, by comparing a few of them together with the same few apart.

An examination leaves no trace on the module or on the generators, and does not communicate.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._model.errors import SettingError, explained
from fastdist.torch._passes import axes, generators, gradients, losses, steps
from fastdist.torch._passes.axes import Axis, Lost
from fastdist.torch._passes.functions import is_drawing
from fastdist.torch._passes.module_call import GlobalBatch, ModuleCall
from fastdist.torch._passes.outcomes import (
    CallOutcome,
    differing_changes,
    direction,
    gradients_agree,
    have_same_outputs,
    matches_parts,
    sample,
    sketch,
    tolerance_of,
)
from fastdist.torch._passes.probe import is_close
from fastdist.torch._passes.shares import share_of
from fastdist.torch._passes.sites import Pattern, Site
from fastdist.torch._passes.snapshot import ALL_VALUES
from fastdist.torch._passes.tracker import Tracker
from fastdist.torch._passes.watcher import PassContext, Rehearsal, Watcher, spans_batch

_LOSS_VALUES = 1 << 16  # the largest tensor in which a loss is seen to keep state
_BOOLS = {"True": True, "False": False}


class BatchSizeError(Exception):
    """The module fails on the examples that it was given. Its cause is the module's own error."""


class Specimen(NamedTuple):
    """What an examination runs: two parts of a batch, with the step's random key and trained parameters."""

    batch: GlobalBatch
    parts: tuple[slice, slice]
    key: generators.Key
    parameters: dict[str, Tensor]


def examine(context: PassContext, specimen: Specimen) -> dict[Site, bool]:
    """Add what the module does with two parts of a batch to its plan. The context's snapshot is eager.

    Return which way the two parts together went at each of the module's branches on values.
    """
    examination = _Examination(replace(context, rehearsal=Rehearsal()), specimen)
    parameters = list(specimen.parameters.values())
    with generators.kept(), gradients.hooks_hidden(parameters):
        try:
            examination.examine()
            return examination.answers
        finally:
            context.snapshot.restore()
            gradients.take_gradients(parameters)


class _Examination:
    """Runs a specimen's two parts together (`whole`) and apart (`first`, `second`), and fills in the plan."""

    def __init__(self, context: PassContext, specimen: Specimen) -> None:
        self._context = context
        self._plan = context.plan
        self._snapshot = context.snapshot
        self._batch = specimen.batch
        self._first, self._second = specimen.parts
        self._key = specimen.key
        self._parameters = specimen.parameters
        self._trains = torch.is_grad_enabled()
        self.answers: dict[Site, bool] = {}

    def examine(self) -> None:
        plan = self._plan
        whole = self._run_together()
        first, second = self._run_apart(has_convolved=whole.has_convolved)
        output_axes = self._learn(whole, first, second)
        state = self._dependent_state(first, second) if plan.reproducible else None
        draws = self._draws_apart(whole, first)
        is_independent = matches_parts(whole, first, second, output_axes, strictly=False)

        if not is_independent and whole.has_convolved and self._depends_on_layout(first):
            plan.channels_last = False
            self.examine()
            return
        seeds_apart = whole.generators[1] != first.generators[1]
        if not plan.reproducible:
            plan.seeds_apart |= seeds_apart
            return

        lost = self._track(first, output_axes, compares=not draws and not self._mistook_a_draw(first))
        is_suspect = lost is not None and lost.mixes
        if draws:
            is_independent = self._ignores_others(whole, output_axes, strictly=is_suspect)
        elif is_independent and is_suspect:
            is_independent = matches_parts(whole, first, second, output_axes, strictly=True)

        if state is not None:
            plan.mixing = plan.mixing or f"{state} depends on which examples of a batch the network has seen"
        elif not is_independent:
            cause = lost.cause if lost else first.seen.last_escape or self._likely_cause()
            plan.mixing = plan.mixing or f"an example's result depends on the rest of its batch: {cause}"
        elif lost is not None:
            plan.rounding = plan.rounding or lost.cause
            plan.is_suspect |= is_suspect
        plan.seeds_apart |= seeds_apart  # only now, since the runs that are compared need the same draws
        plan.branches = _branches(whole, first, second) | plan.branches

    def _run_together(self) -> CallOutcome:
        """Run both parts as one batch, whose batch-norm statistics the later runs reuse."""
        rehearsal = self._context.rehearsal
        assert rehearsal is not None
        # The whole lies in memory as under torch, so that the comparison also tries our layouts.
        whole = self._run([self._first, self._second], channels_last=False)
        rehearsal.is_first = False
        self.answers = {site: _BOOLS[value] for site, value in whole.seen.escaped if value in _BOOLS}
        return whole

    def _run_apart(self, *, has_convolved: bool) -> tuple[CallOutcome, CallOutcome]:
        """Run each part by itself, in torch's layout if ours fails. The first part runs last."""
        try:
            second = self._run([self._second])
            return self._run([self._first], with_loss=True), second
        except BatchSizeError:
            if not (self._plan.channels_last and has_convolved):
                raise
        self._plan.channels_last = False
        return self._run_apart(has_convolved=has_convolved)

    def _depends_on_layout(self, first: CallOutcome) -> bool:
        """Return whether putting the channels last has changed the first part's outputs."""
        if not self._plan.channels_last:
            return False
        return not have_same_outputs(first, self._run([self._first], channels_last=False))

    def _run(
        self,
        rows: list[slice],
        *,
        channels_last: bool | None = None,
        with_loss: bool = False,
        anew: bool = True,
    ) -> CallOutcome:
        """Call the module on some rows of the batch. Unless `anew`, it starts as the last run left it."""
        if anew:
            self._snapshot.restore()
        examples = sum(part.stop - part.start for part in rows)
        wanted = self._plan.channels_last if channels_last is None else channels_last
        mode = Watcher(replace(self._context, channels_last=wanted), share_of(examples, 1, 0, 1))
        inputs = pytree.tree_map(_concatenated, *map(self._batch.inputs, rows))
        try:
            call = ModuleCall(mode, inputs, self._key)
        except (SettingError, DataError, MemoryError):
            raise
        except Exception as error:
            raise BatchSizeError from error
        states = generators.fingerprints()

        shapes = [tensor.shape for tensor in call.tensors]
        outputs = [sketch(tensor, examples) for tensor in call.tensors]
        if self._plan.output_bytes is None:
            total_bytes = sum(tensor.numel() * tensor.itemsize for tensor in call.tensors)
            self._plan.output_bytes = total_bytes // examples
        if with_loss and self._trains:
            self._try_loss(call, rows[0])
        if self._plan.activation_bytes is None:
            self._plan.activation_bytes = mode.seen.activation_bytes // examples
        found = self._gradients(call) if self._trains else []
        changes = {(id(change.container), change.key): change for change in self._snapshot.changes()}
        return CallOutcome(
            examples, mode.seen, shapes, outputs, found, changes, states, mode.has_convolved, mode.is_half
        )

    def _gradients(self, call: ModuleCall) -> list[Tensor | None]:
        """Return a sample of each parameter's gradient, for a loss that is a sum over the examples."""
        upstream = [
            (tensor, direction(tensor)) for tensor in call.tensors if tensor.requires_grad and tensor.ndim
        ]
        call.drop_outputs()
        with explained("The network cannot be differentiated"):
            call.backward(upstream)
            if isinstance(call.mode, Tracker):
                self._complete(call, call.mode)
        found = gradients.take_gradients(list(self._parameters.values()))
        for name, gradient in zip(self._parameters, found, strict=True):
            gradients.refuse_sparse(name, gradient)
        return [None if gradient is None else sample(gradient.flatten()) for gradient in found]

    def _complete(self, call: ModuleCall, tracker: Tracker) -> None:
        """Finish a tracked backward pass, whose graph is cut at the tensors that the examples share."""
        steps.check_gradients(tracker, list(self._parameters.values()))
        partial, complete = tracker.shared.terms()
        if tracker.lost is None and all(terms[0] is None or not terms[0].is_sparse for _, terms in partial):
            totals = gradients.sum_gradients(partial, call.share, ALONE, in_order=True)
            summed = [(tensor, total) for (tensor, _), total in zip(partial, totals, strict=True)]
            call.backward(gradients.hand_over([*summed, *complete]))

    def _try_loss(self, call: ModuleCall, rows: slice) -> None:
        """Check the loss, and find out whether it can be given a part of a batch at a time."""
        batch, plan = self._batch, self._plan
        y = batch.targets(rows)
        before = self._snapshot.anew(eager_values=_LOSS_VALUES)
        shapes = [tuple(tensor.shape) for tensor in call.tensors]
        shown = shapes[0] if len(shapes) == 1 else shapes
        with explained(f"loss cannot compare outputs of shape {shown} with y"):
            generators.seed((*self._key, "loss"))
            result = batch.loss(call.outputs([tensor.clone() for tensor in call.tensors]), y, rows)
            total, weight = losses.as_sum(result)
        plan.reached = _parameters_reached(total)
        if not total.requires_grad:
            raise SettingError(
                "The loss depends on none of the parameters that are to be trained. Look for a detach()."
            )
        has_state = any(isinstance(change.value, Tensor) for change in before.changes())
        if losses.is_scalar(result) or has_state:
            plan.loss_by_parts = False
        total = total.detach()
        del result  # with its graph
        has_rows = not call.tensors or call.tensors[0].shape[:1] == (call.share.size,)
        if plan.loss_by_parts and has_rows:
            self._compare_loss_with_halves(call, rows, total, weight)

    def _compare_loss_with_halves(self, call: ModuleCall, rows: slice, total: Tensor, weight: float) -> None:
        """Keep `loss_by_parts` only if the losses of two halves of the rows add up to that of the whole."""
        batch, plan = self._batch, self._plan
        sums = []
        middle = rows.start + call.share.size // 2
        for part in slice(rows.start, middle), slice(middle, rows.stop):
            own = slice(part.start - rows.start, part.stop - rows.start)
            tensors = [x[own] if x.shape[:1] == (call.share.size,) else x for x in call.tensors]
            try:
                with torch.no_grad():
                    sums.append(losses.as_sum(batch.loss(call.outputs(tensors), batch.targets(part), part)))
            except Exception:  # it reads more than the outputs, or cannot take so few examples
                return
        weights_agree = np.isclose(sum(own for _, own in sums), weight)
        plan.loss_by_parts = bool(weights_agree) and is_close(total, sums[0][0] + sums[1][0])

    def _learn(self, whole: CallOutcome, first: CallOutcome, second: CallOutcome) -> list[Axis | None] | None:
        """Learn the sites, and what follows the batch's size. Return the outputs' axes, if they have any."""
        plan, runs = self._plan, (whole, first, second)
        for run in runs:
            plan.sites |= run.seen.new_sites
        for chain in dict.fromkeys(chain for run in runs for chain in run.seen.numbers):
            having = [run for run in runs if chain in run.seen.numbers]
            if len({run.examples for run in having}) < 2:
                continue
            for numbers in zip(*(run.seen.numbers[chain] for run in having), strict=False):
                pattern = Pattern.between(
                    [(run.examples, own) for run, own in zip(having, numbers, strict=True)]
                )
                plan.patterns.add(chain, pattern)
                if chain[0] == "batch_norm" and spans_batch(pattern) and self._trains:
                    plan.by_grains = False

        ndims = tuple(map(len, first.shapes))
        if any(tuple(map(len, run.shapes)) != ndims for run in runs):
            return None
        output_axes: list[Axis | None] = []
        for shapes in zip(*(run.shapes for run in runs), strict=True):
            pattern = Pattern.between(
                [(run.examples, shape) for run, shape in zip(runs, shapes, strict=True)]
            )
            output_axes.append(Axis(pattern.proportional[0]) if pattern.proportional else None)
        if self._trains:
            plan.output_axes[ndims] = output_axes
        return output_axes

    def _draws_apart(self, whole: CallOutcome, first: CallOutcome) -> bool:
        """Return whether the module draws for each example in a way that the rehearsal does not turn off."""
        plan = self._plan
        own = [key for key, change in whole.changes.items() if change.is_generator]
        own_differ = any(
            key not in first.changes or first.changes[key].value != whole.changes[key].value for key in own
        )
        if whole.generators[1] != first.generators[1]:
            plan.rounding = (
                plan.rounding or "the network draws for each example from NumPy's or Python's generator"
            )
        if own_differ and plan.reproducible:
            plan.rounding = plan.rounding or "the network draws for each example from a generator of its own"
        return own_differ or whole.generators != first.generators or whole.seen.has_drawn_apart

    def _mistook_a_draw(self, run: CallOutcome) -> bool:
        """Return whether a run took a new draw for the whole batch to be one for each example."""
        for chain, assumed in run.seen.new_chains.items():
            learnt = self._plan.patterns.find(chain, assumed.numbers, run.examples)
            if is_drawing(str(chain[0])) and assumed.varying and learnt is not None and not learnt.varying:
                return True
        return False

    def _dependent_state(self, first: CallOutcome, second: CallOutcome) -> str | None:
        """Return the name of any state that depends on the examples seen. Call it just after `first` ran."""
        plan, differing = self._plan, differing_changes(first.changes, second.changes)
        if first.changes and plan.by_grains and self._trains and not differing:
            # A cache is filled once, and does no harm. Anything else changes again.
            between = self._snapshot.anew(eager_values=ALL_VALUES)
            self._run([self._first], anew=False)
            plan.by_grains = not between.has_changed()
        if not differing:
            return None
        if self._trains:
            plan.by_grains = False
        names = {key: self._snapshot.name_of(change) for key, change in differing.items()}
        for key, change in differing.items():
            if self._snapshot.is_in_state_dict(change):
                return names[key]

        after_itself = self._run([self._first], anew=False)
        self._run([self._second])
        after_other = self._run([self._first], anew=False)
        for key, change in differing_changes(after_itself.changes, after_other.changes).items():
            if not isinstance(change.container, list) and not change.is_generator:  # a log is no state
                return names.get(key) or self._snapshot.name_of(change)
        has_own_generator = any(change.is_generator for change in differing.values())
        if not has_own_generator and not have_same_outputs(after_itself, after_other):
            return next(iter(names.values()))
        paths = [self._snapshot.path_of(change) for change in differing.values()]
        plan.leftovers |= {path for path in paths if path}
        return None

    def _track(
        self, expected: CallOutcome, output_axes: list[Axis | None] | None, *, compares: bool
    ) -> Lost | None:
        """Follow the first part's examples through the module, and return where that fails."""
        plan, examples = self._plan, expected.examples
        self._snapshot.restore()
        share = share_of(examples, min(2, examples // 2), 0, 1)
        tracker = steps.tracker_for(replace(self._context, channels_last=plan.channels_last), share, ALONE)
        try:
            call = ModuleCall(tracker, self._batch.inputs(self._first), self._key)
            outputs = [sketch(tensor, examples) for tensor in call.tensors]
            if output_axes is not None and len(output_axes) == len(call.tensors):
                self._check_axes(call, tracker, output_axes)
            if self._trains:
                self._track_loss(call, tracker)
            found = self._gradients(call) if self._trains else []
        except MemoryError:
            raise
        except Exception as error:
            cause = (
                f"the network fails if its functions are run grain by grain ({type(error).__name__}: {error})"
            )
            return tracker.lost or Lost(cause, mixes=False)
        plan.sites |= tracker.seen.new_sites
        plan.has_backward_code |= tracker.has_backward_code

        if tracker.lost is None and compares:
            run = replace(expected, outputs=outputs, gradients=found)
            if not (have_same_outputs(expected, run) and gradients_agree(expected, [run])):
                return Lost(
                    "the network gives other results if its functions are run grain by grain", mixes=False
                )
        return tracker.lost

    def _check_axes(self, call: ModuleCall, tracker: Tracker, output_axes: list[Axis | None]) -> None:
        """Check that the tracker has followed the examples to the outputs, and take their axes from it."""
        steps.check_outputs(call, output_axes)
        for place, tensor in enumerate(call.tensors):
            tag = tracker.tag_of(tensor)
            if isinstance(tag, Axis):  # which also knows what is folded in
                output_axes[place] = Axis(tag.index, tag.outer)

    def _track_loss(self, call: ModuleCall, tracker: Tracker) -> None:
        """Find out whether the loss reads more of the examples than the outputs."""
        plan, lost_before = self._plan, tracker.lost
        loss = losses.TrackedLoss(call, _BatchTail(self._batch, self._first.start), ALONE)
        loss.of_whole_batch()
        if not loss.reads_beside:
            return
        plan.by_grains = plan.loss_by_parts = False
        lost = lost_before or tracker.lost
        if lost is not None or plan.on_gpu:  # each rank's loss would read only its own examples
            cause = "the ranks' GPUs share only the outputs" if lost is None else lost.cause
            plan.mixing = plan.mixing or f"the loss reads more of the batch than the outputs, and {cause}"

    def _ignores_others(
        self, whole: CallOutcome, output_axes: list[Axis | None] | None, *, strictly: bool
    ) -> bool:
        """Return whether the first part's outputs stay the same beside other examples and equal draws."""
        count = self._second.stop - self._second.start
        start = min(self._first.start, len(self._batch) - count)
        other = self._run([self._first, slice(start, start + count)], channels_last=False)
        if output_axes is None or other.shapes != whole.shapes:
            return False
        for axis, before, after in zip(output_axes, whole.outputs, other.outputs, strict=True):
            if axis is not None:
                before = axes.examples_first(before, axis, whole.examples)[:-count]
                after = axes.examples_first(after, axis, whole.examples)[:-count]
            if not is_close(before, after, tolerance_of(whole, before, strictly)):
                return False
        return True

    def _likely_cause(self) -> str:
        """Name what may mix examples, where no function was seen to."""
        for path, layer in self._context.module.named_modules():
            if layer._backward_hooks or layer._backward_pre_hooks:
                return f"a backward hook of the layer {path!r} may combine their gradients"
        if self._plan.has_backward_code:
            return "a tensor's hook or an autograd function may combine their gradients"
        return "the network may use the batch's size, or an example's place in it"


@dataclass(frozen=True)
class _BatchTail:
    """The rows of a batch from `start` on."""

    batch: GlobalBatch
    start: int

    def __len__(self) -> int:
        return len(self.batch) - self.start

    def inputs(self, rows: slice) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.batch.inputs(self._shifted(rows))

    def targets(self, rows: slice) -> Any:
        return self.batch.targets(self._shifted(rows))

    def loss(self, outputs: Any, y: Any, rows: slice) -> Any:
        return self.batch.loss(outputs, y, self._shifted(rows))

    def _shifted(self, rows: slice) -> slice:
        return slice(rows.start + self.start, rows.stop + self.start)


def _branches(whole: CallOutcome, first: CallOutcome, second: CallOutcome) -> dict[Site, bool | None]:
    """Return the sites at which two parts read different values, with the whole's answer if it is a bool."""
    found: dict[Site, bool | None] = {}
    traces = zip(whole.seen.escaped, first.seen.escaped, second.seen.escaped, strict=False)
    for (site, together), (first_site, first_value), (second_site, second_value) in traces:
        if first_site != site or second_site != site:
            break  # they have gone different ways
        if first_value != second_value:
            found.setdefault(site, _BOOLS.get(together))
    return found


def _parameters_reached(loss: Tensor) -> set[Tensor]:
    """Return the leaves of a loss's graph."""
    found, seen = set(), set()
    nodes = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.add(node.variable)
    return found


def _concatenated(*parts: Any) -> Any:
    return torch.cat(parts) if len(parts) > 1 and isinstance(parts[0], Tensor) else parts[0]
