import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fastdist as fd
from tests.cli.commands import (
    arguments_for,
    assert_same_run,
    metrics_in,
    rank_pids,
    read_until,
    run_here,
    run_on,
)
from tests.data.files import clean_arrays, write_npy
from tests.support.launch import ROOT, launcher, started

FOREVER = ("--epochs", 10**6)


def command(data, out, *words):
    """Six steps an epoch, the last of them short."""
    return ["train", "--data", data, "--batch-size", 7, "--out", out, "--resume", *words]


def saved_step(folder):
    return fd.load_checkpoint(folder / "checkpoint.safetensors")["step"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_data):
    folder = tmp_path_factory.mktemp("resumed")

    def run(name, dtype, *words):
        return command(small_data, folder / name, "--model", "cnn", "--epochs", 4, "--dtype", dtype, *words)

    run_on(
        4,
        *(run(f"unbroken-{dtype}", dtype) for dtype in ("float32", "float64")),
        *(run("broken", "float32", "--max-steps", step) for step in (2, 4, 6, 9)),
        *(run(f"4-to-{ranks}", "float64", "--max-steps", 9) for ranks in (3, 1)),
    )
    shutil.copytree(folder / "broken", folder / "stopped")
    run_on(4, run("broken", "float32"))
    run_on(3, run("4-to-3", "float64"))
    run_on(None, run("4-to-1", "float64"))
    return folder


def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(runs):
    assert_same_run(runs / "broken", runs / "unbroken-float32")


@pytest.mark.parametrize("ranks", [3, 1])
def test_a_run_resumes_on_fewer_ranks(runs, ranks):
    assert_same_run(runs / f"4-to-{ranks}", runs / "unbroken-float64", 1e-8)


def test_no_epoch_is_lost_or_doubled(runs):
    assert [(line["epoch"], line["step"]) for line in metrics_in(runs / "stopped")] == [(1, 6), (2, 9)]
    assert [(line["epoch"], line["step"]) for line in metrics_in(runs / "broken")] == [
        (epoch, 6 * epoch) for epoch in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize("steps", [6, 8])
def test_resuming_a_finished_run_only_restores_its_outputs(tmp_path, small_data, capsys, steps):
    assert run_here(*command(small_data, tmp_path / "a", "--max-steps", steps)) == 0
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a" / "checkpoint.safetensors", tmp_path / "b")
    assert run_here(*command(small_data, tmp_path / "b", "--max-steps", 6)) == 0
    assert f"has already taken {steps} steps" in capsys.readouterr().out
    assert_same_run(tmp_path / "b", tmp_path / "a")


def test_resuming_with_other_options_is_refused_by_name(tmp_path, small_data, capsys):
    out = tmp_path / "run"
    assert run_here(*command(small_data, out, "--max-steps", 2)) == 0
    before, edited = {path: path.read_bytes() for path in out.iterdir()}, clean_arrays()
    edited["x_train"][3, 5, 5] += 1
    for flag, value in {
        "--model": "cnn",
        "--data": write_npy(tmp_path / "edited", edited),
        "--batch-size": 8,
        "--optimizer": "adamw",
        "--dtype": "float64",
        "--seed": 1,
        "--schedule": "cosine",
        "--weight-decay": 0.1,
    }.items():
        assert run_here(*command(small_data, out, flag, value)) == 1
        assert f"cannot resume the run in {out}: {flag} " in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert run_here(*command(write_npy(tmp_path / "moved", clean_arrays()), out, "--max-steps", 3)) == 0


def test_a_damaged_or_alien_checkpoint_is_not_taken_for_a_fresh_start(tmp_path, small_data, capsys):
    path = tmp_path / "checkpoint.safetensors"
    fd.save_checkpoint(path, {"step": 3})
    assert run_here(*command(small_data, tmp_path)) == 1
    assert "was not written by `fastdist train`" in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[:50])
    assert run_here(*command(small_data, tmp_path)) == 1
    assert "truncated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "mpi", "receiver"),
    [("SIGUSR1", "mpich", "launcher"), ("SIGUSR1", "openmpi", "launcher"), ("SIGTERM", "mpich", "one rank")],
)
def test_a_signal_saves_and_stops_all_ranks_at_one_step(tmp_path, small_data, name, mpi, receiver):
    # Nothing but the signal makes this run save.
    words = command(small_data, tmp_path / "stopped", *FOREVER, "--checkpoint-every", 10**9)
    with started(2, *arguments_for(words), mpi=mpi) as job:
        pids = rank_pids(read_until(job, "epoch"))
        os.kill(job.pid if receiver == "launcher" else pids[1], getattr(signal, name))
        output, errors = job.communicate(timeout=60)
    assert job.returncode == 0, errors
    step = saved_step(tmp_path / "stopped")
    assert f"Stopped by {name} at step {step} " in output
    assert metrics_in(tmp_path / "stopped")[-1]["step"] == step
    run_on(
        2,
        *(
            command(small_data, tmp_path / run, *FOREVER, "--max-steps", step + 3)
            for run in ("stopped", "whole")
        ),
    )
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_ctrl_c_ends_the_job_without_a_traceback(tmp_path, small_data):
    with started(2, *arguments_for(command(small_data, tmp_path, *FOREVER))) as job:
        read_until(job, "epoch")
        job.send_signal(signal.SIGINT)
        _, errors = job.communicate(timeout=20)
    assert job.returncode != 0
    assert "Traceback" not in errors
    assert saved_step(tmp_path) >= 6


def pause_within_a_save(pid, folder):
    """Leave the process stopped while it has a file half written."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if not any(folder.glob(".*")):
            time.sleep(0.001)
            continue
        os.kill(pid, signal.SIGSTOP)
        while "(stopped)" not in Path(f"/proc/{pid}/status").read_text():
            time.sleep(0.001)
        if any(folder.glob(".*")):
            return
        os.kill(pid, signal.SIGCONT)
    raise AssertionError("the run never saved")


@pytest.mark.parametrize(("ranks", "kills"), [(None, 10), pytest.param(4, 30, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_while_saving_every_step_loses_nothing(tmp_path, small_data, ranks, kills):
    out, chance, steps, interrupted_saves = tmp_path / "killed", random.Random(0), [0], 0
    for kill in range(kills):
        with started(
            ranks, *arguments_for(command(small_data, out, *FOREVER, "--checkpoint-every", 1))
        ) as job:
            lines = read_until(job, "Starting", "Resuming")
            assert (f"at step {steps[-1]} " if steps[-1] else "Starting") in lines[-1]
            pids = rank_pids(lines)
            time.sleep(chance.uniform(0, 0.1))
            victim = chance.choice(list(pids.values()))
            if kill % 3 == 2:  # by the clock alone, every kill on a busy machine might miss the saves
                victim = pids[0]
                pause_within_a_save(victim, out)
            os.kill(victim, signal.SIGKILL)
            job.communicate(timeout=60)
        interrupted_saves += any(out.glob(".*"))
        steps.append(saved_step(out) if (out / "checkpoint.safetensors").exists() else 0)
    assert steps == sorted(steps)
    assert interrupted_saves >= kills // 3
    last = ("--max-steps", steps[-1] + 7, "--checkpoint-every", 10**9)
    run_on(ranks, *(command(small_data, folder, *FOREVER, *last) for folder in (out, tmp_path / "whole")))
    assert_same_run(out, tmp_path / "whole")
    assert not any(out.glob(".*"))


def test_a_full_disk_stops_the_run_and_leaves_the_earlier_checkpoint_whole(tmp_path, small_data):
    earlier, disk, after = tmp_path / "earlier", tmp_path / "disk", tmp_path / "after"
    disk.mkdir()
    private = ["unshare", "--map-root-user", "--mount"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, "mount", "-t", "tmpfs", "x", disk]).returncode
    ):
        pytest.skip("cannot mount a small file system of our own")
    assert run_here(*command(small_data, earlier, "--epochs", 1)) == 0
    size = sum(path.stat().st_size for path in earlier.iterdir()) + 500_000
    script = (
        'mount -t tmpfs -o size=$SIZE x disk && cp earlier/* disk && "$@"; s=$?; cp -a disk after; exit $s'
    )
    job = subprocess.run(
        [*private, "sh", "-c", script, "sh", *launcher()[0], "-n", "2", sys.executable, ROOT / "train.py"]
        + [str(word) for word in command(small_data, disk)[1:]],
        cwd=tmp_path,
        env={**os.environ, "SIZE": str(size)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (job.returncode, job.stderr.count("\n")) == (1, 1), job.stderr
    assert "cannot write" in job.stderr and "No space left" in job.stderr
    assert sorted(os.listdir(after)) == sorted(os.listdir(earlier))
    assert (after / "checkpoint.safetensors").read_bytes() == (
        earlier / "checkpoint.safetensors"
    ).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_memory_is_flat_over_10_000_steps(tmp_path, model):
    def megabytes(pid):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024

    words = [
        "train",
        "--model",
        model,
        "--batch-size",
        16,
        "--epochs",
        999,
        "--out",
        tmp_path,
    ]  # 90 steps each
    with started(2, *arguments_for(words)) as job:
        pids, sizes = rank_pids(read_until(job, "Starting")).values(), []
        for epoch in range(1, 123):
            read_until(job, f"epoch {epoch:3}/")
            sizes.append([megabytes(pid) for pid in pids])
    # The least of each ten readings, since rank 0's buffers for a checkpoint come and go.
    growth = np.diff(np.reshape(sizes[2:], (12, 10, 2)).min(axis=1), axis=0)
    # A leak shows in every stretch, here from 60 bytes a step; an allocator grows once, by up to a huge page.
    assert np.median(growth, axis=0).max() < 0.05, growth
    assert growth.sum(axis=0).max() < 5, growth
