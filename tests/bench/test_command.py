import json
import math
import os
import pkgutil
import shutil
import sys

import pytest

from bench import __main__ as command
from bench import averages, networks, processes
from bench.cases import Case, inputs_for
from bench.contenders import with_numpy
from bench.options import Options
from bench.report import Report
from bench.timing import DisagreementError, check_agreement
from tests.support.launch import launch

ONE_SHAPE = ["kernels", "--quick", "--sections", "float32", "--shapes", "3,5,7", "--threads", "1"]


def test_a_run_names_its_missing_peer_and_can_be_printed_and_drawn_again(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    saved = tmp_path / "run.json"
    with monkeypatch.context() as patch:
        patch.setattr(command, "is_installed", lambda name: name == "numpy")
        assert (
            command.main(
                [*ONE_SHAPE, "--peers", "numpy", "jax", "--data", str(tmp_path), "--json", str(saved)]
            )
            == 0
        )
    printed = capsys.readouterr().out
    assert "Missing peers: jax." in printed

    text = saved.read_text(encoding="utf-8")
    assert str(tmp_path) not in text and str(processes.ROOT) not in text
    for table in json.loads(text)["tables"]:
        assert {label: list(row) for label, row in table["rows"].items()} == {
            "3×5×7 first": ["fastdist", "numpy"],
            "3×5×7 last": ["fastdist", "numpy"],
        }

    assert command.main(["--load", str(saved), "--chart", str(tmp_path / "chart.svg")]) == 0
    assert capsys.readouterr().out == printed
    assert "float32 backward" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


def test_a_failed_worker_fails_the_run_with_its_own_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FASTDIST_ISA", "abacus")
    assert command.main([*ONE_SHAPE, "--peers", "--json", str(tmp_path / "run.json")]) == 1
    output = capsys.readouterr()
    assert "abacus" in output.err and "Failed: kernels." in output.out


def test_a_report_says_which_suites_shared_the_machine():
    report = Report.begin(Options(), [])
    report.foreign_load = {"kernels": 0.01, "training": 0.8}
    assert report.caveats() == ["Other programs disturbed: training."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel", "no suite 'kernel'"),
        ("averages --sections float32", "no section 'float32'"),
        ("--shapes 8,0", "'0' is not a positive integer"),
        ("--shapes 8", "2 to 5 sizes"),
        ("--threads 100000", "usable cores"),
        ("--data nowhere", "does not exist"),
        ("--chart chart.txt", "must end in"),
        ("--load nowhere.json", "not a saved run"),
        ("training --device gpu", "only the kernels suite"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes to cores")
def test_a_worker_gets_as_many_cores_as_threads_and_the_caller_keeps_its_own():
    before = os.sched_getaffinity(0)
    script = "import os; print(len(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])"
    assert list(processes.output_of(["-c", script], threads=1)) == ["1 1\n"]
    assert os.sched_getaffinity(0) == before


def test_the_inputs_expose_a_backward_pass_that_ignores_the_statistics():
    inputs = inputs_for(Case((100_000, 2)))
    shortcut = inputs.dy * inputs.gamma / inputs.x.std(axis=0)
    with pytest.raises(DisagreementError):
        check_agreement({"whole": with_numpy.backward(inputs).call()[:1], "shortcut": [shortcut]}, 2e-2)


def test_the_averaged_variables_are_those_of_resnet50():
    shapes = averages.resnet50_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ResNet-18", 11_689_512),
        ("ResNet-50", 25_557_032),
        ("MobileNetV2", 3_504_872),
        ("ConvNeXt-T", 28_589_128),
        ("DenseNet-121", 7_978_856),
        ("EfficientNet-B0", 5_288_548),
        ("LeNet-5", 61_706),
        ("ResNeXt-50", 25_028_904),
        ("SqueezeNet", 1_248_424),
        ("ViT-Ti", 5_717_416),
    ],
)
def test_a_published_network_has_its_known_number_of_parameters(name, parameters):
    torch = pytest.importorskip("torch")
    network = networks.NETWORKS[name]
    with torch.device("meta"):
        module = pkgutil.resolve_name(f"bench.contenders.{network.builder}")(network.classes)
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters


def test_the_command_finds_the_installed_package_behind_a_clones_sources(tmp_path):
    for folder in ("bench", "fastdist"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__", "results")
        shutil.copytree(processes.ROOT / folder, tmp_path / folder, ignore=ignored)
    job = launch(None, "-m", "bench", *ONE_SHAPE, "--peers", "numpy", "--chart", "chart.svg", cwd=tmp_path)
    assert job.returncode == 0 and "3×5×7 first" in job.stdout, job.stderr
