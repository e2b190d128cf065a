"""The far end of `processes.on_threads` and `processes.on_ranks`."""

import dataclasses
import importlib
import json
import sys

from bench.options import Options
from bench.processes import TABLE_MARK

if __name__ == "__main__":
    module, function, options, count = sys.argv[1:]
    measure = getattr(importlib.import_module(module), function)
    for table in measure(Options(**json.loads(options)), int(count)):
        print(TABLE_MARK + json.dumps(dataclasses.asdict(table)), flush=True)
