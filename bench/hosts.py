"""Two hosts with a rank each, joined by a slow link."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import collectives, training
from bench.namespaces import Hosts, UnavailableError, two_hosts
from bench.options import Options
from bench.processes import tables_of
from bench.tables import OURS, Table, Target

SECTIONS = ("link-all-reduce", "link-training")
SETTING = "2 hosts, 1 Gbit/s"
MOST_STEPS = 160  # the link makes them slow


def all_reduce(options: Options, hosts: Hosts) -> Iterator[Table]:
    for table in tables_of(collectives.all_reduce, options, 1, 2, hosts=hosts):
        yield dataclasses.replace(table, setting=SETTING, targets=[Target(0.8, "512 B"), Target(0.8)])


def train(options: Options, hosts: Hosts) -> Iterator[Table]:
    table = Table("train.py", SETTING, {}, [Target(1.3, "mlp"), Target(1.5, "cnn")], unit="samples/s")
    with tempfile.TemporaryDirectory() as folder:
        for model in [model for model in options.models if model != "resnet"][: 1 if options.quick else None]:
            job = dataclasses.replace(training.prepare(model, options, Path(folder)), hosts=hosts)
            results = job.rounds([OURS, training.DDP], 2, min(job.steps, MOST_STEPS), options)
            table.rows[model] = training.row_of(results, "samples_per_second")
    yield table


def run(options: Options) -> Iterator[Table]:
    try:
        with two_hosts("1gbit") as hosts:
            if options.wants("link-all-reduce"):
                yield from all_reduce(options, hosts)
            if options.wants("link-training"):
                yield from train(options, hosts)
    except UnavailableError as error:
        print(f"hosts was skipped: {error}", file=sys.stderr)
