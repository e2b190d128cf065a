"""Small jobs with the parts of real ones: texts of any length, a collator, a scheduler and a metric."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import fastdist as fd

WORDS = 13


@dataclass
class Output:
    """As Transformers' outputs, it has the logits after another tensor, and an entry that is no tensor."""

    hidden: torch.Tensor
    logits: torch.Tensor
    cache: object = None


class Tagger(nn.Module):
    """Gives logits for each token or, if it `pools`, for each text."""

    def __init__(self, pools=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, 6), nn.Linear(6, 3)
        self.dropout, self.pools = nn.Dropout(dropout), pools
        self.double()

    def forward(self, tokens, mask):
        hidden = self.dropout(self.embedding(tokens)) * mask[..., None]
        mean = hidden.sum(1) / mask.sum(1, keepdim=True)
        return Output(hidden, self.head(mean if self.pools else (hidden + mean[:, None]).tanh()), object())


def texts(count, seed=0, pooled=False):
    """Every third text is wholly ignored, unless it has one label."""
    generator, found = torch.Generator().manual_seed(seed), []
    for row in range(count):
        length = int(torch.randint(1, 9, (), generator=generator))
        tokens = torch.randint(WORDS, (length,), generator=generator).tolist()
        labels = [token % 3 if row % 3 else -100 for token in tokens]
        found.append({"tokens": tokens, "labels": tokens[0] % 3 if pooled else labels})
    return found


def pad(examples):
    def padded(rows, filling):
        return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filling)

    tokens, labels = padded([each["tokens"] for each in examples], -1), [each["labels"] for each in examples]
    labels = padded(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels)
    return {"tokens": tokens.clamp(0), "mask": tokens >= 0, "labels": labels}


def pad_and_drop_words(examples):
    batch = pad(examples)
    return batch | {"tokens": batch["tokens"] * (torch.rand(batch["tokens"].shape) > 0.2)}


def token_loss(outputs, y, reduction="mean"):
    return functional.cross_entropy(outputs.logits.reshape(-1, 3), y.flatten(), reduction=reduction)


def loss_of_each_token(outputs, y):
    return token_loss(outputs, y, "none")[y.flatten() != -100]


def loop(module, examples, make, loss, collate, epochs=2, batch_size=8):
    """Return a copy that a plain loop has trained. `make(module)` gives its optimizer and its scheduler."""
    module = copy.deepcopy(module)
    optimizer, scheduler = make(module)
    sampler = fd.ShardedSampler(len(examples), batch_size, comm=None)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for rows in sampler:
            batch = collate([examples[row] for row in rows])
            x, y = (batch, batch.pop("labels")) if hasattr(batch, "keys") else batch
            optimizer.zero_grad()
            loss(module(**x) if hasattr(x, "keys") else module(x), y).backward()
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
    return module


def warmed_up(module):
    optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3))


def assert_same_weights(module, expected, tolerance=1e-12):
    torch.testing.assert_close(list(module.parameters()), list(expected.parameters()), rtol=0, atol=tolerance)
