"""The docs' script and other steps on a real Slurm of one node, in namespaces of its own.

It needs root, and Debian's slurmctld, slurmd, slurm-client, libpmix-dev, openmpi-bin and iproute2.
"""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.cli.commands import assert_same_run
from tests.data.files import clean_arrays, write_npy
from tests.support.launch import ROOT, launcher

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5  # a requeued job waits this long
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores}
PartitionName=all Nodes=ALL Default=YES
"""
DAEMONS = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves no IPv4 name while 127.0.0.1 is the only address
mkdir -p state spool
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
timeout 30 sh -c 'until sinfo -ho %T 2>&1 | grep -qx idle; do sleep 0.2; done' || { tail ./*.log; exit; }
"""
SLOW_NETWORK = """
import os, time
from fastdist import nn

class Slow(nn.Flatten):
    def forward(self, x, training):
        time.sleep(os.path.exists("slow") and training)
        return super().forward(x, training)

def make(shape, outputs):
    return nn.Sequential(Slow(), nn.Dense(shape[0] * shape[1] * shape[2], outputs))
"""


@pytest.fixture
def on_slurm(tmp_path):
    """Runs a shell script there. Its end is that of the namespaces, and so of the daemons."""
    cores = os.cpu_count()
    if os.geteuid() or cores < 2 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip"])):
        pytest.skip("it needs root, two cores, Slurm and iproute2")
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=tmp_path, cores=cores))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    shutil.copy(ROOT / "train.py", tmp_path)

    def run(script, mpi):
        env = {**os.environ, **launcher(mpi)[1], "SLURM_CONF": str(tmp_path / "slurm.conf")}
        namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        words = [*namespaces, "bash", "-c", DAEMONS + script]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(words, env=env, cwd=tmp_path, text=True, timeout=300, **options).stdout

    return run


def test_the_script_of_the_docs_saves_before_the_time_limit_and_goes_on_once_requeued(on_slurm, tmp_path):
    (script,) = re.findall(r"```sh\n(#!.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    flags = "--epochs 200 --model slow.py:make"
    (tmp_path / "job").write_text(script.replace("module load openmpi", "").replace("--epochs 100", flags))
    (tmp_path / "slow.py").write_text(SLOW_NETWORK)
    write_npy(tmp_path / "data", clean_arrays())
    output = on_slurm(
        f"""
        touch slow
        sbatch --nodes=1 --ntasks-per-node=2 --cpus-per-task=1 --time=00:03:30 job
        until scontrol show job 1 | grep -qE 'Restarts=1|FAILED|COMPLETED'; do sleep 0.5; done
        rm slow
        while [ -n "$(squeue -h)" ]; do sleep 0.5; done
        scontrol show job 1
        cat slurm-1.out
        srun -n 2 --mpi=pmix .venv/bin/python train.py --data data {flags} --out unbroken >/dev/null
        """,
        "openmpi",
    )
    assert re.search(r"JobState=COMPLETED.*Restarts=1.*ExitCode=0:0", output, re.DOTALL), output
    story = r"on 2 cpu ranks.*Stopped by SIGUSR1 at step (\d+) .*Resuming the run in runs/1 at step \1 of 200"
    assert re.search(story, output, re.DOTALL), output
    assert_same_run(tmp_path / "runs" / "1", tmp_path / "unbroken")


@pytest.mark.parametrize(("mpi", "plugin"), [("mpich", "pmi2"), ("openmpi", "pmix")])
def test_steps_that_are_mpi_jobs_and_steps_that_are_not(on_slurm, tmp_path, mpi, plugin):
    (tmp_path / "size.py").write_text("import fastdist as fd\nprint(f'size {fd.world().size}')")
    step = "srun -n 2 --kill-on-bad-exit --mpi={} .venv/bin/python size.py; echo =====\n"
    script = step.format(plugin) + step.format("none") + "FASTDIST_MPI=0 " + step.format("none")
    together, refused, alone, _ = on_slurm(script, mpi).split("=====\n")
    assert together.split() == ["size", "2"] * 2, together
    assert "FASTDIST_MPI=0" in refused and "--mpi=" in refused, refused
    assert alone.split() == ["size", "1"] * 2, alone


def test_torchrun_in_each_task_of_a_step(on_slurm, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "size.py").write_text("import fastdist as fd\nprint(f'size {fd.world().size}')")
    torchrun = (
        ".venv/bin/python -m torch.distributed.run --master-addr 127.0.0.1 --master-port 2950$SLURM_PROCID"
    )
    output = on_slurm(f"srun -n 2 sh -c '{torchrun} size.py'", "mpich")
    assert output.count("size 1") == 2, output
