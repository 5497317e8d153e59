"""Where a worker's calls come from: its client's pipes, or else the supervisor.

The pipes come by way of a socket whose name only the worker's session knows.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import select
import socket
from collections.abc import Callable

import msgspec

from isolate._protocol.framing import LENGTH, QUIETLY, frame
from isolate._protocol.messages import MAX_PENDING, AnyAnswer, Call, Failed, Failure, decode_answer
from isolate._protocol.pipes import Pipes, Shelf
from isolate._system import errands
from isolate.errors import ProtocolError

from ..process import Process

_encode, _length = msgspec.msgpack.Encoder().encode, LENGTH.pack
_NO_PIPES = Failure("ProtocolError", "A client must first send its pipes. Install the broker's release of isolate.")


class Listener:
    def __init__(self, process: Process, path: str | None, on_wake: Callable[[], None] | None) -> None:
        """With no `path`, calls come only by way of the supervisor."""
        self._process = process
        self._inbox = process.inbox
        self._poll = select.poll()
        self._wait = self._poll.poll if on_wake is None else functools.partial(_wait_and, self._poll, on_wake)
        self._poll.register(process.control, select.POLLIN)
        self._socket: socket.socket | None = None
        self._greeting: socket.socket | None = None  # of a client that has yet to send its pipes
        self._pipes: Pipes | None = None
        self._shelf: Shelf | None = None
        self._relayed = False  # was the latest call?
        if path is not None:
            self._socket = socket.socket(
                socket.AF_UNIX, socket.SOCK_STREAM, 0, errands.run("listen", path, MAX_PENDING)
            )
            self._poll.register(self._socket, select.POLLIN)

    def translate(self, seen: bytes, real: bytes) -> None:
        """A fork sees its files at its parent's paths. Its caller is to get its own, which are as long."""
        receive, send = self.receive, self.send

        def receive_translated(loop: asyncio.AbstractEventLoop | None) -> bytes | memoryview | None:
            raw = receive(loop)
            return raw and bytes(raw).replace(real, seen)

        def send_translated(answer: AnyAnswer) -> bool:
            return send(decode_answer(data.replace(seen, real)) if seen in (data := _encode(answer)) else answer)

        vars(self).update(receive=receive_translated, send=send_translated)

    def files(self) -> list[int]:
        """Return its descriptors, and map nothing for now, so that the rest is known to be the environment's."""
        fds = [each.fileno() for each in (self._socket, self._greeting) if each is not None]
        if self._pipes is not None:
            fds += self._pipes.fds
        if self._shelf is not None:
            self._shelf.unmap()
            fds.append(self._shelf.fd)
        return fds

    def receive(self, loop: asyncio.AbstractEventLoop | None) -> bytes | memoryview | None:
        """Wait for a call, while the environment's `loop` runs. Return None if the supervisor has an instruction."""
        self._relayed = False
        while not self._inbox:
            pipes = self._pipes
            if pipes is not None and pipes.unread:
                return pipes.unread.popleft()
            if loop is not None:
                self._run_until_readable(loop)
            ready = self._wait()[0][0]
            if pipes is None or ready != pipes.reading:
                self._see_to(ready)
                continue
            try:
                if (raw := pipes.read()) is not None:
                    return raw
            except (ConnectionError, ProtocolError):
                self.drop_client()
        self._relayed = isinstance(self._inbox[0].content, Call)
        return self._inbox.popleft().raw if self._relayed else None

    def send(self, answer: AnyAnswer) -> bool:
        """Answer whoever made the latest call. Return False if they have gone, as they may ask again."""
        pipes = self._pipes
        try:
            if self._relayed or pipes is None:
                self._process.control.sendall(frame(answer), QUIETLY)
                return True
            data = _encode(answer if self._shelf is None else self._shelf.put(answer))
            rest = pipes.write(_length(len(data)) + data)
            while rest is not None:
                pipes.await_room(None)
                rest = pipes.write(rest)
        except OSError:
            return False
        return True

    def drop_client(self) -> None:
        if self._pipes is not None:
            self._poll.unregister(self._pipes.reading)
            self._pipes.close()
        if self._greeting is not None:
            self._poll.unregister(self._greeting)
            self._greeting.close()
        if self._shelf is not None:
            self._shelf.close()
        self._pipes = self._greeting = self._shelf = None

    def close(self) -> None:
        self.drop_client()
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _see_to(self, ready: int) -> None:
        if ready == self._process.control.fileno():
            self._process.read()
        elif self._socket is not None and ready == self._socket.fileno():
            self.drop_client()
            self._greeting, _ = self._socket.accept()
            self._poll.register(self._greeting, select.POLLIN)
        elif self._greeting is not None:
            pipes = shelf = None
            with contextlib.suppress(ConnectionError):
                pipes, shelf = Pipes.accept(self._greeting)
                if pipes is None:
                    self._greeting.sendall(frame(Failed(0, _NO_PIPES)), QUIETLY)
            self.drop_client()
            self._pipes, self._shelf = pipes, None if shelf is None else Shelf(shelf)
            if pipes is not None:
                self._poll.register(pipes.reading, select.POLLIN)

    def _run_until_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        """An async environment's tasks go on between its calls."""
        fds = [each.fileno() for each in (self._process.control, self._socket, self._greeting) if each is not None]
        fds += [self._pipes.reading] if self._pipes else []
        for fd in fds:
            loop.add_reader(fd, loop.stop)
        loop.run_forever()
        for fd in fds:
            loop.remove_reader(fd)


def _wait_and(poll: select.poll, then: Callable[[], None]) -> list[tuple[int, int]]:
    ready = poll.poll()
    then()
    return ready
