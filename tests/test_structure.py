"""Imports go one way, and importing fastdist is light."""

import ast
import collections
import graphlib
import shutil

import fastdist as fd
from tests.support.launch import ROOT, launch

# Each part may import only those before it.
PARTS = ["_core", "_kernels", "_util", "_migrations", "_backend", "_comm", "_config", "_ops", "_strategy"]
PARTS += ["_averages", "nn", "_checkpoint", "_data", "_migrations.run_tables", "_migrations.run_data"]
PARTS += ["_model", "_fit", "_program", "torch", "__init__", "_cli", "__main__"]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_named(module):
    names = [*module.split(".")[1:], "__init__"]
    return next((name for name in (".".join(names[:2]), names[0]) if name in PARTS), "__init__")


def imported_parts(path):
    return (part_named(name) for name in imported_names(path) if name.split(".")[0] == "fastdist")


def part_of(path):
    part = part_named(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert part != "__init__" or path == ROOT / "fastdist/__init__.py", f"{path} is in none of PARTS"
    return part


def test_imports_go_one_way():
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in (ROOT / "fastdist").rglob("*.py")
        for part in imported_parts(path)
        if PARTS.index(part) > PARTS.index(part_of(path))
    ]
    assert upward == []


def test_the_command_imports_only_public_names():
    public = {"fastdist", *(f"fastdist.{name}" for name in fd.__all__)}
    public |= {f"fastdist.nn.{name}" for name in fd.nn.__all__}
    private = [
        f"{path.name} imports {name}"
        for path in (ROOT / "fastdist/_cli").rglob("*.py")
        for name in imported_names(path)
        if name.split(".")[0] == "fastdist" and name not in public and part_named(name) != "_cli"
    ]
    assert private == []


def test_the_command_touches_no_private_attribute_but_its_own():
    private = [
        f"{path.name} uses {ast.unparse(node)}"
        for path in (ROOT / "fastdist/_cli").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and node.attr != "__name__"
        and ast.unparse(node) != "error.__traceback__"
        and ast.unparse(node.value) != "self"
    ]
    assert private == []


def test_importing_and_using_one_process_loads_no_heavy_package():
    code = (
        "import sys, fastdist as fd; fd.moments([[1.0]], comm='auto'); fd.MultiWorkerMirroredStrategy();"
        "optional = 'mpi4py torch cupy matplotlib ml_dtypes pyarrow h5py PIL onnx'.split();"
        "print(sorted(set(optional) & set(sys.modules)))"
    )
    job = launch(None, "-c", code)
    assert job.stdout == "[]\n", job.stderr


def test_a_source_folder_without_the_compiled_modules_says_what_to_do(tmp_path):
    shutil.copytree(ROOT / "fastdist", tmp_path / "fastdist", ignore=shutil.ignore_patterns("*.so"))
    job = launch(None, "-S", "-c", "import fastdist", cwd=tmp_path)
    assert "pip install -e ." in job.stderr


def test_no_import_is_circular():
    """Not even one that is made only for type checking, or inside a function."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("fastdist/**/*.py")
    }
    graph = {module: set(imported_names(path)) for module, path in files.items()}
    graph = {
        module: {n for name in names for n in (name, name.rpartition(".")[0])}
        for module, names in graph.items()
    }
    graphlib.TopologicalSorter({module: names & files.keys() for module, names in graph.items()}).prepare()


def test_no_class_name_has_two_meanings():
    names = collections.Counter(
        node.name
        for path in (ROOT / "fastdist").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
