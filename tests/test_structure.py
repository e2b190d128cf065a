"""Imports go one way, and importing fastdist is light."""

import ast
import shutil

from tests.support.launch import ROOT, launch

# Each part may import only those before it.
PARTS = ["_core", "_kernels", "_arguments", "_forks", "_threads", "_backend", "_comm", "_config", "_ops"]
PARTS += ["_distribute", "nn", "_io", "_cli", "torch", "__init__", "__main__"]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for first, second, *_ in (f"{name}.__init__".split(".") for name in names):
            if first == "fastdist":
                yield second if second in PARTS else "__init__"


def test_imports_go_one_way():
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in (ROOT / "fastdist").rglob("*.py")
        for part in imported_parts(path)
        if PARTS.index(part) > PARTS.index(path.relative_to(ROOT / "fastdist").parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_importing_and_using_one_process_loads_no_heavy_package():
    code = (
        "import sys, fastdist as fd; fd.moments([[1.0]], comm='auto'); fd.MultiWorkerMirroredStrategy();"
        "print(sorted({'mpi4py', 'torch', 'cupy', 'matplotlib', 'ml_dtypes'} & set(sys.modules)))"
    )
    job = launch(None, "-c", code)
    assert job.stdout == "[]\n", job.stderr


def test_a_source_folder_without_the_compiled_modules_says_what_to_do(tmp_path):
    shutil.copytree(ROOT / "fastdist", tmp_path / "fastdist", ignore=shutil.ignore_patterns("*.so"))
    job = launch(None, "-S", "-c", "import fastdist", cwd=tmp_path)
    assert "pip install -e ." in job.stderr
