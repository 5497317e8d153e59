"""The two ways to wait, for the same coroutines: by blocking this thread, or on an asyncio loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from isolate._client.broker_connection import BrokerConnection
from isolate._protocol import messages as p
from isolate._protocol.failures import error_of
from isolate.errors import BrokerUnavailable, IsolateError, ProtocolError

T = TypeVar("T")


class NodeLost(BrokerUnavailable):
    """The broker is gone for good, so the session is to look for another."""


class _Pause:
    """Awaiting this hands control back once, to `drive` or `drive_all`."""

    __await__: Any = (None,).__iter__


PAUSE = _Pause()


class Waiter:
    async def ask(
        self, connection: BrokerConnection, request: p.Request, within: float | None = None
    ) -> p.Reply | None:
        """Return the broker's reply, or None if its node has been lost or it doesn't come `within` seconds."""
        raise NotImplementedError

    async def gather(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T | IsolateError]:
        """Run the calls side by side, and return the result or the error of each."""
        raise NotImplementedError

    async def run(self, function: Callable[[], T]) -> T:
        """Call something that blocks."""
        raise NotImplementedError

    async def expect(
        self, connection: BrokerConnection, request: p.Request, kind: type[T], episode_id: str | None = None
    ) -> T:
        reply = await self.ask(connection, request)
        if isinstance(reply, kind):
            return reply
        raise unexpected(reply, episode_id)

    async def list_episodes(
        self, connections: Sequence[BrokerConnection], request: p.ListEpisodes, within: float | None = None
    ) -> dict[BrokerConnection, p.Listing]:
        """Ask every broker at once, leaving out those that are lost or late."""
        listings = {}
        replies = await self.gather([self.ask(connection, request, within) for connection in connections])
        for connection, reply in zip(connections, replies, strict=True):
            if isinstance(reply, p.Listing):
                listings[connection] = reply
            elif reply is not None:
                raise reply if isinstance(reply, IsolateError) else unexpected(reply, None)
        return listings


def unexpected(reply: p.Reply | None, episode_id: str | None) -> IsolateError:
    if reply is None:
        return NodeLost("The session's node was lost. Call again.")
    if isinstance(reply, p.Failure):
        return error_of(reply, episode_id)
    return ProtocolError(f"The broker gave an unexpected {type(reply).__name__}.")


class _Blocking(Waiter):
    """Each call pauses once between sending and waiting, so a batch is all sent before any is waited for."""

    async def ask(
        self, connection: BrokerConnection, request: p.Request, within: float | None = None
    ) -> p.Reply | None:
        replies: list[p.Reply | None] = []
        arrived = threading.Lock()
        arrived.acquire()

        def on_reply(reply: p.Reply | None) -> None:
            replies.append(reply)
            arrived.release()

        number = connection.post(request, on_reply)
        try:
            await PAUSE
            connection.flush()
            arrived.acquire(timeout=within or -1)
        finally:
            if not replies:
                connection.cancel(number)
        return replies[0] if replies else None

    async def gather(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T | IsolateError]:
        return drive_all(calls)

    async def run(self, function: Callable[[], T]) -> T:
        return function()


class _Async(Waiter):
    async def ask(
        self, connection: BrokerConnection, request: p.Request, within: float | None = None
    ) -> p.Reply | None:
        loop = asyncio.get_running_loop()
        arrived: asyncio.Future[p.Reply | None] = loop.create_future()

        def on_reply(reply: p.Reply | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(lambda: None if arrived.done() else arrived.set_result(reply))

        number = connection.post(request, on_reply)
        loop.call_soon(connection.flush)
        try:
            return await (arrived if within is None else asyncio.wait_for(arrived, within))
        except TimeoutError:
            return None
        finally:
            if arrived.cancelled():
                connection.cancel(number)

    async def gather(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T | IsolateError]:
        results: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, IsolateError):
                raise result
        return results

    async def run(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)


BLOCKING = _Blocking()
ASYNC = _Async()


def drive(call: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of the blocking waiter to its end."""
    try:
        while True:
            call.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result


def drive_all(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T | IsolateError]:
    """Run such coroutines in turns, each up to its next pause."""
    results: list[Any] = [None] * len(calls)
    running: Sequence[int] = range(len(calls))
    try:
        while running:
            paused = []
            for place in running:
                try:
                    calls[place].send(None)
                except StopIteration as stop:
                    results[place] = stop.value
                except IsolateError as error:
                    results[place] = error
                else:
                    paused.append(place)
            # Half the answers are in by the time that the middle one is, and are read while the rest are worked on.
            middle = len(paused) // 2
            running = paused[middle::-1] + paused[middle + 1 :]
    finally:
        for place in running:
            calls[place].close()
    return results
