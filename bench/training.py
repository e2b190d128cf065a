"""The real train.py beside the same training in its peers. Every measurement is a launch of its own."""

import compileall
import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastdist as fd
from bench import bandwidth
from bench.namespaces import Hosts
from bench.options import Options
from bench.probe import samples_per_second
from bench.processes import RunError, output_of, usable_cores
from bench.tables import OURS, Measurement, Table, Target, counted
from bench.timing import check_agreement
from fastdist._data.dataset import Dataset
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset

SECTIONS = ("throughput", "one-process", "python", "footprint")
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 256
# Whole batches of one epoch, for which the examples are repeated if need be. Each takes us about two seconds.
STEPS = {"mlp": 1170, "cnn": 160, "resnet": 24}
QUICK_STEPS = 5
FOOTPRINT_STEPS = EMULATED_STEPS = 4
DDP, FIT, LOOP, COMMAND, THREADS = "DDP over gloo", "fit", "loop", "train.py", "train.py in one process"
LOSS_TOLERANCE = 0.05
# DDP normalises each rank's rows by themselves. The fewer they are, the more their noise raises its loss.
DDP_TOLERANCE_PER_RANK = 0.025
LEAST_SHARE_OF_LEADER = 0.6  # a peer that is slower than this cannot win, and has had its last round

_TORCH, _KERAS = "bench.contenders.train_torch", "bench.contenders.train_keras"


class Entry(NamedTuple):
    command: tuple[str, ...]  # a module, and its own flags
    needs: tuple[str, ...] = ()  # of the peers
    threaded: bool = False  # one process with a thread for each rank


FLOAT32 = {
    "torch": Entry((_TORCH,), ("torch",), True),
    "torch.compile": Entry((_TORCH, "--compile"), ("torch.compile",), True),
    "Keras on JAX": Entry((_KERAS, "--backend", "jax"), ("keras", "jax"), True),
    "Keras on TensorFlow": Entry((_KERAS, "--backend", "tensorflow"), ("keras", "tensorflow"), True),
}
BFLOAT16 = {
    "torch, bfloat16": Entry((_TORCH, "--bfloat16"), ("torch",), True),
    "torch.compile, bfloat16": Entry((_TORCH, "--compile", "--bfloat16"), ("torch.compile",), True),
}
ENTRIES = {
    OURS: Entry(("train", "--epochs", "1")),
    THREADS: Entry(("train", "--epochs", "1"), threaded=True),
    FIT: Entry(("bench.contenders.train_python", "--way", FIT)),
    LOOP: Entry(("bench.contenders.train_python", "--way", LOOP)),
    DDP: Entry((_TORCH,), ("torch",)),
    **FLOAT32,
    **BFLOAT16,
}
_LEARNER = "fastdist._fit.learner:LayerLearner"
# What bench.probe watches. The others time their own steps.
STEPPERS = {OURS: _LEARNER, THREADS: _LEARNER, FIT: _LEARNER, DDP: "torch.optim:Adam"}


@dataclass(frozen=True)
class Job:
    model: str
    data: Path | None
    weights: Path  # train.py's first weights, for the peers
    steps: int
    hosts: Hosts | None = None

    def launch(self, contender: str, ranks: int, steps: int, *, probe: bool = False) -> dict[str, Any]:
        """Run a contender, and return its line of metrics.jsonl and, with `probe`, its footprint."""
        entry = ENTRIES[contender]
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "run")
            flags: list[object] = ["--model", self.model, "--batch-size", BATCH_SIZE, "--max-steps", steps]
            flags += ["--out", out, *(["--data", self.data] if self.data else [])]
            flags += ["--weights", self.weights] if entry.needs else []
            flags += ["--ranks", ranks] if contender == DDP else []
            stepper = STEPPERS.get(contender)
            is_watched = probe or stepper == _LEARNER
            command: list[object] = ["-m", *(["bench.probe", folder, stepper] if is_watched else [])]
            command += [*entry.command, *flags]
            place: dict[str, Any] = {"threads": ranks} if entry.threaded else {"ranks": ranks}
            start = time.time()
            # The tuned allocator hoards memory, so footprints are taken without it.
            list(output_of(command, tuned=not probe, hosts=self.hosts, **place))
            result = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
            facts = [json.loads(path.read_text()) for path in Path(folder).glob("*.probe")]
            if is_watched:
                result["samples_per_second"] = min(
                    samples_per_second(each["ends"], BATCH_SIZE) for each in facts
                )
            if probe:
                if len(facts) != ranks:
                    raise RunError(f"only {len(facts)} of {contender}'s {ranks} ranks took a step")
                result["seconds_to_first_step"] = max(each["ends"][0] for each in facts) - start
                result["peak_bytes"] = max(each["peak_bytes"] for each in facts)
            return result

    def rounds(
        self, contenders: Sequence[str], ranks: int, steps: int, options: Options, *, probe: bool = False
    ) -> dict[str, list[dict[str, Any]]]:
        names = [name for name in contenders if set(ENTRIES[name].needs) <= set(options.peers)]
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
        tolerance = max(LOSS_TOLERANCE, DDP_TOLERANCE_PER_RANK * ranks if DDP in names else 0)
        for _ in range(options.rounds_or(3 if probe else 5, quick=1)):
            for name in names:
                results[name].append(self.launch(name, ranks, steps, probe=probe))
            losses = {f"{name}'s training loss": [runs[-1]["train_loss"]] for name, runs in results.items()}
            check_agreement(losses, tolerance)
            best = {name: max(run["samples_per_second"] for run in results[name]) for name in names}
            for kind in (FLOAT32, BFLOAT16):
                bar = LEAST_SHARE_OF_LEADER * max((best[name] for name in kind if name in best), default=0)
                names = [name for name in names if name not in kind or best[name] >= bar]
            names.append(names.pop(0))
        return results


def row_of(results: dict[str, list[dict[str, Any]]], key: str) -> dict[str, Measurement]:
    return {name: Measurement.of([run[key] for run in runs]) for name, runs in results.items()}


def throughput(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    note = f"Global batches of {BATCH_SIZE}, and one thread a rank. Only fastdist synchronizes batch norm."
    for ranks in options.ranks or ([2] if options.quick else [2, 4]):
        targets = [Target(2.0, "mlp"), Target(1.6, "cnn"), Target(1.4, "resnet")]
        table = Table("train.py", counted(ranks, "rank"), {}, targets, unit="samples/s", note=note)
        for job in jobs[:1] if options.quick else jobs:
            results = job.rounds([OURS, DDP], ranks, job.steps, options)
            table.rows[job.model] = row_of(results, "samples_per_second")
        yield table


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions, or True if that is unknown."""
    cpuinfo = Path("/proc/cpuinfo")
    return not cpuinfo.exists() or "bf16" in cpuinfo.read_text()


def one_process(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    """Compare a rank on each core with each peer that uses all the cores in one process."""
    cores = max(options.ranks or [len(usable_cores())])
    rows, work = {}, {}
    native = has_bfloat16()
    # Starting the peers is most of a quick run.
    peers = ["torch"] if options.quick else [*FLOAT32, *(BFLOAT16 if native else ())]
    if options.quick and len(jobs) > 1:
        jobs = jobs[1:2]
    for job in jobs:
        results = job.rounds([OURS, THREADS, *peers], cores, job.steps, options)
        if not (native or options.quick):
            once = replace(options, rounds=1)
            results = job.rounds([OURS, *BFLOAT16], cores, EMULATED_STEPS, once) | results
        rows[job.model] = row_of(results, "samples_per_second")
        if "torch" in results:
            work[job.model] = results["torch"][0]["flops_per_example"]

    def table(title: str, rivals: Iterable[str], *targets: Target, note: str = "") -> Table:
        kept = {m: {name: row[name] for name in (OURS, *rivals) if name in row} for m, row in rows.items()}
        return Table(title, counted(cores, "core"), kept, list(targets), unit="samples/s", note=note)

    note = f"A peer under {LEAST_SHARE_OF_LEADER:.0%} of the best one's speed gets no further rounds."
    targets = Target(1.6, "mlp"), Target(2.7, "cnn"), Target(1.9, "resnet"), Target(1.1, rival="torch")
    yield table("train.py against one process", FLOAT32, *targets, note=note)
    targets = Target(1.1, "mlp"), Target(1.8, "cnn"), Target(1.25, "resnet")
    note = "fastdist is in float32."
    if not native:
        note += " This CPU lacks bfloat16, so the peers got one short round."
    yield table("train.py against bfloat16 autocast", BFLOAT16, *targets, note=note)
    pairs = {model: {OURS: row[THREADS], "a rank on each": row[OURS]} for model, row in rows.items()}
    yield Table("one process on all cores", counted(cores, "core"), pairs, [Target(0.9)], unit="samples/s")
    if work:
        peak = bandwidth.peak(options, cores)
        shares = {m: {OURS: rows[m][OURS].times(flops / 1e9), "peak": peak} for m, flops in work.items()}
        note = (
            "Convolutions count as direct ones, though Winograd's method needs a quarter of their products."
        )
        yield Table("share of the peak", counted(cores, "core"), shares, [], "share", "GFLOP/s", note=note)


def python(jobs: Sequence[Job], options: Options) -> Iterator[Table]:
    for ranks in options.ranks or ([2] if options.quick else [2, 4]):
        rows = {
            job.model: row_of(job.rounds([OURS, FIT, LOOP], ranks, job.steps, options), "samples_per_second")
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


def _repeated(dataset: Dataset, count: int, path: Path) -> Path:
    """Write the data set with its training examples repeated up to so many."""
    train, test, rows = dataset.train, dataset.test, np.arange(count) % len(dataset.train)
    arrays = {"x_train": train.examples.take(rows), "y_train": train.targets[rows]}
    if test is not None:
        arrays |= {"x_test": test.examples.take(slice(None)), "y_test": test.targets}
    np.savez(path, **arrays)
    return path


def prepare(model: str, options: Options, folder: Path, *, for_speed: bool = True) -> Job:
    from fastdist._cli.networks import NETWORKS, build_network

    data = _find_data(options)
    try:
        dataset = load_dataset(data, fd.Communicator(None), form=NETWORKS[model].takes)
    except DataError as error:
        raise RunError(f"--data: {error}") from error
    network = build_network(model, dataset.inputs.shape, *dataset.targets.output_shape)
    steps = min(QUICK_STEPS, len(dataset.train) // BATCH_SIZE) if options.quick else STEPS[model]
    if for_speed and steps * BATCH_SIZE > len(dataset.train):
        data = _repeated(dataset, steps * BATCH_SIZE, folder / f"{model}-data.npz")
    job = Job(model, data, folder / f"{model}.npz", steps)
    np.savez(job.weights, *(parameter.numpy() for parameter in network.parameters()))
    return job


def run(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        for name, section in zip(SECTIONS, (throughput, one_process, python, footprint), strict=True):
            if options.wants(name):
                for_speed = section is not footprint
                jobs = [
                    prepare(model, options, Path(folder), for_speed=for_speed) for model in options.models
                ]
                yield from section(jobs, options)
