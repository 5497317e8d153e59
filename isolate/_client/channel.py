"""A session's way to its worker: the worker's own socket on one machine, or else a relay through the broker.

The supervisor enforces deadlines, and a killed worker's socket closes. The waits here are only a backstop,
for a worker that never even takes the call up.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import secrets
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from isolate._client.broker_connection import BrokerConnection
from isolate._client.news import levels
from isolate._client.waiting import ASYNC, Waiter, pause, unexpected
from isolate._protocol import messages as p
from isolate._protocol.framing import Frames, frame
from isolate._system.shortage import shortage
from isolate.errors import AtCapacity

_GRACE = 1.0
_TICK = 0.25
_TIMEVAL = struct.pack("ll", 0, int(_TICK * 1e6))
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)

_encode = msgspec.msgpack.Encoder().encode
_decode_answer: Callable[[Raw | memoryview], p.AnyAnswer] = msgspec.msgpack.Decoder(p.AnyAnswer).decode


class SessionChannel:
    """One session at one broker. Dropping the last reference to it closes the session."""

    def __init__(self, waiter: Waiter, connection: BrokerConnection, session: str | None = None) -> None:
        self.connection = connection
        self.session = session or secrets.token_hex(12)
        #: Does it block on the worker's own socket? Then `send` and `receive` can stand for `exchange`.
        self.direct = False
        self._waiter = waiter
        self._path: str | None = None
        self._socket: Any = None
        self._levels: p.Levels | None = None  # as the worker last heard them
        self._buffer = bytearray()
        self._held = True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then the connection is closed, and modules may be gone
            self.release()

    def point_at(self, path: str | None) -> None:
        self.hang_up()
        self._path, self.direct = path, path is not None and self._waiter is not ASYNC

    def send(self, call: p.AnyCall) -> None:
        """Raises `OSError` if the worker has gone or is silent, as does `receive`. `explain` says what that means."""
        data = frame(call, self._buffer) if levels() is self._levels else self._framed(call)
        (self._socket or self._connect(BlockingSocket)).send(data, call.timeout)

    def receive(self, call: p.AnyCall) -> p.AnyAnswer:
        if (worker := self._socket) is None:  # another thread has closed it
            raise ConnectionResetError
        return _decode_answer(worker.receive(call.timeout))

    async def exchange(self, call: p.AnyCall) -> p.AnyAnswer | p.Gone:
        if self._path is None:
            changed = None if (now := levels()) is self._levels else now
            answer = await self._ask(p.Relay(self.session, Raw(_encode(call)), changed))
            self._levels = now
            return answer
        try:
            if self.direct:
                self.send(call)
                await pause()
                return self.receive(call)
            worker = self._socket or self._connect(AsyncSocket)
            return _decode_answer(await worker.exchange(self._framed(call), call.timeout))
        except OSError as error:
            return await self.explain(call, error)
        except BaseException:
            self.hang_up()  # after Ctrl-C too, or the worker could be stuck sending what nobody reads
            raise

    async def explain(self, call: p.AnyCall, error: OSError) -> p.AnyAnswer | p.Gone:
        self.hang_up()
        if error.errno == errno.ENOENT:  # a cleaner may have removed the socket's name, and the worker lives
            self.point_at(None)
            return await self.exchange(call)
        if refusal := AtCapacity(p.TOO_MANY_PENDING) if error.errno == errno.EAGAIN else shortage(error):
            raise refusal
        return await self._ask(p.ExplainDeath(self.session, Raw(_encode(call)), isinstance(error, Silence)))

    def hang_up(self, *, inherited: bool = False) -> None:
        """Drop the worker's socket, and with it any half-sent call or unread answer."""
        worker, self._socket, self._levels, self._buffer = self._socket, None, None, bytearray()
        if worker is not None:
            worker.close(inherited=inherited)

    def forget(self, *, inherited: bool = False) -> bool:
        """Let go without telling the broker. Return whether the session was still held."""
        held, self._held = self._held, False
        self.hang_up(inherited=inherited)
        return held

    def release(self, *, abandon: bool = False) -> None:
        """Close the session, without waiting."""
        if self.forget():
            self.connection.post(p.Close(self.session, abandon))
            self.connection.flush()

    async def close(self) -> None:
        if self._held and not self.connection.connected:
            self.release()
        elif self.forget():
            await self._waiter.ask(self.connection, p.Close(self.session))

    def _connect(self, kind: Any) -> Any:
        self._socket = worker = kind(self._path)
        return worker

    def _framed(self, call: p.AnyCall) -> bytearray:
        if (now := levels()) is self._levels:
            return frame(call)
        self._levels = now
        return frame(p.SetLevels(0, None, now)) + frame(call)

    async def _ask(self, request: p.Relay | p.ExplainDeath) -> p.AnyAnswer | p.Gone:
        reply = await self._waiter.ask(self.connection, request)
        if isinstance(reply, p.Relayed):
            return _decode_answer(reply.answer)
        if reply is None or isinstance(reply, p.Gone):
            return reply or p.Gone()
        raise unexpected(reply, None)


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

    def send(self, data: bytearray | memoryview, timeout: float | None) -> None:
        waited = 0.0
        while True:
            try:
                if (sent := self._socket.send(data, _QUIETLY)) == len(data):
                    return
                data = memoryview(data)[sent:]
            except BlockingIOError:
                waited = _wait_on(waited, timeout)

    def receive(self, timeout: float | None) -> memoryview:
        frames, waited = self._frames, 0.0
        while True:
            try:
                if not (data := self._socket.recv(frames.want)):
                    raise ConnectionResetError
                if answers := frames.feed(data):
                    return answers[0]
            except BlockingIOError:
                waited = _wait_on(waited, timeout)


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
        self._unsent = memoryview(b"")
        self._broken = False
        self._waited = 0.0
        self._patience: float | None = None
        self._ticking = False

    async def exchange(self, request: bytearray, timeout: float | None) -> memoryview:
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
            self._unsent = self._unsent[self._socket.send(self._unsent, _QUIETLY) :]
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
