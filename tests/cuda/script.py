"""The pytest plugin of .ci/gpu, which has to make do with the machine that it finds."""

from unittest import mock

import pytest


def pytest_addoption(parser):
    parser.addoption("--without-mpi", action="store_true", help="skip tests that launch ranks")
    parser.addoption("--one-case-each", action="store_true", help="run only each test's last parameters")


def pytest_configure(config):
    if config.option.without_mpi:  # an mpirun may be there all the same
        reason = "mpi4py or its MPI library is missing"
        mock.patch("tests.support.launch.launcher", lambda *_: pytest.skip(reason)).start()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.one_case_each:
        items[:] = {item.nodeid.partition("[")[0]: item for item in items}.values()
