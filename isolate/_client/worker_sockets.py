"""The client's end of a worker's own socket, for each way of waiting.

The supervisor enforces deadlines, and a killed worker's socket closes. The waits here are only a backstop,
for a worker that never even takes the call up.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import types
from collections.abc import Generator

from isolate._protocol.framing import QUIETLY, Frames

_GRACE = 1.0
_TICK = 0.25
_TIMEVAL = struct.pack("ll", 0, int(_TICK * 1e6))


class Silence(OSError):
    """The worker is there, and hasn't answered in time."""


class WorkerSocket:
    def __init__(self, path: str) -> None:
        self._frames = Frames()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise

    def close(self, *, inherited: bool = False) -> None:
        """Close it from any thread. A fork of the host gives up its own descriptor and no more."""
        if not inherited:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class BlockingSocket(WorkerSocket):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        # The kernel's own timeouts: Python's would add a poll to every call.
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)

    @types.coroutine
    def exchange(self, request: bytes | memoryview, timeout: float | None) -> Generator[None, None, memoryview]:
        """It pauses once between sending and waiting, so that a whole batch is sent before any of it is waited for."""
        waited = 0.0
        while True:
            try:
                sent = self._socket.send(request, QUIETLY)
            except BlockingIOError:
                waited = _wait_on(waited, timeout)
                continue
            if sent == len(request):
                break
            request = memoryview(request)[sent:]
        yield
        while True:
            try:
                data = self._socket.recv(self._frames.want)
            except BlockingIOError:
                waited = _wait_on(waited, timeout)
                continue
            if not data:
                raise ConnectionResetError
            if answers := self._frames.feed(data):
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
        self._fd = self._socket.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answer: asyncio.Future[memoryview] | None = None
        self._unsent: bytes | memoryview = b""
        self._broken = False
        self._waited = 0.0
        self._timeout: float | None = None
        self._ticking = False

    def exchange(self, request: bytes, timeout: float | None) -> asyncio.Future[memoryview]:
        loop = asyncio.get_running_loop()
        if self._broken:
            raise ConnectionResetError
        if loop is not self._loop:
            self._unregister()
            self._loop, self._ticking = loop, False
            loop.add_reader(self._fd, self._read)
        answer: asyncio.Future[memoryview] = loop.create_future()
        self._answer, self._unsent = answer, request
        self._waited, self._timeout = -_TICK, timeout
        if not self._ticking:
            self._ticking = True
            loop.call_later(_TICK, self._tick)
        if not self._write():
            loop.add_writer(self._fd, lambda: self._write() and loop.remove_writer(self._fd))
        return answer

    def close(self, *, inherited: bool = False) -> None:
        """The descriptor must leave the loop before it is closed, and only the loop's thread may see to that."""
        if not inherited and (loop := self._loop) is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(self._close_on_loop)
                return
        super().close(inherited=inherited)

    def _close_on_loop(self) -> None:
        self._fail(ConnectionResetError())
        self._socket.close()

    def _write(self) -> bool:
        """Send what the socket will take. Return whether nothing is left to send."""
        try:
            sent = self._socket.send(self._unsent, QUIETLY)
        except BlockingIOError:
            return False
        except OSError as error:
            self._fail(error)
            return True
        self._unsent = b"" if sent == len(self._unsent) else memoryview(self._unsent)[sent:]
        return not self._unsent

    def _read(self) -> None:
        try:
            if not (data := self._socket.recv(self._frames.want)):
                raise ConnectionResetError
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        if (answers := self._frames.feed(data)) and self._answer is not None and not self._answer.done():
            self._answer.set_result(answers[0])

    def _tick(self) -> None:
        self._waited += _TICK
        if self._answer is None or self._answer.done() or self._timeout is None or self._loop is None:
            self._ticking = False
        elif self._waited >= self._timeout + _GRACE:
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
