"""A session's way to its worker: the lane on one machine, or else a relay through the broker."""

from __future__ import annotations

import errno
import secrets
import sys
from collections.abc import Callable

import msgspec
from msgspec import Raw

from isolate._client.transport.lane import Lane, Silence
from isolate._client.transport.link import Link
from isolate._client.transport.waiting import Waiter, unexpected
from isolate._wire import protocol as p
from isolate._wire.framing import frame
from isolate.errors import AtCapacity

_GRACE = 1.0
_NO_ROOM = {
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "This process has run out of file descriptors. Raise `ulimit -n`."),
    errno.EAGAIN: p.TOO_MANY_PENDING,
}

_encode = msgspec.msgpack.Encoder().encode
_decode_answer = msgspec.msgpack.Decoder(p.AnyAnswer).decode


class Line:
    """One seat at one broker. Dropping the last reference to it frees the seat."""

    def __init__(self, waiter: Waiter, link: Link, session: str | None = None) -> None:
        self.link = link
        self.session = session or secrets.token_hex(12)
        self._waiter = waiter
        self._path: str | None = None
        self._lane: Lane | None = None
        self._held = True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then the link is closed, and modules may be gone
            self.release()

    def point_at(self, path: str | None) -> None:
        self.hang_up()
        self._path = path

    async def exchange(self, call: p.AnyCall) -> p.AnyAnswer | p.Gone:
        request: p.Request
        if self._path is None:
            request = p.Relay(self.session, Raw(_encode(call)))
        else:
            try:
                lane = self._lane
                if lane is None:
                    lane = self._lane = self._waiter.lane(self._path)
                answer: p.AnyAnswer = _decode_answer(
                    await lane.exchange(frame(call), call.timeout and call.timeout + _GRACE)
                )
                return answer
            except BaseException as error:
                self.hang_up()  # after Ctrl-C too, or the worker could be stuck sending what nobody reads
                if not isinstance(error, OSError | Silence):
                    raise
                if reason := _NO_ROOM.get(getattr(error, "errno", 0)):
                    raise AtCapacity(reason) from None
                request = p.Inquest(self.session, Raw(_encode(call)), isinstance(error, Silence))
        reply = await self._waiter.ask(self.link, request)
        if isinstance(reply, p.Relayed):
            answer = _decode_answer(reply.answer)
            return answer
        if reply is None or isinstance(reply, p.Gone):
            return reply or p.Gone()
        raise unexpected(reply, None)

    def hang_up(self, *, inherited: bool = False) -> None:
        """Drop the lane, and with it any half-sent call or unread answer."""
        lane, self._lane = self._lane, None
        if lane is not None:
            lane.close(inherited=inherited)

    def forget(self, *, inherited: bool = False) -> bool:
        """Let go without telling the broker. Return whether the seat was still held."""
        held, self._held = self._held, False
        self.hang_up(inherited=inherited)
        return held

    def release(self, *, abandon: bool = False) -> None:
        """Free the seat, without waiting."""
        if self.forget():
            self.link.post(p.Close(self.session, abandon))
            self.link.flush()

    async def close(self) -> None:
        if self._held and not self.link.connected:
            self.release()
        elif self.forget():
            await self._waiter.ask(self.link, p.Close(self.session))
