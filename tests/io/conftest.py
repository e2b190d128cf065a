import pytest

from fastdist._cli import _as_flag
from fastdist._wording import spelled_by


@pytest.fixture
def as_flags():
    """Messages name the command's flags."""
    with spelled_by(_as_flag):
        yield
