"""The settings that select each transport."""

import pytest

WINDOW = {"FASTDIST_SHARED_MEMORY": "1", "EXPECTED_TRANSPORT": "shared memory"}
MESSAGES = {"FASTDIST_SHARED_MEMORY": "0", "EXPECTED_TRANSPORT": "MPI"}
TWO_LEVELS = {**WINDOW, "EXPECTED_TRANSPORT": "shared memory on each host, MPI between them"}
# MPICH deals the ranks out to make-believe hosts.
TWO_HOSTS = {**TWO_LEVELS, "MPIR_CVAR_NUM_CLIQUES": "2", "UCX_NET_DEVICES": "lo"}

ON_BOTH_MPIS = ["mpich", pytest.param("openmpi", marks=pytest.mark.slow)]
ON_BOTH_PATHS = [pytest.param(WINDOW, id="window"), pytest.param(MESSAGES, id="messages")]
