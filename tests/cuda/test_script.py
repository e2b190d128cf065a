"""`.ci/gpu`'s steps, with stand-ins for Python and CMake that only record how they are called."""

import os
import shutil
import subprocess

import pytest

from tests.support.launch import ROOT

PYTHON = """#!/bin/sh
echo "python $* as root: $OMPI_ALLOW_RUN_AS_ROOT$OMPI_ALLOW_RUN_AS_ROOT_CONFIRM" >>"$CALLS"
case "$*" in *getDeviceProperties*) echo "a stand-in" ;; *test_train_py*) exit 1 ;; esac
"""


@pytest.fixture
def run(tmp_path):
    for folder in (".ci", "bin", "fastdist", "bench", "tests", "docs", "examples", "cmake"):
        (tmp_path / folder).mkdir()
    for name in ("README.md", "train.py", "pyproject.toml", "CMakeLists.txt"):
        (tmp_path / name).touch()
    shutil.copy(ROOT / ".ci" / "gpu", tmp_path / ".ci")
    for name, text in {"python3": PYTHON, "cmake": '#!/bin/sh\necho "cmake $1" >>"$CALLS"\n'}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")}

    def run(*words):
        command = [tmp_path / ".ci" / "gpu", *words]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


def test_each_step_fits_ten_minutes_and_so_do_the_first_three(run):
    limits = {line.split()[0]: int(line.split()[1]) for line in run("--list").stdout.splitlines()}
    assert list(limits)[:3] == ["build", "kernels", "train"]
    assert max(sum(list(limits.values())[:3]), *limits.values()) < 600
    assert (run("kernel").returncode, "build kernels train" in run("kernel").stderr) == (2, True)


def test_named_steps_share_a_build_and_a_report_in_the_chosen_folder(run, tmp_path):
    (tmp_path / "my results").mkdir()
    (tmp_path / "my results" / "mine.txt").touch()
    assert run("--out", "my results", "kernels").returncode == 0
    assert run("--out", "my results", "train", "benchmark").returncode == 1
    report, calls = (tmp_path / "my results" / "report.md").read_text(), (tmp_path / "calls").read_text()
    for line in (
        "build: passed",
        "kernels: passed",
        "train: FAILED",
        "library: not run",
        "benchmark: passed",
    ):
        assert f"- {line}" in report
    assert (tmp_path / "my results" / "mine.txt").exists()
    assert calls.count("cmake --build") == 1
    assert all(line.endswith("as root: 11") for line in calls.splitlines() if "pytest" in line)
    (tmp_path / "train.py").write_text("changed")
    run("kernels")
    assert (tmp_path / "calls").read_text().count("cmake --build") == 2
