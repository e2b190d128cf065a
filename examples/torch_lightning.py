"""Train with Lightning's Trainer, and with synchronized batch norm on CPUs.

torchrun --standalone --nproc-per-node 2 examples/torch_lightning.py [--resume]
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch.lightning import SyncBatchNormPlugin

# Every rank makes the same data: points inside and outside a circle.
torch.manual_seed(0)
points = torch.randn(257, 2)
inside = (points.norm(dim=1) < 1.2).long()
dataset = TensorDataset(points, inside)

network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


class ResumingLoader(DataLoader):
    """A loader that goes on from the step at which the run stopped. Lightning skips no batches itself."""

    def __iter__(self):
        # This is a generator, so its body runs only after Lightning has restored the epoch and the step.
        steps_done = trainer.fit_loop.batch_idx + 1
        self.sampler.set_epoch(trainer.current_epoch, start=steps_done)
        yield from super().__iter__()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network

    def train_dataloader(self):
        # Make the sampler here, because Lightning has connected the ranks by now.
        sampler = fd.ShardedSampler(len(dataset), global_batch_size=51, comm=fdt.communicator())
        return ResumingLoader(dataset, sampler=sampler, batch_size=None)

    def training_step(self, batch):
        x, labels = batch
        losses = nn.functional.cross_entropy(self.network(x), labels, reduction="none")
        return fdt.global_mean(losses)  # the mean of the whole batch, even if the shares are uneven

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "2")),  # torchrun sets it to the ranks on this host
    strategy="ddp",
    plugins=[SyncBatchNormPlugin()],  # in place of sync_batchnorm=True
    use_distributed_sampler=False,  # the sampler has sharded the batches already
    max_epochs=3,
    logger=False,
    callbacks=ModelCheckpoint("runs/lightning", save_last=True, every_n_train_steps=4),
)
checkpoint = "last" if "--resume" in sys.argv else None
trainer.fit(Classifier(), ckpt_path=checkpoint)
