"""The singular vectors of spectral norms, which ModelEma copies and then fits to the averaged weights."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

_POWER_ITERATIONS = 15  # as many as torch starts with


def singular_vectors(model: nn.Module) -> set[Tensor]:
    """Return the buffers of spectral norms. They cannot be averaged, since each must be a unit vector."""
    vectors: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, _SpectralNorm):
            vectors.update(module.buffers())
        for hook in _spectral_hooks(module):
            vectors.update(module.get_buffer(f"{hook.name}_{side}") for side in "uv")
    return vectors


@torch.no_grad()
def fit_singular_vectors(model: nn.Module) -> None:
    """Fit spectral norms to the weights that the model has now. Out of training, they never would be."""
    for module in model.modules():
        if any(type(parameter) is not nn.Parameter for parameter in module.parameters(recurse=False)):
            continue  # a product with a sharded weight would communicate
        for hook in _spectral_hooks(module):
            for _ in range(_POWER_ITERATIONS):
                hook.compute_weight(module, do_power_iteration=True)
        if isinstance(module, ParametrizationList):
            norms = [step for step in module if isinstance(step, _SpectralNorm)]
            for norm in norms:
                was_training = norm.training
                norm.training = True  # only then does a call iterate
                for _ in range(_POWER_ITERATIONS):
                    module()
                norm.training = was_training


def _spectral_hooks(module: nn.Module) -> list[SpectralNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
