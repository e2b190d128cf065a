"""What examining a module takes on a GPU."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def examining() -> Iterator[None]:
    """Keep float32 operands from being rounded to 10 bits, which a comparison would take for mixing."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        # These come of how we call the module, and not of anything that its author could change.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
        for owner, name, value in _switches_to_full_precision():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _switches_to_full_precision() -> list[tuple[Any, str, Any]]:
    cudnn: Any = torch.backends.cudnn
    products = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):
        return [(owner, "fp32_precision", "ieee") for owner in (cudnn.conv, cudnn.rnn, products)]
    return [(owner, "allow_tf32", False) for owner in (cudnn, products)]  # before torch 2.9
