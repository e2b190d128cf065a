"""Fast batch norm, and data-parallel training whose result does not depend on the number of workers."""

import importlib.util as _util

if _util.find_spec("fastdist._core") is None:
    raise ImportError(
        f"fastdist was found in {__path__[0]}, a source folder without the compiled modules. Run from "
        "another folder, or install this one in place with `pip install -e .`."
    )

from fastdist import _migrations, nn
from fastdist._averages.ema import ExponentialMovingAverage
from fastdist._averages.moving_average import assign_moving_average
from fastdist._averages.normalization import batch_normalize
from fastdist._averages.shadows import Shadows as _Shadows
from fastdist._checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from fastdist._comm import CollectiveError, Communicator, world
from fastdist._config import show_config
from fastdist._data.data import Data, load_data
from fastdist._fit.fit import fit
from fastdist._fit.memory import memory_per_rank
from fastdist._fit.run_folder import RunFolder
from fastdist._model.errors import RunError, SettingError
from fastdist._model.model import Model, load_model
from fastdist._ops.batch_norm import (
    batch_norm_backward,
    batch_norm_forward,
    batch_norm_inference,
    batch_norm_with_global_normalization,
)
from fastdist._ops.partitioning import batch_sizes_for_worker
from fastdist._ops.records import Gradients as _Gradients
from fastdist._ops.sampler import ShardedSampler
from fastdist._ops.statistics import Moments as _Moments
from fastdist._ops.statistics import moments
from fastdist._program import failing_together, run_program
from fastdist._strategy.presets import (
    CentralStorageStrategy,
    MirroredStrategy,
    MultiWorkerMirroredStrategy,
    OneDeviceStrategy,
)
from fastdist._strategy.strategy import DEFAULT as _DEFAULT_STRATEGY  # noqa: F401
from fastdist._strategy.strategy import get_replica_context, get_strategy
from fastdist._strategy.values import PerReplica
from fastdist._strategy.variable import Variable
from fastdist._util import pickling as _pickling
from fastdist._util.randomness import set_seed
from fastdist._util.threads import get_num_threads, set_num_threads

__all__ = [
    "CentralStorageStrategy",
    "CheckpointError",
    "CollectiveError",
    "Communicator",
    "Data",
    "ExponentialMovingAverage",
    "MirroredStrategy",
    "Model",
    "MultiWorkerMirroredStrategy",
    "OneDeviceStrategy",
    "PerReplica",
    "RunError",
    "RunFolder",
    "SettingError",
    "ShardedSampler",
    "Variable",
    "assign_moving_average",
    "batch_norm_backward",
    "batch_norm_forward",
    "batch_norm_inference",
    "batch_norm_with_global_normalization",
    "batch_normalize",
    "batch_sizes_for_worker",
    "failing_together",
    "fit",
    "get_num_threads",
    "get_replica_context",
    "get_strategy",
    "load_checkpoint",
    "load_data",
    "load_model",
    "memory_per_rank",
    "moments",
    "nn",
    "run_program",
    "save_checkpoint",
    "set_num_threads",
    "set_seed",
    "show_config",
    "world",
]

_pickling.publish(globals(), _Gradients, _Moments, _Shadows)
_migrations.keep_old_names()
