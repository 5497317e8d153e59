"""The status table: shared memory in which each process keeps its status for the broker.

Steps and most resets bypass the broker, so this is how it learns of a deadline, a step count, a new episode, or
that a dead worker was in the middle of a call, at no cost of a message.
"""

from __future__ import annotations

import mmap
import struct

import msgspec
from xxhash import xxh3_64_intdigest

from isolate._protocol.messages import MAX_EPISODE_ID

SLOTS = 1 << 15
#: Upper bounds, in seconds, of the latency histograms.
BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, float("inf"))

# A slot is a row of doubles. A histogram is a count for each bucket, then the sum of the seconds.
(
    DEADLINE,  # on the monotonic clock, and 0 when there is none
    LIMIT,  # the timeout that set it
    KILL_PENDING,  # the deadline for which the supervisor is about to kill the process
    IN_CALL,
    CALLS,  # the number of the last that was executed, whose answer may not have left
    STEPS,
    OVER,
    OUT_OF_MEMORY,
    EPISODES,  # how many it has begun
    BEGAN,  # when the latest did, on the monotonic clock
    NAMINGS,  # how often it has written its name
    RESTS,  # how many of its sessions have been closed
    RESTS_UNTIL,  # on the monotonic clock, while it is warm and has no session
    EVICTED,  # the broker is about to end it, if it still rests
    STEP_TIMES,
) = range(15)
RESET_TIMES = STEP_TIMES + len(BUCKETS) + 1
WIDTH = RESET_TIMES + len(BUCKETS) + 1

# After all the rows comes one cell for the whole table. Then each slot has its `Name`, behind a checksum that exposes
# a half-written one.
_NAME_HEAD = struct.Struct("<QH")
_NAME_SIZE = 192 + 4 * MAX_EPISODE_ID
_CROWDED = SLOTS * WIDTH
_NAMES = (_CROWDED + 1) * 8
SIZE = _NAMES + SLOTS * _NAME_SIZE

#: A worker's episode id and seed, and the name of the file in `journals/` that it writes.
Name = tuple[str | None, int | None, str | None]
_encode_name = msgspec.msgpack.Encoder().encode
_decode_name = msgspec.msgpack.Decoder(Name).decode


class StatusTable:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, SIZE)
        self._cells = memoryview(self._memory)[:_NAMES].cast("d")

    @property
    def crowded(self) -> bool:
        """Is a session waiting for room? Then no worker stays warm."""
        return bool(self._cells[_CROWDED])

    def set_crowded(self, crowded: bool) -> None:
        self._cells[_CROWDED] = crowded

    def slot(self, number: int) -> memoryview[float]:
        return self._cells[number * WIDTH : (number + 1) * WIDTH]

    def name(self, number: int) -> memoryview:
        start = _NAMES + number * _NAME_SIZE
        return memoryview(self._memory)[start : start + _NAME_SIZE]

    def clear(self, number: int) -> None:
        self._memory[number * WIDTH * 8 : (number + 1) * WIDTH * 8] = bytes(WIDTH * 8)

    def deadlines(self, slots: int) -> dict[int, float]:
        column = self._cells[DEADLINE : slots * WIDTH : WIDTH].tolist()
        return {number: deadline for number, deadline in enumerate(column) if deadline} if any(column) else {}


def write_name(cell: memoryview, name: Name) -> None:
    data = _encode_name(name)
    cell[: _NAME_HEAD.size + len(data)] = _NAME_HEAD.pack(xxh3_64_intdigest(data), len(data)) + data


def read_name(cell: memoryview) -> Name | None:
    """Return None while the worker is writing it."""
    checksum, length = _NAME_HEAD.unpack_from(cell)
    data = bytes(cell[_NAME_HEAD.size : _NAME_HEAD.size + length])
    return _decode_name(data) if xxh3_64_intdigest(data) == checksum else None
