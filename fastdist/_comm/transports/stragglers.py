"""Who is late, and who has left: MPI's collectives tell neither."""

import numpy as np
from mpi4py import MPI

from fastdist._comm.errors import naming

# One waiting rank that hears of a departure ends the job, so a large one need not connect every pair.
_WITNESSES = 32


class Stragglers:
    """Finds the ranks that are late or have left, by announcements.

    A rank that has waited long announces the number of the meeting that it is at. A rank that is leaving
    announces the negative of that number. Whoever has announced nothing is late.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._others = [(comm.rank + step) % comm.size for step in range(1, comm.size)]
        self._heard: dict[int, int] = {}
        self._sends: list[MPI.Request] = []
        self._announced = 0

    def announce(self, meeting: int) -> None:
        if self._announced != meeting:
            self._announced = meeting
            self.all_delivered()  # forgets the finished sends
            listeners = self._others if meeting > 0 else self._others[:_WITNESSES]
            self._sends += [self._comm.Issend(np.array([meeting], np.int64), rank) for rank in listeners]

    def all_delivered(self) -> bool:
        self._sends = [request for request in self._sends if not request.Test()]
        return not self._sends

    def listen(self) -> None:
        """Receive the announcements that have arrived, without waiting."""
        status, meeting = MPI.Status(), np.zeros(1, np.int64)
        while (message := self._comm.Improbe(tag=0, status=status)) is not None:
            message.Recv(meeting)
            self._heard[status.source] = int(meeting[0])

    def absent(self, meeting: int) -> str:
        """Name the ranks that have not announced this meeting, or return "" if all have."""
        self.listen()
        late = [rank for rank in sorted(self._others) if abs(self._heard.get(rank, 0)) < meeting]
        return naming("rank", late) if late else ""

    def gone(self, meeting: int) -> list[int]:
        """Return the ranks that left instead of coming to this meeting."""
        self.listen()
        return sorted(rank for rank, heard in self._heard.items() if -meeting <= heard < 0)
