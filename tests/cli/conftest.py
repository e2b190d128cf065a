import sys

import pytest
from threadpoolctl import threadpool_limits

from tests.data.files import clean_arrays, write_npz


@pytest.fixture(autouse=True)
def without_matplotlib(monkeypatch):
    """Drawing takes longer than these runs. The launch of train.py covers it."""
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


@pytest.fixture(autouse=True, scope="package")
def one_blas_thread():
    """On such small products more threads only wait for each other, at length on a busy machine."""
    with threadpool_limits(1, "blas"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """40 examples of 6x6 in 4 classes."""
    return write_npz(tmp_path_factory.mktemp("small") / "data", clean_arrays())
