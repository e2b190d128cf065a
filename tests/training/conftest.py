import pytest

from fastdist import _random
from tests.cli.conftest import one_blas_thread, without_matplotlib  # noqa: F401


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(_random, "_keys", {})
    _random.set_seed(0)
