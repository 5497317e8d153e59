"""The client's end of a worker's own socket, for each way of waiting.

The supervisor enforces deadlines, and a killed worker's socket closes. The waits here are only a backstop,
for a worker that never even takes the call up.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct

from isolate._client.waiting import pause
from isolate._protocol.framing import Frames

QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
_GRACE = 1.0
_TICK = 0.25
_TIMEVAL = struct.pack("ll", 0, int(_TICK * 1e6))


class Silence(OSError):
    """The worker is there, and hasn't answered in time."""


class WorkerSocket:
    def __init__(self, path: str) -> None:
        self.frames = Frames()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setblocking(False)
        try:
            self.socket.connect(path)
        except OSError:
            self.socket.close()
            raise

    def close(self, *, inherited: bool = False) -> None:
        """Close it from any thread. A fork of the host gives up its own descriptor and no more."""
        if not inherited:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


class BlockingSocket(WorkerSocket):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        # The kernel's own timeouts: Python's would add a poll to every call.
        self.socket.setblocking(True)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)

    async def exchange(self, data: bytearray | memoryview, received: bytes, timeout: float | None) -> memoryview:
        frames, waited = self.frames, 0.0
        while data:
            try:
                data = memoryview(data)[self.socket.send(data, QUIETLY) :]
            except BlockingIOError:
                waited = _wait_on(waited, timeout)
        await pause()
        while not (received and (answers := frames.feed(received))):
            try:
                if not (received := self.socket.recv(frames.want)):
                    raise ConnectionResetError
            except BlockingIOError:
                received, waited = b"", _wait_on(waited, timeout)
        return answers[0]


def _wait_on(waited: float, timeout: float | None) -> float:
    """Count ticks and not the clock, so that the time for which a job was suspended doesn't count."""
    if timeout is not None and waited + _TICK >= timeout + _GRACE:
        raise Silence from None
    return waited + _TICK


class AsyncSocket(WorkerSocket):
    """It stays registered with the loop between calls, since registering costs as much as a step."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._fd = self.socket.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answer: asyncio.Future[memoryview] | None = None
        self._unsent = memoryview(b"")
        self._broken = False
        self._waited = 0.0
        self._patience: float | None = None
        self._ticking = False

    async def exchange(self, request: bytearray, received: bytes, timeout: float | None) -> memoryview:
        loop = asyncio.get_running_loop()
        if self._broken:
            raise ConnectionResetError
        if loop is not self._loop:
            self._unregister()
            self._loop, self._ticking = loop, False
            loop.add_reader(self._fd, self._read)
        answer: asyncio.Future[memoryview] = loop.create_future()
        self._answer = answer
        self._waited, self._patience = -_TICK, timeout and timeout + _GRACE
        if not self._ticking:
            self._ticking = True
            loop.call_later(_TICK, self._tick)
        self._unsent = memoryview(request)
        if not self._write():
            loop.add_writer(self._fd, lambda: self._write() and loop.remove_writer(self._fd))
        return await answer

    def close(self, *, inherited: bool = False) -> None:
        """The descriptor must leave the loop before it is closed, and only the loop's thread may see to that."""
        if not inherited and (loop := self._loop) is not None:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(self._close_on_loop)
                return
        super().close(inherited=inherited)

    def _close_on_loop(self) -> None:
        self._fail(ConnectionResetError())
        self.socket.close()

    def _write(self) -> bool:
        try:
            self._unsent = self._unsent[self.socket.send(self._unsent, QUIETLY) :]
        except BlockingIOError:
            return False
        except OSError as error:
            self._fail(error)
        return self._broken or not self._unsent

    def _read(self) -> None:
        try:
            if not (data := self.socket.recv(self.frames.want)):
                raise ConnectionResetError
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        if (answers := self.frames.feed(data)) and self._answer is not None and not self._answer.done():
            self._answer.set_result(answers[0])

    def _tick(self) -> None:
        self._waited += _TICK
        if self._answer is None or self._answer.done() or self._patience is None or self._loop is None:
            self._ticking = False
        elif self._waited >= self._patience:
            self._fail(Silence())
        else:
            self._loop.call_later(_TICK, self._tick)

    def _fail(self, error: Exception) -> None:
        self._broken = True
        self._unregister()
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(error)

    def _unregister(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None and not loop.is_closed():
            loop.remove_reader(self._fd)
            loop.remove_writer(self._fd)
