"""A module's passes over global batches: choosing how to run them, and running them again when in doubt."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist._comm import ALONE, Group, launcher
from fastdist._model.errors import SettingError, explained
from fastdist._util.threads import get_num_threads, limited_to
from fastdist._util.wording import counted, setting
from fastdist.torch._module import SyncBatchNorm
from fastdist.torch._passes import generators, gpu, gradients, steps
from fastdist.torch._passes.accumulation import by_grains
from fastdist.torch._passes.attempt import Attempt, Doubt
from fastdist.torch._passes.examination import BatchSizeError, Specimen, examine
from fastdist.torch._passes.kernels import OnKernels
from fastdist.torch._passes.module_call import GlobalBatch
from fastdist.torch._passes.plan import Plan
from fastdist.torch._passes.shares import count_grains, grain_rows
from fastdist.torch._passes.sites import Site
from fastdist.torch._passes.snapshot import ALL_VALUES, Snapshot
from fastdist.torch._passes.watcher import PassContext
from fastdist.torch._state import layers_of, members_of

_Result = TypeVar("_Result")

EXAMINED = 5  # the number of examples in a first check
_FIRST_PARTS = slice(0, 3), slice(3, EXAMINED)
_MOST_ATTEMPTS = 200  # at one pass. Each settles a doubt, so few are ever needed
_ANOTHER_SIZE = "the network cannot take a batch of another size"


class ModuleRunner:
    """Runs the user's own module, on the calling thread. It sets torch's number of threads until `close`.

    `loss` is what a batch's loss calls, whose state counts as the module's. `say` reports a change of plan.
    """

    def __init__(
        self,
        module: nn.Module,
        group: Group,
        *,
        seed: int,
        reproducible: bool,
        on_gpu: bool = False,
        loss: Any = None,
        say: Callable[[str], None] = print,
    ) -> None:
        # One GPU has the whole batch and no bits to hold, so there is nothing to check.
        self.plan = Plan(reproducible and not (on_gpu and group.size == 1), on_gpu)
        self._module = module
        self._group = group
        self._seed = seed
        self._loss = loss
        self._say = say
        self._snapshot = Snapshot(module, loss)  # of the latest pass's start
        # A GPU's step is bound by the host's time, which a mode would double. One rank has no need of a mode,
        # but for batch norms that would look for a group by themselves.
        synchronizes = any(isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm) for layer in module.modules())
        self._runs_unwatched = on_gpu and group.size == 1 and not synchronizes
        self._users_threads = torch.get_num_threads()
        # Under an MPI launcher, torch gives itself one thread whatever the number of ranks.
        is_users_choice = launcher.under_torchrun() or launcher.local_rank() is None
        self._cores = min(self._users_threads, get_num_threads()) if is_users_choice else get_num_threads()

    def close(self) -> None:
        torch.set_num_threads(self._users_threads)

    def give_shapes(self, sample: GlobalBatch) -> None:
        """Run a module that has lazy layers once, from which they take their shapes."""
        if any(map(nn.parameter.is_lazy, [*self._module.parameters(), *self._module.buffers()])):
            modes = {layer: layer.training for layer in self._module.modules()}
            args, kwargs = sample.inputs(slice(0, len(sample)))
            with self._restoring(), torch.no_grad(), generators.kept():
                for layer in modes:
                    layer.training = False
                try:
                    with explained("The network cannot take the examples"):
                        self._module(*args, **kwargs)
                finally:
                    for layer, mode in modes.items():
                        layer.training = mode

    def check(
        self, sample: GlobalBatch, first_batch: Callable[[], GlobalBatch], trained: Iterable[Tensor] = ()
    ) -> None:
        """Decide how to run the module, from a batch of `EXAMINED` examples. It does not communicate.

        Only a module that cannot take those is tried on the `first_batch` of the run.
        """
        key, parameters = (self._seed, "training", 0), self._parameters(trained)
        with self._running(Snapshot(self._module, self._loss)), torch.enable_grad():
            try:
                self._examine(Specimen(sample, _FIRST_PARTS, key, parameters))
            except BatchSizeError as error:
                self.plan.mixing = f"{_ANOTHER_SIZE} ({type(error.__cause__).__name__}: {error.__cause__})"
                self.plan.channels_last = False
                self._try_whole(first_batch(), key, parameters)
        self._refuse_mixing()

    def resume(self, decisions: dict[str, Any] | None) -> None:
        """Continue with the plan that a run had reached, if it has saved one."""
        if decisions is not None:
            self.plan.load_state_dict(decisions)
            self._refuse_mixing()

    def differentiate(self, batch: GlobalBatch, step: int, trained: Iterable[Tensor] = ()) -> float:
        """Return the batch's loss, and leave its whole gradients with the parameters. A collective.

        The parameters are the module's, and any others that are `trained`.
        """
        key = self._seed, "training", step
        if self._runs_unwatched and len(batch) > 1:  # torch's batch norm refuses a single value
            return steps.unwatched(self._module, batch, key, list(trained))
        parameters = self._parameters(trained)
        listed = list(parameters.values())

        def work(attempt: Attempt, has_hooks: bool) -> float:
            gradients.take_gradients(listed)
            with gradients.hooks_hidden(listed):
                take_step = self._way(attempt, has_hooks)
                loss, found, call = take_step(attempt)
            call.backward(gradients.hand_over(found))
            return loss

        with torch.enable_grad():
            if self._is_check_due(step) and len(batch) >= EXAMINED:
                self._examine_again(Specimen(batch, _FIRST_PARTS, key, parameters))
            return self._until_sure(work, batch, key, parameters)

    @contextlib.contextmanager
    def measured(self, batches: Callable[[], Iterable[GlobalBatch]]) -> Iterator[None]:
        """Give the batch norms that train the statistics of some batches, for a block. A collective."""
        norms: list[Any] = [layer for layer in self._module.modules() if _trains_statistics(layer)]
        if self._needs_its_batch_size():  # it keeps the moving statistics
            norms = []
        buffers = [
            buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None
        ]
        before = [buffer.clone() for buffer in buffers]
        try:
            if norms:
                with self._restoring(), torch.no_grad():
                    self._measure(norms, batches())
                    found = [buffer.clone() for buffer in buffers]
                torch._foreach_copy_(buffers, found)
            yield
        finally:
            if norms:
                torch._foreach_copy_(buffers, before)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Callable[..., Any]]:
        """Put the module in eval() for a block, and yield a function that calls it. This leaves no trace.

        A call's bits do not depend on how many came before it, which differs between the ranks.
        """
        with self._restoring() as snapshot, self._running(snapshot), generators.kept(), torch.no_grad():
            self._module.eval()

            def call(*args: Any, **kwargs: Any) -> Any:
                counters.restore()
                with OnKernels():
                    return self._module(*args, **kwargs)

            counters = Snapshot(self._module, eager_values=1)
            yield call

    def notes(self, batch_size: int) -> Iterator[str]:
        """Yield the log's lines on how the module is run."""
        yield self._promise()
        if self._holds_bits():
            output_bytes = (self.plan.output_bytes or 0) if self.plan.by_grains else 0
            ranks = counted(count_grains(batch_size, output_bytes), "rank")
            flag = setting("reproducible", False)
            yield f"With the same bits, a batch keeps up to {ranks} busy ({flag} has no limit)"

    def _promise(self) -> str:
        """Return the log's sentence on whether the module's results depend on the number of ranks."""
        plan = self.plan
        if plan.on_gpu and self._group.size == 1:
            return "The module runs on whole batches, on one GPU"
        if not plan.reproducible:
            return (
                "The module runs on one share of each batch on each rank, so its bits depend on their number"
            )
        if plan.mixing:
            return f"The module runs on whole batches, and so only on one rank, because {plan.mixing}"
        if self._holds_bits():
            return "The module treats each example by itself, and has the same bits on any number of ranks"
        cause = "it runs on a GPU" if plan.on_gpu else plan.rounding
        return f"The module's results on different numbers of ranks agree only to rounding: {cause}"

    def _holds_bits(self) -> bool:
        return self.plan.holds_bits(has_hooks=_has_hooks(self._module.modules()))

    def _needs_its_batch_size(self) -> bool:
        return (self.plan.mixing or "").startswith(_ANOTHER_SIZE)

    def _refuse_mixing(self) -> None:
        if self.plan.mixing and self.plan.reproducible and self._group.size > 1:
            raise SettingError(
                f"The network needs the whole batch, which {self._group.size} ranks would divide: "
                f"{self.plan.mixing}. Train it on one rank, or pass {setting('reproducible', False)} to "
                "let each rank see only its own share of a batch."
            )

    def _parameters(self, trained: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return the parameters that need gradients, by name: the module's, and the others of `trained`."""
        found = members_of(layers_of(self._module), "_parameters")
        own = set(map(id, found.values()))
        found |= {
            f"the optimizer's parameter {place}": p for place, p in enumerate(trained) if id(p) not in own
        }
        return {name: parameter for name, parameter in found.items() if parameter.requires_grad}

    @contextlib.contextmanager
    def _running(self, snapshot: Snapshot) -> Iterator[bool]:
        """Set the threads for a block, and yield whether the module has hooks."""
        has_hooks = _has_hooks(snapshot.layers)
        threads = 1 if self.plan.holds_bits(has_hooks=has_hooks) else self._cores
        if torch.get_num_threads() != threads:  # which clears oneDNN's caches, so it stays for the next pass
            torch.set_num_threads(threads)
        with limited_to(self._cores), _uncompiled():
            yield has_hooks

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[Snapshot]:
        """Undo, after a block, whatever that block has changed in the module and the loss."""
        snapshot = Snapshot(self._module, self._loss, eager_values=ALL_VALUES)
        try:
            yield snapshot
        finally:
            snapshot.restore()

    def _way(self, attempt: Attempt, has_hooks: bool) -> Callable[[Attempt], Any]:
        """Return the kind of step that suits this attempt."""
        if not (attempt.has_doubts and self.plan.holds_bits(has_hooks=has_hooks)):
            return steps.plain
        weight_bytes = sum(parameter.nbytes for parameter in attempt.parameters.values())
        accumulates = self.plan.accumulates(len(attempt.batch), weight_bytes, has_hooks=has_hooks)
        return by_grains if accumulates else steps.tracked

    def _until_sure(
        self,
        work: Callable[[Attempt, bool], _Result],
        batch: GlobalBatch,
        key: generators.Key,
        parameters: dict[str, Tensor],
    ) -> _Result:
        """Return the result of the first attempt in which the module does nothing that is unexamined."""
        is_divisible = count_grains(len(batch)) > 1  # otherwise every rank runs all of it
        for _ in range(_MOST_ATTEMPTS):
            snapshot = self._snapshot = self._snapshot.renewed()
            with self._running(snapshot) as has_hooks, generators.kept():
                in_grains = self.plan.holds_bits(has_hooks=has_hooks)
                context = PassContext(self._module, self.plan, snapshot, in_grains, self.plan.channels_last)
                group = self._group if is_divisible else ALONE
                attempt = Attempt(context, batch, group, key, parameters, has_doubts=is_divisible)
                try:
                    return work(attempt, has_hooks)
                except Doubt as raised:
                    doubt = raised.with_traceback(None)  # which holds the attempt's activations
            snapshot.restore()
            gradients.take_gradients(list(parameters.values()))
            self._examine_again(Specimen(batch, _parts_of(doubt.rows, len(batch)), key, parameters), doubt)
        raise SettingError(
            f"The network ran new code in each of {_MOST_ATTEMPTS} attempts at one step. Let its forward "
            "take the same path for the same examples, and draw only from the global generators."
        )

    def _is_check_due(self, step: int) -> bool:
        """Return whether to examine the module again before this step.

        Where the examples cannot be followed, a weight or a factor that was zero may start to mix them.
        """
        plan = self.plan
        if not plan.reproducible or plan.mixing or not plan.rounding:
            return False
        if self._group.size == 1 and not self._holds_bits():  # it has the whole batch
            return False
        return plan.is_suspect or (step > 0 and (step.bit_count() == 1 or step % 64 == 0))

    def _examine(self, specimen: Specimen) -> dict[Site, bool]:
        snapshot = Snapshot(self._module, self._loss, eager_values=ALL_VALUES)
        context = PassContext(self._module, self.plan, snapshot, in_grains=self.plan.reproducible)
        with gpu.examining() if self.plan.on_gpu else contextlib.nullcontext():
            return examine(context, specimen)

    def _examine_again(self, specimen: Specimen, doubt: Doubt | None = None) -> None:
        """Examine the module during a run, settle the doubt that led here, and report a changed promise."""
        plan = self.plan
        former_promise = self._promise()
        answers: dict[Site, bool] = {}
        if not self._needs_its_batch_size():
            with self._running(Snapshot(self._module, self._loss)):
                try:
                    answers = self._examine(specimen)
                except BatchSizeError as error:
                    plan.mixing = plan.mixing or f"{_ANOTHER_SIZE} ({error.__cause__})"
                    plan.channels_last = False
        if doubt is not None:
            _settle(plan, doubt, answers)
        self._refuse_mixing()
        promise = self._promise()
        if promise != former_promise and self._group.rank == 0:
            step = specimen.key[-1]
            self._say(f"From step {step}: {promise}" if torch.is_grad_enabled() else promise)

    def _try_whole(self, batch: GlobalBatch, key: generators.Key, parameters: dict[str, Tensor]) -> None:
        """Take a step on a whole batch, without its update, and undo it."""
        listed = list(parameters.values())
        self.plan.loss_by_parts = False
        try:
            with (
                self._restoring() as snapshot,
                explained("The network cannot take a training batch"),
                generators.kept(),
                gradients.hooks_hidden(listed),
            ):
                context = PassContext(self._module, self.plan, snapshot)
                steps.plain(Attempt(context, batch, ALONE, key, parameters, has_doubts=False))
        finally:
            gradients.take_gradients(listed)

    def _measure(self, norms: list[Any], batches: Iterable[GlobalBatch]) -> None:
        """Set the batch norms' running statistics to the mean of the batches' own, weighted by size."""

        def work(attempt: Attempt, has_hooks: bool) -> None:
            if self._way(attempt, has_hooks=True) is steps.tracked:
                steps.tracked_forward(attempt)
            else:
                attempt.agree([steps.plain_forward(attempt).mode])

        self._module.eval()
        seen = 0
        for batch in batches:
            seen += len(batch)
            for norm in norms:
                norm.training = True
                norm.momentum = len(batch) / seen
            self._until_sure(work, batch, (self._seed, "measuring", seen), {})


def _settle(plan: Plan, doubt: Doubt, answers: dict[Site, bool]) -> None:
    """Make sure that the same doubt does not come again, whatever the examination has seen of it."""
    findings = doubt.findings
    if doubt.seen is not None:
        plan.sites |= doubt.seen.new_sites
        for chain, assumed in doubt.seen.new_chains.items():
            if chain not in plan.patterns:
                plan.patterns.add(chain, assumed)
    if "branch" in findings:
        plan.branches.setdefault(findings["branch"], answers.get(findings["branch"]))
    if "batch norm" in findings:
        plan.by_grains = False
    if "loss reads beside" in findings:
        plan.loss_by_parts = False
    if "rounding" in findings:
        plan.rounding = plan.rounding or findings["rounding"]
        plan.is_suspect |= findings.get("suspect", False)


def _parts_of(rows: list[slice], examples: int) -> tuple[slice, slice]:
    """Return two parts of a batch to examine, which hold the rows that are in doubt."""
    if len(rows) == 2:
        return rows[0], rows[1]
    (own,) = rows
    if own == slice(0, examples):
        middle = examples - examples // 2
        return slice(0, middle), slice(middle, examples)
    grains = grain_rows(examples)
    return own, next((grain for grain in grains if grain.start >= own.stop), grains[0])


def _trains_statistics(layer: Any) -> bool:
    is_norm = isinstance(layer, _BatchNorm) and layer.track_running_stats and layer.running_mean is not None
    return is_norm and layer.training and layer.momentum != 0


def _has_hooks(layers: Iterable[nn.Module]) -> bool:
    """Return whether any hook must run once for each batch."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    if any(getattr(torch_module, f"_global{kind}") for kind in kinds):
        return True
    return any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        for layer in layers
    )


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Have a function under torch.compile run as it is written, where the modes can see it."""
    if "torch._dynamo" not in sys.modules:  # nothing can have been compiled
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")
