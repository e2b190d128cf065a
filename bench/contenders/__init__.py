"""Training batch norm in each library, at its best.

Each module has `forward(inputs)`, which gives y, and `backward(inputs)`, which is timed alone from a saved
forward pass and gives dx, dgamma and dbeta. Inputs already lie in the library's own tensors, every call
allocates its outputs, and no peer pays for autograd or for moving statistics.
"""

import importlib
from types import ModuleType

from bench.options import Options
from bench.tables import OURS


def libraries(options: Options, *peers: str) -> dict[str, ModuleType]:
    """fastdist's module, then those of the given peers that take part."""
    names = [OURS, *(peer for peer in peers if peer in options.peers)]
    return {name: importlib.import_module(f"{__name__}.with_{name}") for name in names}
