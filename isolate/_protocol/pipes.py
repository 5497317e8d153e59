"""The two pipes between a client and its worker: one for calls, and one for answers.

A step over pipes takes an eighth less time than one over a Unix socket. The client makes them, and hands the worker
its ends over the worker's socket.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import io
import mmap
import os
import select
import socket
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from isolate._protocol.framing import LENGTH, QUIETLY, Frames
from isolate._protocol.messages import NOTHING, Shelved, Stepped

#: A user's pipes share an allowance of the kernel's, so each starts small, and grows only for its own messages.
_SMALLEST, _LARGEST = 4 << 10, 256 << 10
_length_of = LENGTH.unpack_from

#: A smaller observation fits in a pipe at once, and is quicker that way.
WORTH_IT = 2 << 10


class Pipes:
    """One side's ends, none of which blocks. Any use after `close` raises `ValueError`."""

    def __init__(self, reading: int, writing: int, spare: int) -> None:
        """`spare` is the reading end of the pipe that we write to. While we hold it, no write raises SIGPIPE."""
        self._files = io.FileIO(reading, "r"), io.FileIO(writing, "w"), io.FileIO(spare, "r")
        self.reading, self.writing, _ = self.fds = reading, writing, spare
        #: Whole messages that came behind another, so that there is no need to wait for them.
        self.unread: collections.deque[memoryview] = collections.deque()
        self._read, self._write = self._files[0].read, self._files[1].write
        self._frames = Frames()
        self._has_part = False
        self._capacity = _SMALLEST

    @classmethod
    def offer(cls, path: str, shelf: int | None = None) -> Pipes:
        """Make a pair, and hand the other ends to the worker that listens at this path, with any `Shelf`."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            greeting = theirs.enter_context(socket.socket(socket.AF_UNIX))
            greeting.setblocking(False)
            greeting.connect(path)
            from_client, to_worker = _small_pipe(ours, ours)
            from_worker, to_client = _small_pipe(ours, theirs)
            fds = [from_client, to_client, from_worker]
            socket.send_fds(greeting, [b"\0"], fds if shelf is None else [*fds, shelf], QUIETLY)
            ours.pop_all()
            return cls(from_worker, to_worker, from_client)

    @classmethod
    def accept(cls, greeting: socket.socket) -> tuple[Pipes | None, int | None]:
        """Return the client's pipes, unless it has sent something else, and the descriptor of its shelf."""
        _, fds, _, _ = socket.recv_fds(greeting, 1, 4)
        if len(fds) < 3:
            for fd in fds:
                os.close(fd)
            return None, None
        for fd in fds:
            os.set_inheritable(fd, False)
        return cls(*fds[:3]), fds[3] if len(fds) == 4 else None

    def read(self) -> bytes | memoryview | None:
        """Return the next message, or None if not all of it is here yet."""
        data = self._read(self._frames.want)
        if data is None:
            return None
        if len(data) > 4 and _length_of(data)[0] == len(data) - 4 and not self._has_part:
            return data[4:]
        if not data:
            raise ConnectionResetError
        self.unread += self._frames.feed(data)
        self._has_part = self._frames.has_part
        return self.unread.popleft() if self.unread else None

    def write(self, data: bytes | memoryview) -> memoryview | None:
        """Write what the pipe will take, and return the rest."""
        written = self._write(data) or 0
        if written == len(data):
            return None
        while self._capacity < min(len(data), _LARGEST):
            self._capacity *= 2
            resize(self.writing, self._capacity)
        return memoryview(data)[written:]

    def await_room(self, seconds: float | None) -> bool:
        """Return whether more can be written, having waited for up to so long. Raise if the other side has gone."""
        poll = select.poll()
        poll.register(self.writing, select.POLLOUT)
        poll.register(self.reading, 0)  # a closed pipe is reported unasked
        ready = dict(poll.poll(seconds and 1000 * seconds))
        if self.reading in ready:
            raise ConnectionResetError
        return bool(ready)

    def close(self) -> None:
        for file in self._files:
            file.close()


def resize(pipe: int, size: int = _SMALLEST) -> None:
    with contextlib.suppress(OSError, AttributeError):  # the allowance is used up, or this is not Linux
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)


def _small_pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    os.set_blocking(reading, False)
    os.set_blocking(writing, False)
    resize(writing)
    return reading, writing


class Shelf:
    """Shared memory in which a vector's large observations pass from its workers, in place of their pipes.

    A shelf has two places, which are used in turn. So the client's latest observation stays as it is during the next
    step, even if that step's answer never comes.
    """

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
