"""Hugging Face's Trainer, with synchronized batch norm on CPUs.

torchrun --standalone --nproc-per-node 2 examples/torch_hugging_face.py [--resume]
"""

import sys

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fastdist as fd
import fastdist.torch as fdt

torch.manual_seed(0)  # every rank makes the same data: points inside and outside a circle
points = torch.randn(257, 2)
dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())
network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


def collate(examples):  # a rank's part of the last batch may be empty
    return default_collate(examples) if examples else dataset[:0]


class ShardedTrainer(transformers.Trainer):
    def get_train_dataloader(self):  # the Trainer's own would be sharded again
        sampler = fd.ShardedSampler(len(self.train_dataset), 51, comm=fdt.communicator())
        # Only in a batch sampler can the Trainer skip what was done before it resumed.
        loader = DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=collate)
        loader.set_epoch = sampler.set_epoch  # where the Trainer looks for it
        return loader

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        x, labels = inputs
        return fdt.global_mean(nn.functional.cross_entropy(model(x), labels, reduction="none"))


arguments = transformers.TrainingArguments(
    "runs/hugging_face",
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=3,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_steps=4,
)
trainer = ShardedTrainer(fdt.convert(network), arguments, train_dataset=dataset)
trainer.train(resume_from_checkpoint="--resume" in sys.argv)
