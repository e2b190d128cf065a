import pytest

from tests.cuda import emulator, gpus


@pytest.fixture(params=gpus.KINDS)
def cupy(request):
    """The stand-in and, with `-m gpu`, the real CuPy."""
    with gpus.cupy_of(request.param) as module:
        yield module


@pytest.fixture
def emulated():
    """The stand-in alone, for what only it can show."""
    with emulator.installed() as module:
        module.cuda.waits.clear()
        module.cuda.launches.clear()
        yield module
