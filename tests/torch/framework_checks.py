"""What every rank runs under torchrun: the frameworks' examples, beside one plain process."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch._fusion import FusedReLU
from tests.torch.recipes import in_one_folder, resumed, unbroken
from tests.torch.support import assert_same

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def plain_process():
    """The state that the recipes' 3 epochs of 6 steps should reach."""
    torch.manual_seed(0)
    points = torch.randn(257, 2)
    labels = (points.norm(dim=1) < 1.2).long()
    network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    optimizer, sampler = torch.optim.SGD(network.parameters(), lr=0.1), fd.ShardedSampler(257, 51, comm=None)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for rows in sampler:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(points[rows]), labels[rows]).backward()
            optimizer.step()
    return network.state_dict()


def compare(example, kind, *breaks):
    """Equal weights mean that it saw the same batches: each example once, in a new order."""
    with in_one_folder():
        expected = plain_process()
    for found in (unbroken(example), *(resumed(example, *steps) for steps in breaks)):
        assert_same(found["network"].state_dict(), expected, 1e-8)
        assert isinstance(found["network"][1], kind)
    assert isinstance(found["network"][1], fdt.SyncBatchNorm) == (kind is fdt.SyncBatchNorm)


# From a checkpoint every 4 steps: within the first epoch, within the second, and at its end.
BREAKS = (5, 14), (10, 10), (13, 6)


def check_accelerate():
    compare("accelerate", fdt.SyncBatchNorm, (10, 12))


def check_hugging_face():
    compare("hugging_face", fdt.SyncBatchNorm, *BREAKS)


def check_lightning():
    compare("lightning", nn.BatchNorm1d, *BREAKS)


def check_the_plugin_serves_both_of_lightnings_names_and_keeps_a_converted_model():
    import pytorch_lightning

    from fastdist.torch.lightning import SyncBatchNormPlugin

    plugin, model = SyncBatchNormPlugin(), fdt.convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), fuse=True)
    assert isinstance(plugin, pytorch_lightning.plugins.LayerSync)
    assert [type(layer) for layer in plugin.revert(plugin.apply(model))] == [
        type(fdt.convert(nn.BatchNorm1d(2))),
        FusedReLU,
    ]


def seen_by_lightning(loader, epochs=2, checkpoint=None, **options):
    """The global batches of a run."""
    import lightning

    seen = []

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append(fdt.all_gather(batch).tolist())
            return self.layer(batch[:, None].double()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, **QUIET, **options
    )
    trainer.fit(Recorder(), loader, ckpt_path=checkpoint)
    return seen


def parts():
    return fd.ShardedSampler(12, 4, comm=fdt.communicator())


def batches_of(epoch):
    whole = fd.ShardedSampler(12, 4, comm=None)
    whole.set_epoch(epoch)
    return [batch.tolist() for batch in whole]


def check_sharding_a_second_time_is_an_error_with_the_fix():
    import accelerate

    loader = DataLoader(torch.arange(12), batch_sampler=parts())
    rest = accelerate.skip_first_batches(loader, 1)
    assert [fdt.all_gather(batch).tolist() for batch in rest] == batches_of(0)[1:]
    for sharded in (loader, rest):
        with pytest.raises(ValueError, match="out of accelerator.prepare"):
            list(accelerate.Accelerator(cpu=True).prepare(sharded))
    with in_one_folder():
        with pytest.raises(ValueError, match="use_distributed_sampler=False"):
            seen_by_lightning(DataLoader(torch.arange(12), sampler=parts(), batch_size=None))
        assert seen_by_lightning(loader, use_distributed_sampler=False) == batches_of(0) + batches_of(1)


def check_lightning_resumes_a_plain_loader_after_an_epoch_or_refuses():
    def fit(epochs, checkpoint=None, workers=0):
        loader = DataLoader(torch.arange(12), batch_sampler=parts(), num_workers=workers)
        return seen_by_lightning(loader, epochs, checkpoint, use_distributed_sampler=False)

    with in_one_folder():
        fit(1)
        first = shutil.copy("checkpoints/epoch=0-step=3.ckpt", f"{fdt.communicator().rank}.ckpt")
        assert fit(3, first) == batches_of(1) + batches_of(2)
        with pytest.raises(RuntimeError, match="resumes at epoch 1, but .* epoch 0's order"):
            fit(2, first, workers=1)
