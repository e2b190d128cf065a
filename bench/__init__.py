"""fastdist beside its peers. Run `python -m bench --help` in the checkout."""

import sys
from pathlib import Path

# `python -m` puts the checkout first, where the sources, which lack the compiled modules, would shadow the
# installed package.
if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parents[1]:
    sys.path.append(sys.path.pop(0))
