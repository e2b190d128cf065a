"""Imports go one way, and importing fastdist is light."""

import ast
import collections
import graphlib
import re
import shutil

from tests.support.launch import ROOT, launch

# Each part may import only those before it.
PARTS = [
    "_core",
    "_kernels",
    "_arguments",
    "_wording",
    "_files",
    "_forks",
    "_from_json",
    "_limits",
    "_migrations",
    "_pickling",
    "_random",
    "_threads",
    "_backend",
    "_comm",
]
PARTS += ["_config", "_ops", "_distribute", "_averages", "nn", "_checkpoint", "_data"]
PARTS += ["_migrations.run_tables", "_migrations.run_data", "_training", "_cli"]
PARTS += ["torch", "__init__", "__main__"]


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


# The only private attributes that one part of fastdist may use of another's.
SHARED_ATTRIBUTES = {
    ("_backend", "_as_array"),  # how a Variable, which comes later, passes for an array
}


def private_names(path):
    """Those that the file's classes define, and those that it looks up on anything but itself."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ClassDef):
            for item in node.body:
                targets = getattr(item, "targets", [getattr(item, "target", item)])
                defined |= {getattr(target, "id", getattr(target, "name", "")) for target in targets}
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
        elif isinstance(node, ast.Call) and re.search(r"attr(getter)?$", ast.unparse(node.func)):
            texts = [a.value for a in node.args if isinstance(a, ast.Constant) and isinstance(a.value, str)]
            used |= {name for text in texts for name in text.split(".")}
    return ({name for name in names if re.match("_[a-z]", name)} for names in (defined, used))


def test_parts_leave_each_others_private_attributes_alone():
    defined, used = collections.defaultdict(set), set()
    for path in (ROOT / "fastdist").rglob("*.py"):
        own, looked_up = private_names(path)
        defined[part_of(path)] |= own
        used |= {(part_of(path), name) for name in looked_up}
    ours = set().union(*defined.values())
    assert {(part, name) for part, name in used if name in ours - defined[part]} == SHARED_ATTRIBUTES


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
