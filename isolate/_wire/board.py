"""The board: shared memory in which each process keeps its status for the supervisor.

Steps bypass the broker, so this is how it learns of a deadline, a step count, or that a dead worker was
in the middle of a call, at no cost of a message.
"""

from __future__ import annotations

import mmap

SLOTS = 1 << 15
#: Upper bounds, in seconds, of the latency histograms.
BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, float("inf"))

# A slot is a row of doubles. DEADLINE is on the monotonic clock, and 0 when there is none. LIMIT is the
# timeout that set it. A histogram is a count for each bucket, then the sum of the seconds.
DEADLINE, LIMIT, IN_CALL, CALLS, STEPS, OVER, OUT_OF_MEMORY, STEP_TIMES = range(8)
RESET_TIMES = STEP_TIMES + len(BUCKETS) + 1
WIDTH = RESET_TIMES + len(BUCKETS) + 1
SIZE = SLOTS * WIDTH * 8


class Board:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, SIZE)
        self._cells = memoryview(self._memory).cast("d")

    def slot(self, number: int) -> memoryview[float]:
        return self._cells[number * WIDTH : (number + 1) * WIDTH]

    def clear(self, number: int) -> None:
        self._memory[number * WIDTH * 8 : (number + 1) * WIDTH * 8] = bytes(WIDTH * 8)

    def overdue(self, slots: int, now: float) -> list[int]:
        deadlines = self._cells[DEADLINE : slots * WIDTH : WIDTH].tolist()
        if not any(deadlines):
            return []
        return [number for number, deadline in enumerate(deadlines) if 0 < deadline < now]
