"""A session's way to its worker: pipes on one machine, or else a relay through the broker."""

from __future__ import annotations

import errno
import secrets
import sys
from collections.abc import Callable

import msgspec
from msgspec import Raw

from isolate._client.broker_connection import BrokerConnection
from isolate._client.lanes import AsyncLane, BlockingLane, Lane, ShelvedLane, Silence, decode_answer
from isolate._client.notices import levels, pass_on_warning
from isolate._client.waiting import ASYNC, Waiter, unexpected
from isolate._protocol import messages as p
from isolate._system.shortage import shortage
from isolate.errors import AtCapacity, StepTimeout

_encode = msgspec.msgpack.Encoder().encode

Event = p.AnyAnswer | p.Gone


class SessionChannel:
    """One session at one broker. Dropping the last reference to it closes the session."""

    # These stand in for a channel whose constructor Ctrl-C has cut short.
    _held = False
    lane: Lane | None = None

    def __init__(self, waiter: Waiter, connection: BrokerConnection, session: str | None = None) -> None:
        self.connection = connection
        self.session = session or secrets.token_hex(12)
        self.lane = None
        #: The most bytes that a vector's observation is expected to take, or else 0.
        self.observation_size = 0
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

    def connect(self) -> Lane:
        try:
            self.lane = lane = self._new_lane()
        except FileNotFoundError:  # a cleaner may have removed the socket's name, and the worker lives
            self._path = None
            return self.connect()
        return lane

    def _new_lane(self) -> Lane:
        if self._path is None:
            return _Relay(self._waiter, self.connection, self.session)
        if self._waiter is ASYNC:
            return AsyncLane(self._path)
        if self.observation_size:
            return ShelvedLane(self._path, self.observation_size)
        return BlockingLane(self._path)

    async def explain(self, call: p.AnyCall, error: OSError) -> Event:
        """Find out what has become of a worker that its lane doesn't reach."""
        self.hang_up()
        if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
            raise AtCapacity(p.TOO_MANY_PENDING)
        if refusal := shortage(error):
            raise refusal
        request = p.ExplainDeath(self.session, Raw(_encode(call)), isinstance(error, Silence))
        return _event_of(await self._waiter.ask(self.connection, request))

    def hang_up(self, *, inherited: bool = False) -> None:
        """Drop the lane, and with it any half-sent call or unread answer."""
        lane, self.lane = self.lane, None
        if lane is not None:
            lane.close(inherited=inherited)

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
            reply = await self._waiter.ask(self.connection, p.Close(self.session, replaced=replaced))
            if isinstance(reply, p.Done) and reply.cut_short:
                raise StepTimeout(reply.warning)
            pass_on_warning(reply)


class _Relay:
    """The lane to a worker on another machine."""

    def __init__(self, waiter: Waiter, connection: BrokerConnection, session: str) -> None:
        self._waiter, self._connection, self._session = waiter, connection, session
        self._levels: p.Levels | None = None
        self._event: Event

    async def send(self, call: p.AnyCall) -> None:
        now = levels()
        request = p.Relay(self._session, Raw(_encode(call)), None if now is self._levels else now)
        self._event = _event_of(await self._waiter.ask(self._connection, request))
        self._levels = now

    def receive(self) -> Event:
        return self._event

    def close(self, *, inherited: bool = False) -> None:
        pass


def _event_of(reply: p.Reply | None) -> Event:
    if isinstance(reply, p.Relayed):
        return decode_answer(reply.answer)
    if reply is None or isinstance(reply, p.Gone):
        return reply or p.Gone()
    raise unexpected(reply, None)
