import pytest

from fastdist._cli import _as_flag
from fastdist._util.wording import spelled_by
from tests.data.files import text_of


@pytest.fixture
def as_flags():
    """Messages name the command's flags."""
    with spelled_by(_as_flag):
        yield


@pytest.fixture
def write(tmp_path):
    """Write a dict of columns, a text or bytes as a table's file."""

    def write(content, name="table.csv", **dialect):
        if name.endswith(".parquet"):
            pytest.importorskip("pyarrow")
            pytest.importorskip("pandas").DataFrame(content).to_parquet(tmp_path / name)
            return tmp_path / name
        content = text_of(content, **dialect) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
