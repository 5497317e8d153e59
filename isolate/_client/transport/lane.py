"""The lane: a Unix socket from a client straight to its worker, with one call on it at a time.

The supervisor enforces deadlines, and a killed worker's lane closes. `patience` here is only a backstop,
for a worker that never even takes the call up.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import types
from collections.abc import Generator

from isolate._wire.framing import Frames

_TICK = 0.25
_TIMEVAL = struct.pack("ll", 0, int(_TICK * 1e6))


class Silence(Exception):
    """The worker is there, and hasn't answered in time."""


@types.coroutine
def pause() -> Generator[None, None, None]:
    yield


class Lane:
    def __init__(self, path: str) -> None:
        self._frames = Frames()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise

    async def exchange(self, request: bytearray, patience: float | None) -> memoryview:
        """Return the answer. Raises `OSError` if the worker has gone, or `Silence`."""
        raise NotImplementedError

    def close(self, *, inherited: bool = False) -> None:
        """Close it from any thread. A fork of the host gives up its own descriptor and no more."""
        if not inherited:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class BlockingLane(Lane):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        # The kernel's own timeouts: Python's would add a poll to every call.
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)

    async def exchange(self, request: bytearray, patience: float | None) -> memoryview:
        lane, frames = self._socket, self._frames
        unsent: bytearray | memoryview | None = request
        waited = 0.0
        while True:
            try:
                if unsent is not None:
                    sent = lane.send(unsent, socket.MSG_NOSIGNAL)
                    unsent = memoryview(unsent)[sent:] if sent < len(unsent) else None
                    if unsent is not None:
                        continue
                    await pause()
                if not (data := lane.recv(frames.want)):
                    raise ConnectionResetError
                if answers := frames.feed(data):
                    return answers[0]
            except BlockingIOError:
                waited += _TICK
                if patience is not None and waited >= patience:
                    raise Silence from None


class AsyncLane(Lane):
    """It stays registered with the loop between calls, since registering costs as much as a step."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._fd = self._socket.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answer: asyncio.Future[memoryview] | None = None
        self._unsent = memoryview(b"")
        self._broken = False
        self._waited = 0.0
        self._patience: float | None = None
        self._ticking = False

    async def exchange(self, request: bytearray, patience: float | None) -> memoryview:
        loop = asyncio.get_running_loop()
        if self._broken:
            raise ConnectionResetError
        if loop is not self._loop:
            self._unregister()
            self._loop, self._ticking = loop, False
            loop.add_reader(self._fd, self._read)
        answer: asyncio.Future[memoryview] = loop.create_future()
        self._answer = answer
        self._waited, self._patience = -_TICK, patience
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
                self._socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(self._close_on_loop)
                return
        super().close(inherited=inherited)

    def _close_on_loop(self) -> None:
        self._fail(ConnectionResetError())
        self._socket.close()

    def _write(self) -> bool:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return False
        except OSError as error:
            self._fail(error)
        return self._broken or not self._unsent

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
