"""Synchronized batch norm for Lightning's ``Trainer``, on a CPU too."""

import importlib as _importlib
import importlib.util as _importlib_util

from torch import nn as _nn

from fastdist.torch import _convert, _module

__all__ = ["SyncBatchNormPlugin"]


class SyncBatchNormPlugin:
    """Converts the model for the length of ``Trainer.fit``, in place of ``sync_batchnorm=True``.

    A model that already has a `SyncBatchNorm`, as after ``convert(model, fuse=True)``, stays converted.
    `strict` is as for `convert`.

    Examples
    --------
    >>> from fastdist.torch.lightning import SyncBatchNormPlugin
    >>> plugins = [SyncBatchNormPlugin()]  # for Trainer(strategy="ddp", plugins=plugins)
    """

    _reverts = False

    def __init__(self, *, strict: bool | None = None) -> None:
        self._strict = strict

    def apply(self, model: _nn.Module) -> _nn.Module:
        """Lightning calls this before it wraps the model."""
        self._reverts = not any(isinstance(module, _module.SyncBatchNorm) for module in model.modules())
        return _convert.convert(model, strict=self._strict)

    def revert(self, model: _nn.Module) -> _nn.Module:
        """Lightning calls this when training ends."""
        return _convert.revert(model) if self._reverts else model


# Lightning is published under two names, and each has its own base class.
_installed = [name for name in ("lightning", "pytorch_lightning") if _importlib_util.find_spec(name)]
if not _installed:
    raise ModuleNotFoundError(
        "fastdist.torch.lightning needs Lightning. Run `pip install lightning`.", name="lightning"
    )
for _name in _installed:
    _plugins = "lightning.pytorch.plugins" if _name == "lightning" else "pytorch_lightning.plugins"
    _importlib.import_module(_plugins).LayerSync.register(SyncBatchNormPlugin)
