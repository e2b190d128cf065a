"""What is known of torch's functions by their names. `probe.py` finds out the rest by running them."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from fastdist.torch._layers import LOOKUPS
from fastdist.torch._operators.functional import batch_norm
from fastdist.torch._passes.autograd_functions import AutogradFunction
from fastdist.torch._subclasses import BATCH_NORMS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They read or set something other than a tensor's values.
_METADATA = _names("""
    shape size dim ndim ndimension numel nelement len dtype device layout stride element_size itemsize nbytes
    is_contiguous is_floating_point is_complex is_cpu is_cuda is_meta is_nested is_sparse is_mps is_xpu
    is_leaf is_quantized is_mkldnn is_neg is_conj is_inference is_same_size get_device dim_order
    storage_offset names requires_grad grad grad_fn retain_grad retains_grad output_nr version base hash dir
    result_type set_grad_enabled device_type record_stream backward_hooks record_function_enter_new
    record_function_exit
""")
# They give a tensor's values to Python, where nothing can follow them.
_ESCAPES = _names("""
    item bool int float complex index tolist numpy array dlpack equal allclose is_nonzero contains repr format
    data_ptr untyped_storage storage reduce_ex deepcopy nested_tensor_from_mask_left_aligned
""")
_CASTS = _names("bool int float")  # without the underscores, these convert a tensor's dtype
# They take a gradient, which needs the whole graph to be torch's own.
_DIFFERENTIATING = {torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward}

_RESHAPES = _names("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as")
# Their whole numbers are sizes, of which one may be the batch's.
_SIZED = _names("""
    zeros ones empty full rand randn randint randperm normal arange eye linspace new new_zeros new_ones
    new_empty new_full expand broadcast_to repeat tile repeat_interleave affine_grid
""")
# They take only a dtype or a device from the tensor at this place among their arguments.
_TEMPLATE_PLACES = {"to": 1, "type_as": 1} | dict.fromkeys(
    _names("new new_zeros new_ones new_empty new_full new_tensor"), 0
)
# The sizes of their results depend on the values.
_RAGGED = _names("""
    nonzero argwhere masked_select unique unique_consecutive bincount pack_padded_sequence pad_packed_sequence
""")

# Functions of one value at a time, which round each result correctly, as their derivatives do.
_EXACT_POINTWISE = _names("""
    add radd sub rsub mul rmul div truediv neg abs sign relu relu6 hardtanh leaky_relu clamp clip clamp_min
    clamp_max maximum minimum where masked_fill floor ceil round trunc eq ne lt le gt ge isnan isinf isfinite
    and or xor invert logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not clone detach data
    contiguous to type float double half bfloat16 long int bool cpu copy fill zero zeros_like ones_like
    empty_like full_like
""")
# Functions of one value at a time, whose vector code rounds otherwise than their code for a last few values.
_POINTWISE = _names("""
    gelu silu mish elu selu celu sigmoid tanh hardswish hardsigmoid softplus exp log log1p expm1 sqrt rsqrt
    erf sin cos square reciprocal
""")
# They only move or choose values, in both directions.
_MOVING = _names("""
    cat concat concatenate stack flip roll tril triu max_pool1d max_pool2d max_pool3d pixel_shuffle
    pixel_unshuffle argmax argmin
""")

_DRAWING = re.compile(
    "dropout|^rand|bernoulli|^normal$|uniform|multinomial|exponential|poisson|gumbel|rrelu|cauchy|geometric"
    "|log_normal|standard_gamma|dirichlet|binomial|attention|^lstm$|^gru$|^rnn_(tanh|relu)$|fractional"
)
# They may change any of their tensors, though their names do not say so.
_UPDATING = _names("instance_norm fused_moving_avg_obs_fake_quant")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout")
_IN_PLACE_OPERATORS = _names("iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor")

_BATCH_NORMS = {*BATCH_NORMS, batch_norm}
_LAYERS = dict.fromkeys(LOOKUPS, "convolution") | {
    functional.linear: "linear",
    functional.embedding: "embedding",
}


@dataclass(frozen=True, slots=True)
class Traits:
    """What a function does. Its `name` has no underscores at its ends, and is that of its plain form."""

    name: str
    is_metadata: bool = False
    escapes: bool = False
    differentiates: bool = False
    layer: str | None = None  # the kind, if we have kernels for it
    writes: bool = False  # to its first argument
    updates: bool = False
    draws: bool = False  # or may, as attention does if it has dropout
    reshapes: bool = False
    is_sized: bool = False
    template_place: int | None = None
    is_ragged: bool = False
    is_pointwise: bool = False
    is_exact: bool = False  # an example's bits do not depend on the size of its batch
    is_custom: bool = False  # a user's autograd function


def is_drawing(name: str) -> bool:
    return bool(_DRAWING.search(name))


@functools.lru_cache(maxsize=8192)
def traits_of(function: Any) -> Traits:
    """Return what is known of a function that a `TorchFunctionMode` was given."""
    if isinstance(function, AutogradFunction):
        return Traits(function.__name__ + ".apply", is_custom=True)
    full_name = getattr(function, "__name__", type(function).__name__)
    is_setter = full_name == "__set__"
    if full_name in ("__get__", "__set__", "__delete__"):
        full_name = getattr(function.__self__, "__name__", "")
    name = full_name.strip("_")
    is_special = full_name.endswith("__")

    writes = name in _IN_PLACE_OPERATORS or name == "setitem" or (full_name.endswith("_") and not is_special)
    if name in _IN_PLACE_OPERATORS:
        name = name.removeprefix("i")
    if is_setter and name == "data":
        return Traits("set_data", writes=True)
    return Traits(
        name,
        is_metadata=(name in _METADATA or is_setter) and function not in _DIFFERENTIATING,
        escapes=name in _ESCAPES and (is_special or name not in _CASTS),
        differentiates=function in _DIFFERENTIATING,
        layer="batch norm" if function in _BATCH_NORMS else _LAYERS.get(function),
        writes=writes,
        updates=name in _UPDATING,
        draws=is_drawing(name),
        reshapes=name in _RESHAPES,
        is_sized=name in _SIZED and not writes,
        template_place=_TEMPLATE_PLACES.get(name),
        is_ragged=name in _RAGGED,
        is_pointwise=name in _EXACT_POINTWISE or name in _POINTWISE,
        is_exact=name in _EXACT_POINTWISE or name in _MOVING,
    )
