"""One attempt at a pass over a global batch, and the ranks' check that it did nothing unexamined."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fastdist._comm import Group
from fastdist._comm.agreement import gather_json
from fastdist.torch._passes import axes, generators, gradients
from fastdist.torch._passes.axes import Axis
from fastdist.torch._passes.gradients import Gradients
from fastdist.torch._passes.module_call import GlobalBatch, ModuleCall
from fastdist.torch._passes.shares import Share, share_of
from fastdist.torch._passes.watcher import Observations, PassContext, Watcher

_SHAPES = "the shapes of the outputs"  # compared between the parts of a batch, as a branch is


class Doubt(Exception):
    """Raised on every rank when a pass has done something that has not been examined. It must be run again.

    `rows` are where that happened. `seen` is what this rank saw there, if they are its own.
    """

    def __init__(self, rows: list[slice], findings: dict[str, Any], seen: Observations | None) -> None:
        self.rows, self.findings, self.seen = rows, findings, seen


@dataclass
class Attempt:
    """One attempt at a pass."""

    context: PassContext
    batch: GlobalBatch
    group: Group
    key: generators.Key
    parameters: dict[str, Tensor]
    has_doubts: bool = True  # False for a batch that is never divided

    def share(self, grains: int) -> Share:
        return share_of(len(self.batch), grains, self.group.rank, self.group.size)

    def call(self, mode: Watcher) -> ModuleCall:
        return ModuleCall(mode, self.batch.inputs(mode.share.rows), self.key)

    def seed_loss(self, *place: int) -> None:
        generators.seed((*self.key, "loss", *place))

    def take_gradients(self) -> list[Tensor | None]:
        found = gradients.take_gradients(list(self.parameters.values()))
        for name, gradient in zip(self.parameters, found, strict=True):
            gradients.refuse_sparse(name, gradient)
        return found

    def agree(
        self, modes: Sequence[Watcher], findings: dict[str, Any] | None = None, outline: Any = ()
    ) -> None:
        """Raise `Doubt` if any call on any rank did something new, or if they went different ways.

        `findings` are this rank's further doubts, and `outline` must be the same on all.
        """
        if not self.has_doubts:
            return
        checked = self.context.plan.branches
        traces = [[item for item in mode.seen.escaped if item[0] not in checked] for mode in modes]
        doubting = [mode for mode in modes if findings or mode.seen.new_sites or mode.seen.new_chains]
        is_calm = not doubting and all(trace == traces[0] for trace in traces)
        if self.group.size > 1:
            digest = zlib.crc32(repr((traces[0], outline)).encode()) if is_calm else -1
            digests = self.group._gather(np.array([digest]), "a comparison of the ranks' passes")
            is_calm = digests.min() == digests.max() >= 0
        if is_calm:
            return

        # With sizes that are not yet understood, the tracker may have lost the examples for no good reason.
        doubts = []
        if doubting:
            trusted_findings = {} if doubting[0].seen.new_chains else findings
            doubts.append((_bounds(doubting[0].share), trusted_findings or {}))
        own = {
            "doubts": doubts,
            "traces": [(_bounds(mode.share), trace) for mode, trace in zip(modes, traces, strict=True)],
        }
        reports = gather_json(self.group, own)
        for rank, report in enumerate(reports):
            for bounds, found in report["doubts"]:
                raise Doubt([slice(*bounds)], found, doubting[0].seen if rank == self.group.rank else None)
        all_traces = [item for report in reports for item in report["traces"]]
        bounds, trace = all_traces[0]
        for other_bounds, other in all_traces[1:]:
            if other != trace:
                raise Doubt([slice(*bounds), slice(*other_bounds)], {"branch": _parting(trace, other)}, None)
        cause = "the network uses other parameters for some examples than for the rest"
        raise Doubt([slice(*bounds)], {"rounding": cause}, None)

    def output_axes(self, call: ModuleCall) -> list[Axis | None]:
        """Return where the outputs have their examples, and note their shapes for `agree`."""
        ndims = tuple(tensor.ndim for tensor in call.tensors)
        found = self.context.plan.output_axes.get(ndims)
        if found is None:
            call.mode.seen.new_sites |= {f"outputs of {ndims}"} - self.context.plan.sites
            found = [axes.FIRST if ndim else None for ndim in ndims]
        shapes = [
            [size for index, size in enumerate(tensor.shape) if axis is None or index != axis.index]
            for tensor, axis in zip(call.tensors, found, strict=True)
        ]
        call.mode.seen.escaped.append((_SHAPES, repr(shapes)))
        return found

    def summed(self, subtrees: list[list[Tensor | None]], share: Share, *, in_order: bool) -> Gradients:
        """Return the parameters that any rank has used, with their gradients, from this rank's subtrees."""
        by_parameter = map(list, zip(*subtrees, strict=True))
        terms = list(zip(self.parameters.values(), by_parameter, strict=True))
        used = np.array([share.counts and any(term is not None for term in own) for _, own in terms])
        if self.group.size > 1:
            used = self.group.all_reduce(used, "max")
        terms = [term for term, is_used in zip(terms, used, strict=True) if is_used]
        totals = gradients.sum_gradients(terms, share, self.group, in_order=in_order)
        return [(parameter, total) for (parameter, _), total in zip(terms, totals, strict=True)]


def _bounds(share: Share) -> tuple[int, int]:
    return share.rows.start, share.rows.stop


def _parting(first: list[Any], second: list[Any]) -> str:
    """Return the site at which two different traces part."""
    for own, other in zip(first, second, strict=False):
        if own != other:
            return own[0]
    return max(first, second, key=len)[min(len(first), len(second))][0]
