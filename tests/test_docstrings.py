"""Every public name has a docstring, and every example in the package runs."""

import doctest
import inspect

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (fd, nn)
    for name in module.__all__
    if name != "nn"
}


def documented():
    found = dict(PUBLIC)
    classes = [item for item in PUBLIC.values() if inspect.isclass(item)] + [type(fd.get_replica_context())]
    for kind in classes:
        for name, member in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                found[member.__qualname__] = member
    return found


@pytest.mark.parametrize("name", documented())
def test_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = documented()[name].__doc__
    assert text
    examples = doctest.DocTestParser().get_doctest(text, {"np": np, "fd": fd, "nn": nn}, name, None, 0)
    assert examples.examples or name not in PUBLIC
    assert doctest.DocTestRunner().run(examples).failed == 0
