"""Fine-tune DistilBERT on a CSV file that has the columns text and label.

mpirun -n 4 python examples/torch_text_classifier.py CSV RUN [MODEL]. If it is killed, repeat that.
"""

import csv
import math
import random
import sys

import torch
import transformers as hf
from sklearn.metrics import f1_score

import fastdist as fd

csv_path, run = sys.argv[1:3]
name = sys.argv[3] if len(sys.argv) > 3 else "distilbert/distilbert-base-uncased"
with open(csv_path, newline="", encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file))
random.Random(0).shuffle(rows)  # in the same way on every rank
labels = sorted({row["label"] for row in rows})

tokenizer = hf.AutoTokenizer.from_pretrained(name)
examples = [{**tokenizer(row["text"], truncation=True), "labels": labels.index(row["label"])} for row in rows]
test, train = examples[: len(rows) // 5], examples[len(rows) // 5 :]

torch.manual_seed(0)  # for the new last layer
network = hf.AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels)))
optimizer = torch.optim.AdamW(network.parameters(), lr=5e-5, fused=True)
epochs, batch_size = 3, 16
steps = epochs * math.ceil(len(train) / batch_size)
schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)  # a tenth is warm-up

metrics = {"f1": lambda outputs, y: f1_score(y, outputs.logits.argmax(dim=1), average="macro")}
options = {"collate": hf.DataCollatorWithPadding(tokenizer), "optimizer": optimizer, "schedule": schedule}
options |= {"metrics": metrics, "epochs": epochs, "batch_size": batch_size}
fd.fit(network, train, validation=test, out=run, resume=True, **options)
