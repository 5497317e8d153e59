"""A lane takes a call to a worker on this machine, and brings its answer back. There is one for each way of waiting.

`send` returns something to await, after which `receive` has the answer. The supervisor enforces deadlines, and a
killed worker's pipe closes. The waits here are only a backstop, for a worker that never even takes the call up.
"""

from __future__ import annotations

import asyncio
import contextlib
import select
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

from isolate._client import notices
from isolate._client.waiting import PAUSE
from isolate._protocol import messages as p
from isolate._protocol.framing import LENGTH, frame
from isolate._protocol.pipes import Pipes, Shelf
from isolate._system import system

_GRACE = 1.0
_TICK = 0.25

_encode, _length = msgspec.msgpack.Encoder().encode, LENGTH.pack
decode_answer: Callable[[Any], p.AnyAnswer] = msgspec.msgpack.Decoder(p.AnyAnswer | p.Shelved).decode


class Silence(OSError):
    """The worker is there, and hasn't answered in time."""


class Lane(Protocol):
    """The way to a worker. A call raises `OSError` if the worker can't be reached."""

    def send(self, call: p.AnyCall) -> Awaitable[Any]: ...
    def receive(self) -> p.AnyAnswer | p.Gone: ...
    def close(self, *, inherited: bool = False) -> None: ...


class BlockingLane:
    def __init__(self, path: str, shelf: int | None = None) -> None:
        self._pipes = Pipes.offer(path, shelf)
        self._poll = select.poll()
        self._poll.register(self._pipes.reading, select.POLLIN)
        self._levels: p.Levels | None = None  # as the worker last heard them
        self._timeout: float | None = None

    def send(self, call: p.AnyCall) -> Awaitable[None]:
        """The pause that it returns lets a whole batch be sent before any of it is waited for."""
        data = _encode(call)
        request = _length(len(data)) + data
        if (levels := notices.levels()) is not self._levels:
            request, self._levels = frame(p.SetLevels(0, None, levels)) + request, levels
        self._timeout, waited = call.timeout, 0.0
        try:
            rest = self._pipes.write(request)
            while rest is not None:
                if not self._pipes.await_room(_TICK):
                    waited = self._wait_on(waited)
                rest = self._pipes.write(rest)
        except ValueError:  # another thread has closed the session
            raise ConnectionResetError from None
        return PAUSE

    def receive(self) -> p.AnyAnswer:
        waited = 0.0
        try:
            while (message := self._pipes.read()) is None:
                if not self._poll.poll(1000 * _TICK):
                    waited = self._wait_on(waited)
        except ValueError:
            raise ConnectionResetError from None
        return decode_answer(message)

    def close(self, *, inherited: bool = False) -> None:
        self._pipes.close()

    def _wait_on(self, waited: float) -> float:
        """Count ticks and not the clock, so that the time for which a job was suspended doesn't count."""
        if self._timeout is not None and waited + _TICK >= self._timeout + _GRACE:
            raise Silence
        return waited + _TICK


class ShelvedLane(BlockingLane):
    """For a vector whose observations are large."""

    def __init__(self, path: str, observation_size: int) -> None:
        self._shelf = Shelf(system.shared_memory(2 * observation_size))
        try:
            super().__init__(path, self._shelf.fd)
        except BaseException:
            self._shelf.close()
            raise

    def receive(self) -> p.AnyAnswer:
        answer: p.AnyAnswer | p.Shelved = super().receive()
        return self._shelf.take(answer) if isinstance(answer, p.Shelved) else answer

    def close(self, *, inherited: bool = False) -> None:
        super().close()
        self._shelf.close()


class AsyncLane:
    """A lane that stays registered with the loop between calls, since registering costs as much as a step."""

    def __init__(self, path: str) -> None:
        self._pipes = Pipes.offer(path)
        self._levels: p.Levels | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answer: asyncio.Future[Any] | None = None
        self._broken = False
        self._waited = 0.0
        self._timeout: float | None = None
        self._ticking = False

    def send(self, call: p.AnyCall) -> Awaitable[Any]:
        loop = asyncio.get_running_loop()
        if self._broken:
            raise ConnectionResetError
        if loop is not self._loop:
            self._unregister()
            self._loop, self._ticking = loop, False
            loop.add_reader(self._pipes.reading, self._read)
        data = _encode(call)
        request = _length(len(data)) + data
        if (levels := notices.levels()) is not self._levels:
            request, self._levels = frame(p.SetLevels(0, None, levels)) + request, levels
        if (rest := self._pipes.write(request)) is not None:
            loop.add_writer(self._pipes.writing, self._write, loop, rest)
        self._answer = answer = loop.create_future()
        self._waited, self._timeout = -_TICK, call.timeout
        if not self._ticking:
            self._ticking = True
            loop.call_later(_TICK, self._tick)
        return answer

    def receive(self) -> p.AnyAnswer:
        assert self._answer is not None
        return decode_answer(self._answer.result())

    def close(self, *, inherited: bool = False) -> None:
        """The descriptors must leave the loop before they are closed, and only the loop's thread may see to that."""
        self._broken = True
        if not inherited and (loop := self._loop) is not None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(self._close_on_loop)
                return
        self._pipes.close()

    def _close_on_loop(self) -> None:
        self._fail(ConnectionResetError())
        self._pipes.close()

    def _write(self, loop: asyncio.AbstractEventLoop, data: memoryview) -> None:
        if (rest := self._pipes.write(data)) is None:
            loop.remove_writer(self._pipes.writing)
        else:
            loop.add_writer(self._pipes.writing, self._write, loop, rest)

    def _read(self) -> None:
        try:
            message = self._pipes.read()
        except OSError as error:
            self._fail(error)
            return
        if message is not None and self._answer is not None and not self._answer.done():
            self._answer.set_result(message)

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
            loop.remove_reader(self._pipes.reading)
            loop.remove_writer(self._pipes.writing)
