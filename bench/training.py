"""The real train.py beside the same training in PyTorch. Every measurement is a launch of its own."""

import compileall
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fastdist as fd
from bench.namespaces import Hosts
from bench.options import Options
from bench.processes import RunError, output_of
from bench.tables import OURS, Measurement, Table, Target, counted
from bench.timing import check_agreement
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset

SECTIONS = ("throughput", "python", "footprint")
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 256
STEPS = {"mlp": 235, "cnn": 24, "resnet": 8}  # within the first epoch
FOOTPRINT_STEPS = 4
DDP, ALONE = "DDP over gloo", "torch in one process"
FIT, LOOP, COMMAND = "fit", "loop", "train.py"
# DDP normalises each rank's rows by themselves, so its loss is close and no more.
LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Job:
    model: str
    data: Path | None
    weights: Path  # train.py's first weights, for the peers
    hosts: Hosts | None = None

    def launch(self, contender: str, ranks: int, steps: int, *, probe: bool = False) -> dict[str, Any]:
        """Its line of metrics.jsonl and, with `probe`, its footprint. ALONE has a thread for each rank."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "run")
            flags: list[object] = ["--model", self.model, "--batch-size", BATCH_SIZE, "--max-steps", steps]
            flags += ["--out", out, *(["--data", self.data] if self.data else [])]
            if contender == OURS:
                module, stepper = "train", "fastdist._training.learner:LayerLearner"
                flags += ["--epochs", 1]
            elif contender in (FIT, LOOP):
                module, stepper = "bench.contenders.train_python", ""
                flags += ["--way", contender]
            else:
                module, stepper = "bench.contenders.train_torch", "torch.optim:Adam"
                flags += ["--weights", self.weights, "--ranks", 1 if contender == ALONE else ranks]
            command = ["-m", *(["bench.probe", folder, stepper] if probe else []), module, *flags]
            place: dict[str, Any] = {"threads": ranks} if contender == ALONE else {"ranks": ranks}
            start = time.time()
            # The tuned allocator hoards memory, so footprints are taken without it.
            list(output_of(command, tuned=not probe, hosts=self.hosts, **place))
            result = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
            if probe:
                facts = [json.loads(path.read_text()) for path in Path(folder).glob("*.probe")]
                if len(facts) != ranks:
                    raise RunError(f"only {len(facts)} of {contender}'s {ranks} ranks took a step")
                result["seconds_to_first_step"] = max(each["first_step"] for each in facts) - start
                result["peak_bytes"] = max(each["peak_bytes"] for each in facts)
            return result

    def rounds(
        self, contenders: Sequence[str], ranks: int, steps: int, options: Options, *, probe: bool = False
    ) -> dict[str, list[dict[str, Any]]]:
        names = [name for name in contenders if name not in (DDP, ALONE) or "torch" in options.peers]
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
        for _ in range(options.rounds_or(3 if probe else 5, quick=1)):
            for name in names:
                results[name].append(self.launch(name, ranks, steps, probe=probe))
            losses = {f"{name}'s training loss": [runs[-1]["train_loss"]] for name, runs in results.items()}
            check_agreement(losses, LOSS_TOLERANCE)
            names.append(names.pop(0))
        return results


def row_of(results: dict[str, list[dict[str, Any]]], key: str) -> dict[str, Measurement]:
    return {name: Measurement.of([run[key] for run in runs]) for name, runs in results.items()}


def throughput(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    note = f"Global batches of {BATCH_SIZE}, and one thread a rank. Only fastdist synchronizes batch norm."
    for ranks in options.ranks or ([2] if options.quick else [2, 4]):
        targets = [Target(2.0, "mlp"), Target(1.6, "cnn"), Target(1.4, "resnet"), Target(1.1, rival=ALONE)]
        table = Table(
            "train.py", counted(ranks, "rank"), {}, targets, unit="samples/s", rivals=[DDP], note=note
        )
        peers = [DDP, ALONE] if ranks <= 2 else [DDP]
        for index, job in enumerate(jobs[:2] if options.quick else jobs):
            # Starting torch is most of a quick run, so there each model meets one peer.
            contenders = [OURS, peers[index % len(peers)]] if options.quick else [OURS, *peers]
            table.rows[job.model] = row_of(
                job.rounds(contenders, ranks, STEPS[job.model], options), "samples_per_second"
            )
        yield table


def python(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    for ranks in options.ranks or ([2] if options.quick else [2, 4]):
        rows = {
            job.model: row_of(
                job.rounds([OURS, FIT, LOOP], ranks, STEPS[job.model], options), "samples_per_second"
            )
            for job in (jobs[:1] if options.quick else jobs[:2])
        }
        for way, title, bound in ((FIT, "fd.fit", 0.95), (LOOP, "a hand-written loop", 0.85)):
            pairs = {model: {OURS: row[way], COMMAND: row[OURS]} for model, row in rows.items()}
            yield Table(
                f"{title} against train.py", counted(ranks, "rank"), pairs, [Target(bound)], unit="samples/s"
            )


def footprint(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    # pip did this for torch when it installed it, but does not for an editable install.
    compileall.compile_dir(Path(fd.__file__).parent, quiet=1)
    for ranks in options.ranks or [2]:
        setting = counted(ranks, "rank")
        memory = Table("peak memory per rank", setting, {}, [Target(0.45)], "share", "bytes")
        memory.note = "The largest resident set of any rank. Only train.py also evaluates, saves and plots."
        start = Table("time to the first step", setting, {}, [Target(0.2)], "share")
        start.note = "From starting mpirun until every rank has updated its weights once."
        for job in jobs[:1] if options.quick else jobs[:2]:
            results = job.rounds([OURS, DDP], ranks, FOOTPRINT_STEPS, options, probe=True)
            memory.rows[job.model] = row_of(results, "peak_bytes")
            start.rows[job.model] = row_of(results, "seconds_to_first_step")
        yield from (memory, start)


def _find_data(options: Options) -> Path | None:
    if options.data is not None:
        return Path(options.data).resolve()
    if not options.quick and not FASHION_MNIST.exists():
        raise RunError("Fashion-MNIST was not found. Install Debian's dataset-fashion-mnist, or pass --data.")
    return None if options.quick else FASHION_MNIST


def prepare(model: str, options: Options, folder: Path) -> Job:
    from fastdist._cli.networks import NETWORKS, build_network

    data = _find_data(options)
    try:
        dataset = load_dataset(data, fd.Communicator(None), form=NETWORKS[model].takes)
    except DataError as error:
        raise RunError(f"--data: {error}") from error
    network = build_network(model, dataset.inputs.shape, *dataset.targets.output_shape)
    job = Job(model, data, folder / f"{model}.npz")
    np.savez(job.weights, *(parameter.numpy() for parameter in network.parameters()))
    return job


def run(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [prepare(model, options, Path(folder)) for model in options.models]
        for section in (throughput, python, footprint):
            if options.wants(section.__name__):
                yield from section(jobs, options)
