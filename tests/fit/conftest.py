import pytest

from fastdist._util import randomness
from tests.cli.conftest import one_blas_thread, without_matplotlib  # noqa: F401


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(randomness, "_keys", {})
    randomness.set_seed(0)
