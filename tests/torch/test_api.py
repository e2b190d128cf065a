import doctest
import inspect

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import fastdist.torch as fdt

SIGNATURES = {
    "ModelEma": "(model, decay, *, zero_debias=False, buffers='copy', warmup=False)",
    "ModelEma.update": "(self)",
    "ModelEma.swapped": "(self)",
    "ModelEma.state_dict": "(self)",
    "ModelEma.load_state_dict": "(self, state)",
    "SyncBatchNorm": "(num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, "
    "process_group=None, device=None, dtype=None, *, bias=True, comm='auto', activation=None)",
    "SyncBatchNorm.extra_repr": "(self)",
    "SyncBatchNorm.forward": "(self, input, residual=None, mask=None)",
    "all_gather": "(tensor, comm='auto')",
    "all_reduce_hook": "(state, bucket)",
    "average_gradients": "(model, comm='auto')",
    "broadcast_state": "(model, comm='auto')",
    "communicator": "(group=None)",
    "convert": "(model, comm='auto', *, fuse=False, strict=None)",
    "global_mean": "(per_example_losses, comm='auto', *, weights=None)",
    "optimize": "(model)",
    "revert": "(model)",
}


def public(namespace, prefix=""):
    for name, value in vars(namespace).items():
        # `lightning` appears once it has been imported.
        if not name.startswith("_") and not isinstance(value, property) and name != "lightning":
            yield prefix + name, value
            if inspect.isclass(value):
                yield from public(value, f"{name}.")


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_surface():
    assert {name: bare_signature(value) for name, value in public(fdt)} == SIGNATURES
    assert fdt.__all__ == [name for name in SIGNATURES if "." not in name]


def test_the_module_takes_torchs_arguments_in_torchs_order():
    assert bare_signature(fdt.SyncBatchNorm).startswith(bare_signature(nn.SyncBatchNorm)[:-1])
    assert issubclass(fdt.SyncBatchNorm, nn.modules.batchnorm._BatchNorm)
    assert not issubclass(fdt.SyncBatchNorm, nn.SyncBatchNorm)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(dict(public(fdt))[name].__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    ("losses", "error", "message"),
    [(torch.tensor(1.0), ValueError, "reduction='none'"), ([1.0], TypeError, "is a list")],
)
def test_global_mean_refuses_what_it_cannot_weigh(losses, error, message):
    with pytest.raises(error, match=message):
        fdt.global_mean(losses)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fdt.global_mean(torch.ones(3), weights=torch.ones(3, 1)), ValueError, r"shape \(3, 1\)"),
        (lambda: fdt.global_mean(torch.ones(3), weights=[1, 1, 1]), TypeError, "weights is a list"),
        (lambda: fdt.all_gather([1]), TypeError, "tensor is a list"),
        (lambda: fdt.all_gather(torch.eye(2).to_sparse()), TypeError, "to_dense"),
    ],
)
def test_collectives_name_a_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_sparse_gradient_is_refused_by_name():
    model = nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="weight is sparse"):
        fdt.average_gradients(model)
