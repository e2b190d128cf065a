import pytest

from tests.cuda import collective_checks, gpus
from tests.support.launch import assert_check_passes, checks_in


@pytest.mark.parametrize("name", checks_in(collective_checks))
@pytest.mark.parametrize(("ranks", "shared_memory"), [(2, "1"), (3, "0")])
@pytest.mark.parametrize("kind", gpus.KINDS)
def test_on_every_rank(kind, ranks, shared_memory, name):
    env = {**gpus.environment_for(kind), "FASTDIST_SHARED_MEMORY": shared_memory}
    assert_check_passes(collective_checks, name, ranks, env=env)
