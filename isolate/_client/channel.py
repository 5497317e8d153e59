"""A session's way to its worker: the worker's own socket on one machine, or else a relay through the broker."""

from __future__ import annotations

import errno
import secrets
import socket
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from isolate._client.broker_connection import BrokerConnection
from isolate._client.notices import levels, pass_on_warning
from isolate._client.waiting import ASYNC, Waiter, unexpected
from isolate._client.worker_sockets import AsyncSocket, BlockingSocket, Silence
from isolate._protocol import messages as p
from isolate._protocol.framing import Frames, frame
from isolate._system.shortage import shortage
from isolate.errors import AtCapacity

_encode = msgspec.msgpack.Encoder().encode
decode_answer: Callable[[Raw | memoryview], p.AnyAnswer] = msgspec.msgpack.Decoder(p.AnyAnswer).decode

Event = p.AnyAnswer | p.Gone


class SessionChannel:
    """One session at one broker. Dropping the last reference to it closes the session."""

    # These stand in for a channel whose constructor Ctrl-C has cut short.
    _held = False
    _socket: Any = None

    def __init__(self, waiter: Waiter, connection: BrokerConnection, session: str | None = None) -> None:
        self.connection = connection
        self.session = session or secrets.token_hex(12)
        #: The worker's own socket, while a blocking client is connected to it.
        self.direct: socket.socket | None = None
        self.frames = Frames()
        #: As the worker last heard them.
        self.levels: p.Levels | None = None
        self._waiter = waiter
        self._path: str | None = None
        self._held = True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._held and not exiting():  # by then the connection is closed, and modules may be gone
            self.release()

    def point_at(self, path: str | None) -> None:
        self.hang_up()
        self._path = path

    async def exchange(self, call: p.AnyCall, unsent: bytes | None = None, received: bytes = b"") -> Event:
        """A batch that has got part of the way says what is still `unsent`, and what it has `received`."""
        if self._path is None:
            changed = None if (now := levels()) is self.levels else now
            answer = await self._ask(p.Relay(self.session, Raw(_encode(call)), changed))
            self.levels = now
            return answer
        try:
            if unsent is not None and self._socket is None:  # another thread has closed it
                raise ConnectionResetError
            worker = self._socket or self._connect(self._path)
            data = self._framed(call) if unsent is None else unsent
            return decode_answer(await worker.exchange(data, received, call.timeout))
        except OSError as error:
            return await self._explain(call, error)
        except BaseException:
            self.hang_up()  # after Ctrl-C too, or the worker could be stuck sending what nobody reads
            raise

    async def _explain(self, call: p.AnyCall, error: OSError) -> Event:
        self.hang_up()
        if error.errno == errno.ENOENT:  # a cleaner may have removed the socket's name, and the worker lives
            self.point_at(None)
            return await self.exchange(call)
        if refusal := AtCapacity(p.TOO_MANY_PENDING) if error.errno == errno.EAGAIN else shortage(error):
            raise refusal
        return await self._ask(p.ExplainDeath(self.session, Raw(_encode(call)), isinstance(error, Silence)))

    def hang_up(self, *, inherited: bool = False) -> None:
        """Drop the worker's socket, and with it any half-sent call or unread answer."""
        worker, self._socket, self.direct, self.levels = self._socket, None, None, None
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
            self.connection.post(p.Close(self.session, abandon), pass_on_warning)
            self.connection.flush()

    async def close(self, *, replaced: bool) -> None:
        if self._held and not self.connection.connected:
            self.release()
        elif self.forget():
            pass_on_warning(await self._waiter.ask(self.connection, p.Close(self.session, replaced=replaced)))

    def _connect(self, path: str) -> Any:
        self._socket = worker = AsyncSocket(path) if self._waiter is ASYNC else BlockingSocket(path)
        self.direct, self.frames = None if self._waiter is ASYNC else worker.socket, worker.frames
        return worker

    def _framed(self, call: p.AnyCall) -> bytearray:
        if (now := levels()) is self.levels:
            return frame(call)
        self.levels = now
        return frame(p.SetLevels(0, None, now)) + frame(call)

    async def _ask(self, request: p.Relay | p.ExplainDeath) -> Event:
        reply = await self._waiter.ask(self.connection, request)
        if isinstance(reply, p.Relayed):
            return decode_answer(reply.answer)
        if reply is None or isinstance(reply, p.Gone):
            return reply or p.Gone()
        raise unexpected(reply, None)
