"""Train with Hugging Face's Trainer, and with synchronized batch norm on CPUs.

torchrun --standalone --nproc-per-node 2 examples/torch_hugging_face.py [--resume]
"""

import sys

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fastdist as fd
import fastdist.torch as fdt

# Every rank makes the same data: points inside and outside a circle.
torch.manual_seed(0)
points = torch.randn(257, 2)
inside = (points.norm(dim=1) < 1.2).long()
dataset = TensorDataset(points, inside)

network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
network = fdt.convert(network)  # batch norm now uses the statistics of all the ranks' examples


def collate(examples):
    if not examples:  # a rank's share of the last batch may be empty
        return dataset[:0]
    return default_collate(examples)


class ShardedTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        """Return a loader that fastdist shards. The Trainer's own repeats examples to even the shares."""
        sampler = fd.ShardedSampler(len(self.train_dataset), global_batch_size=51, comm=fdt.communicator())
        # On resuming, the Trainer can skip finished steps only if the sampler is a `batch_sampler`.
        loader = DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=collate)
        loader.set_epoch = sampler.set_epoch  # the Trainer looks for this method on the loader
        return loader

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        x, labels = inputs
        losses = nn.functional.cross_entropy(model(x), labels, reduction="none")
        return fdt.global_mean(losses)  # the mean of the whole batch, even if the shares are uneven


arguments = transformers.TrainingArguments(
    output_dir="runs/hugging_face",
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=3,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    max_grad_norm=0,  # no clipping
    save_steps=4,
)
trainer = ShardedTrainer(network, arguments, train_dataset=dataset)
trainer.train(resume_from_checkpoint="--resume" in sys.argv)
