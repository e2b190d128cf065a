"""`mpirun -n 4 python train.py`, which is `fastdist train`. Pass --help for the options."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first, where the sources, which lack the compiled modules, would shadow the
    # installed package.
    if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        del sys.path[0]
    try:
        from fastdist._cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} lacks {error.name}. Run `make train`, or `pip install '.[mpich]'` here.")
    except ImportError as error:
        sys.exit(f"fastdist: error: {error}")
    sys.exit(main(["train", *sys.argv[1:]]))
