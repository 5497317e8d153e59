"""Shared memory in which a vector's large observations pass from its workers, in place of their pipes.

A shelf has two places, which are used in turn. So the client's latest observation stays as it is during the next step,
even if that step's answer never comes.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from isolate._protocol.messages import NOTHING, Shelved, Stepped

#: A smaller observation fits in a pipe at once, and is quicker that way.
WORTH_IT = 2 << 10


class Shelf:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._size = os.fstat(fd).st_size // 2  # of each place
        self._memory: mmap.mmap | None = None
        self._start = 0  # of the place that was used last

    def put(self, answer: Any) -> Any:
        """In the worker: return what is to be sent for this answer."""
        if type(answer) is not Stepped or not WORTH_IT <= len(answer.observation) <= self._size:
            return answer
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, 0)
        self._start = start = self._size - self._start
        end = start + len(answer.observation)
        self._memory[start:end] = answer.observation
        return Shelved(answer.seq, replace(answer, observation=NOTHING), start, end)

    def take(self, shelved: Shelved) -> Stepped:
        """In the client: return the whole answer. Its observation is good until the next step but one."""
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, 0, prot=mmap.PROT_READ)
        shelved.answer.observation = Raw(memoryview(self._memory)[shelved.start : shelved.end])
        return shelved.answer

    def unmap(self) -> None:
        """The mapping lasts for as long as an answer refers to it."""
        self._memory = None

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        self.unmap()
        if fd >= 0:
            os.close(fd)
