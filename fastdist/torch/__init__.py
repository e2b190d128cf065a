"""Faster CPU layers for PyTorch models, and synchronized batch norm under ``torchrun`` or ``mpirun``."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "fastdist.torch needs PyTorch. Run `pip install torch ml_dtypes`.", name="torch"
    )

from fastdist._util import pickling as _pickling
from fastdist.torch._comm.collectives import all_gather
from fastdist.torch._comm.groups import communicator
from fastdist.torch._comm.hook import all_reduce_hook
from fastdist.torch._comm.replicas import average_gradients, broadcast_state
from fastdist.torch._convert import _blank, convert, revert
from fastdist.torch._ema import ModelEma
from fastdist.torch._fusion import FusedReLU as _FusedReLU
from fastdist.torch._loss import global_mean
from fastdist.torch._module import SyncBatchNorm
from fastdist.torch._optimize import LAYERS as _LAYERS
from fastdist.torch._optimize import optimize

__all__ = [
    "ModelEma",
    "SyncBatchNorm",
    "all_gather",
    "all_reduce_hook",
    "average_gradients",
    "broadcast_state",
    "communicator",
    "convert",
    "global_mean",
    "optimize",
    "revert",
]

_pickling.publish(globals(), _blank, _FusedReLU, *_LAYERS)
