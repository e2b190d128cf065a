"""A run's metrics, and their stored form."""

import gzip
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Line: TypeAlias = dict[str, Any]

_BLOCK = 10  # lines that are compressed together


def as_text(line: Mapping[str, Any]) -> str:
    return json.dumps(line, allow_nan=False) + "\n"


class History:
    """The metrics of each epoch.

    Every checkpoint holds them all. So that saving does not get slower with each epoch, one that is taken on
    the way holds the earlier lines as gzipped text, which is made only once.
    """

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._packed, self._packed_lines = b"", 0

    def state_dict(self, *, packed: bool) -> dict[str, Any]:
        if not packed:
            return {"history": self.lines, "earlier_history": None}
        while len(self.lines) > self._packed_lines + _BLOCK:  # on_epoch may still add to the last line
            block = self.lines[self._packed_lines : self._packed_lines + _BLOCK]
            self._packed += gzip.compress("".join(map(as_text, block)).encode(), mtime=0)
            self._packed_lines += _BLOCK
        earlier = np.frombuffer(self._packed, np.uint8) if self._packed else None
        return {"history": self.lines[self._packed_lines :], "earlier_history": earlier}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._packed = b"" if state["earlier_history"] is None else state["earlier_history"].tobytes()
        earlier = list(map(json.loads, gzip.decompress(self._packed).splitlines()))
        self.lines, self._packed_lines = earlier + state["history"], len(earlier)
