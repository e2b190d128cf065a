"""What a compiler must know of an operator that communicates, or works on the host."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

_ordered: list[str] = []  # the operators' names


def keep_out_of_cuda_graphs(operator: Any) -> None:
    """Mark an operator that a CUDA graph must not capture.

    A capture cannot wait for the GPU, and a replay would leave out the host's part.
    """
    if hasattr(torch.Tag, "cudagraph_unsafe"):  # older versions lack it, and custom_op's `tags`
        operator._opoverload.tags.append(torch.Tag.cudagraph_unsafe)


def keep_in_order(operator: Any) -> None:
    """Forbid the compiler to drop or reorder an operator that communicates.

    Ranks compile for different shapes, so each might otherwise end up with other collectives.
    """
    keep_out_of_cuda_graphs(operator)
    if hasattr(operator, "register_effect"):  # older versions have only the ranks' agreement check
        operator.register_effect(torch._library.effects.EffectType.ORDERED)
        operator.register_torch_dispatch(checkpoint._CachingTorchDispatchMode, _keep_the_result)
        _ordered.append(operator._qualname)
        operator.register_fake(functools.partial(_while_tracing, operator._abstract_fn))


def _while_tracing(shapes: Callable[..., Any], *args: Any) -> Any:
    """Name the ordered operators to Inductor, which overlooks their tag. Loading it sooner would be slow."""
    config = sys.modules.get("torch._inductor.config")
    names = getattr(config, "custom_should_partition_ops", [])
    names += [name for name in _ordered if name not in names]
    return shapes(*args)


def _keep_the_result(mode: Any, *call: Any) -> Any:
    """Make a compiled checkpoint save an ordered operator's result, as torch fails to recompute one."""
    policy = mode.policy_fn
    mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy
