"""Checkpoints, and the container that model files share with them."""

from fastdist._checkpoint.errors import CheckpointError
from fastdist._checkpoint.save_load import load_checkpoint, save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
