"""A job never mistakes itself for one process, whatever started it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fastdist as fd
from tests.support.launch import ROOT, launch, launcher, started

SIZE = "import fastdist as fd; print(f'size {fd.world().all_reduce(1)}', flush=True)"
ENVIRONMENT = """
import json, os, fastdist as fd
if fd.world().rank == 0:
    print(json.dumps(dict(os.environ)))
"""
SUBMITS = """
import subprocess, sys, fastdist as fd
if fd.world().rank == 0:
    subprocess.run(sys.argv[1:], check=True, timeout=60)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FASTDIST_TIMEOUT": "90"}


def test_a_job_that_a_rank_starts_has_its_own_ranks():
    job = launch(2, "-c", SUBMITS, *launcher()[0], "-n", 2, sys.executable, "-c", SIZE)
    assert job.stdout.count("size 2") == 2, job.stdout + job.stderr


@pytest.mark.parametrize(("mpi", "ranks"), [("mpich", 2), ("mpich", 3), ("openmpi", 3)])
def test_so_has_one_that_gets_a_ranks_environment_later(mpi, ranks):
    inherited = json.loads(launch(2, "-c", ENVIRONMENT).stdout)
    job = launch(ranks, "-c", SIZE, env=inherited, mpi=mpi)
    assert job.stdout.count(f"size {ranks}") == ranks, job.stdout + job.stderr


@pytest.mark.parametrize(
    "inherited",
    [{"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "RANK": "0"}, {"OMPI_COMM_WORLD_SIZE": "1"}],
    ids=["torchrun's worker", "a rank that was alone"],
)
def test_so_has_one_that_another_launchers_process_starts(inherited):
    job = launch(2, "-c", SIZE, env=inherited)
    assert job.stdout.count("size 2") == 2, job.stdout + job.stderr


def test_info_names_the_library_that_a_job_would_load():
    job = launch(None, "-m", "fastdist", "info")
    assert "MPI: not started; a job would load MPICH " in job.stdout, job.stderr
    job = launch(None, "-m", "fastdist", "info", env={"MPI4PY_LIBMPI": "absent.so"})
    assert "would load none" in job.stdout and "pip install mpich" in job.stdout, job.stderr


UNDER_TORCHRUN = """
import subprocess, sys, unittest
import numpy as np, fastdist as fd
from fastdist import nn

raises = unittest.TestCase().assertRaisesRegex
comm = fd.world()
assert fd.moments([[float(comm.rank)]], comm="auto").mean == 0.5
assert (comm.split(0).all_reduce(1), comm.split(comm.rank).size) == (2, 1)
assert fd.MultiWorkerMirroredStrategy().num_replicas_in_sync == 2
assert [len(rows) for rows in fd.ShardedSampler(4, 4, comm="auto")] == [2]
if comm.rank == 0:
    subprocess.run([sys.executable, "-c", "import fastdist as fd; assert fd.world().size == 1"], check=True)

def weights(comm):
    x = np.random.default_rng(0).normal(size=(40, 3))
    network = nn.Sequential(nn.Dense(3, 4, seed=0), nn.BatchNorm(4), nn.Dense(4, 2, seed=0))
    return fd.fit(network, (x, x[:, 0] > 0), epochs=2, comm=comm).history[-1]["weights"]

assert weights("auto") == weights(None)

import torch, torch.distributed as dist, fastdist.torch as fdt
assert fdt.global_mean(torch.tensor([float(comm.rank)])) == 0.5
dist.init_process_group("gloo")  # which is still the program's to do
assert fd.world() is fdt.communicator() and fd.world().all_reduce(1) == 2
dist.destroy_process_group()

class ByHand(torch.nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)

with raises(ValueError, "Not synchronized: the model.*lazy.*strict=False"):
    fdt.convert(torch.nn.LazyBatchNorm1d())
with raises(RuntimeError, "Not synchronized.*strict=False"):
    fdt.convert(ByHand(2))(torch.ones(2, 2))
with unittest.TestCase().assertWarnsRegex(UserWarning, "Not synchronized"):
    fdt.convert(torch.nn.LazyBatchNorm1d(), strict=False)
with unittest.TestCase().assertWarnsRegex(UserWarning, "Not synchronized"):
    fdt.convert(ByHand(2), strict=False)(torch.ones(2, 2))

torch.manual_seed(comm.rank)
layer = torch.nn.Linear(3, 3)
fdt.average_gradients(layer)
with raises(fd.CollectiveError, "different values of weight.*broadcast_state"):
    fdt.average_gradients(layer)
fdt.broadcast_state(layer)
for _ in range(40):
    fdt.average_gradients(layer)
layer.bias.data += comm.rank
with raises(fd.CollectiveError, "different values of bias"):
    for _ in range(32):
        fdt.average_gradients(layer)

part = comm.split(0)
fd.ShardedSampler(4, 4, comm="auto", seed=comm.rank)
with raises(fd.CollectiveError, "ShardedSamplers that differ"):
    part.barrier()
print("passed", flush=True)
"""


def test_auto_means_torchruns_ranks_everywhere(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    job = launch(None, *TORCHRUN, tmp_path / "job.py", env=ON_LOOPBACK)
    assert (job.returncode, job.stdout.count("passed")) == (0, 2), job.stdout + job.stderr


def test_so_it_does_under_a_launcher_that_only_sets_torchs_variables():
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {**ON_LOOPBACK, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with started(None, "-c", SIZE, env=env | {"RANK": "1"}) as other:
        job = launch(None, "-c", SIZE, env=env | {"RANK": "0"})
        assert (job.stdout, other.communicate(timeout=60)[0]) == ("size 2\n",) * 2, job.stderr


TRAINS = """
import os, sys, numpy as np, fastdist as fd

def on_epoch(metrics):
    open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()

x = np.random.default_rng(0).normal(size=(40, 3))
fd.fit(fd.nn.Dense(3, 2), (x, x[:, 0] > 0), epochs=10**6, checkpoint_every=10**9, on_epoch=on_epoch,
       out=f"{sys.argv[1]}/run")
"""


def is_running(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's end")
def test_sigusr1_to_torchrun_leaves_no_worker_behind(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(TRAINS)
    command, workers = [sys.executable, *TORCHRUN, tmp_path / "job.py", tmp_path], []
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(command, env=os.environ | ON_LOOPBACK, cwd=ROOT, stdout=log, stderr=log)
    try:
        assert wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2, 100), (tmp_path / "log").read_text()
        workers = [int(path.stem) for path in tmp_path.glob("*.pid")]
        job.send_signal(signal.SIGUSR1)
        assert wait_until(lambda: not any(map(is_running, workers)), 30)
        assert fd.load_checkpoint(tmp_path / "run" / "checkpoint.safetensors")["step"] > 0
    finally:
        job.terminate()
        job.wait(30)
        for pid in filter(is_running, workers):
            os.kill(pid, signal.SIGKILL)
