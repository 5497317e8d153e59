"""A session's way to its worker: the worker's own socket on one machine, or else a relay through the broker."""

from __future__ import annotations

import errno
import secrets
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
from isolate._protocol.framing import frame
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
        self._levels: p.Levels | None = None  # as the worker last heard them
        self._waiter = waiter
        self._path: str | None = None
        self._held = True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._held and not exiting():  # by then the connection is closed, and modules may be gone
            self.release()

    def point_at(self, path: str | None) -> None:
        self.hang_up()
        self._path = path

    def spent(self) -> SessionChannel:
        """Return what is to stand for this channel in a closed session, while its worker goes on to serve another."""
        twin = SessionChannel(self._waiter, self.connection, self.session)
        twin._held = False
        return twin

    async def exchange(self, call: p.AnyCall) -> Event:
        now = levels()
        changed = None if now is self._levels else now
        if self._path is None:
            answer = await self._ask(p.Relay(self.session, Raw(_encode(call)), changed))
            self._levels = now
            return answer
        request = frame(call)
        if changed is not None:
            request = frame(p.SetLevels(0, None, changed)) + request
        try:
            if self._socket is None:
                self._socket = AsyncSocket(self._path) if self._waiter is ASYNC else BlockingSocket(self._path)
            self._levels = now
            return decode_answer(await self._socket.exchange(request, call.timeout))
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
        worker, self._socket, self._levels = self._socket, None, None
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

    async def _ask(self, request: p.Relay | p.ExplainDeath) -> Event:
        reply = await self._waiter.ask(self.connection, request)
        if isinstance(reply, p.Relayed):
            return decode_answer(reply.answer)
        if reply is None or isinstance(reply, p.Gone):
            return reply or p.Gone()
        raise unexpected(reply, None)
