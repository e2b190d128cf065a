import os
import subprocess
import sys

import pytest

from bench import gpu
from bench.options import Options
from bench.processes import RunError
from fastdist._backend import cuda
from tests.support.launch import ROOT


def test_the_gpu_suite_fills_its_tables(cupy):
    tables = list(gpu.run(Options(quick=True, device="gpu", peers=[], shapes=[[4, 8, 2, 2]], rounds=1)))
    assert [len(table.rows) for table in tables] == [2] * 4
    assert all(table.columns == ["fastdist", "copy"] and "No cuDNN" in table.note for table in tables)


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["real"], indirect=True)
def test_cudnn_agrees_with_the_kernels(cupy):
    pytest.importorskip("torch")
    options = Options(quick=True, device="gpu", peers=["torch"])
    if not gpu.has_cudnn(options):
        pytest.skip("PyTorch was built without CUDA")
    assert [table.columns[1] for table in gpu.run(options)] == ["cuDNN"] * 4 + ["torch"] * 3 + [
        "a plain loop"
    ]


def test_without_a_gpu_it_says_so(emulated, monkeypatch):
    monkeypatch.setattr(cuda, "_backends", {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RunError, match="none is usable"):
        next(gpu.run(Options(device="gpu")))


def test_the_gpu_script_fails_at_once_without_a_gpu():
    env = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.run([ROOT / ".ci" / "gpu"], env=env, capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stdout) == (2, "")
    assert job.stderr.startswith("No usable GPU: ")
