"""Lightning's Trainer, with synchronized batch norm on CPUs.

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

torch.manual_seed(0)  # every rank makes the same data: points inside and outside a circle
points = torch.randn(257, 2)
dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())
network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


class ResumingLoader(DataLoader):
    def __iter__(self):  # a generator, so it starts only once Lightning has restored its place
        self.sampler.set_epoch(trainer.current_epoch, start=trainer.fit_loop.batch_idx + 1)
        yield from super().__iter__()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network

    def train_dataloader(self):  # by now the ranks are connected
        sampler = fd.ShardedSampler(len(dataset), 51, comm=fdt.communicator())
        return ResumingLoader(dataset, sampler=sampler, batch_size=None)

    def training_step(self, batch):
        x, labels = batch
        return fdt.global_mean(nn.functional.cross_entropy(self.network(x), labels, reduction="none"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "2")),
    strategy="ddp",
    plugins=[SyncBatchNormPlugin()],
    use_distributed_sampler=False,  # the sampler has sharded the batches already
    max_epochs=3,
    logger=False,
    callbacks=ModelCheckpoint("runs/lightning", save_last=True, every_n_train_steps=4),
)
trainer.fit(Classifier(), ckpt_path="last" if "--resume" in sys.argv else None)
