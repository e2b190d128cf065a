"""What this installation is running on."""

import platform

import numpy as np

from fastdist import _core
from fastdist._backend import compiled
from fastdist._comm import describe, startup
from fastdist._util.threads import get_num_threads


def show_config(*, load_mpi: bool = False) -> None:
    """Print the versions, the instruction set, the threads, and MPI's state. It never communicates.

    Parameters
    ----------
    load_mpi : bool
        In a process that has not started MPI, load the library that a job would use, and name it.

    Examples
    --------
    >>> fd.show_config()  # doctest: +ELLIPSIS
    fastdist: ...
    instruction set: ...
    """
    facts = _gather_facts()
    if load_mpi and facts["MPI"] == "not started":
        facts["MPI"] = f"not started; a job would load {startup.library_for_jobs()}"
    for name, value in facts.items():
        print(f"{name}: {value or 'unknown'}")


def _gather_facts() -> dict[str, str]:
    import importlib.metadata

    from threadpoolctl import threadpool_info

    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    return {
        "fastdist": importlib.metadata.version("fastdist"),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "instruction set": f"{compiled.INSTRUCTION_SET} (this CPU has {', '.join(_core.instruction_sets())})",
        "threads": str(get_num_threads()),
        "BLAS": "; ".join(
            f"{pool['internal_api']} {pool['version']}, {pool['num_threads']} threads" for pool in blas
        ),
        **describe(),
    }
