"""Files: checkpoints, model files and data."""

from fastdist._io.checkpoint import load_checkpoint, save_checkpoint
from fastdist._io.errors import CheckpointError

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
