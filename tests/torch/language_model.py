"""A small GPT-2 with a real vocabulary. As a program, it prints the memory taken for 2 GB of logits."""

import re
import sys
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import fastdist as fd

VOCABULARY = 50_000


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def texts(count, lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = [lengths[row % len(lengths)] for row in range(count)]
    return [torch.randint(VOCABULARY, (size,), generator=generator) for size in sizes]


def collate(examples):
    """As Transformers' collator does, this gives the tokens themselves as the labels."""
    labels = torch.nn.utils.rnn.pad_sequence(examples, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(0), "attention_mask": (labels >= 0).long(), "labels": labels}


def shifting_collate(examples):
    batch = collate(examples)
    return batch | {"labels": functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def next_token_losses(outputs, y):
    y = y[:, 1:].flatten()
    return functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), y, reduction="none")[y != -100]


WAYS = {"own": {"collate": collate, "loss": next_token_losses}, "default": {"collate": shifting_collate}}


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    module, examples = gpt2(), texts(160, [64])
    optimizer = torch.optim.AdamW(module.parameters())
    slots = 2 * sum(parameter.nbytes for parameter in module.parameters())
    before = memory("VmRSS")
    fd.fit(module, examples, validation=examples, optimizer=optimizer, epochs=1, **WAYS[sys.argv[1]])
    print(memory("VmHWM") - before - slots)
