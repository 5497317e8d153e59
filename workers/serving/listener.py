"""A worker's loop. It waits for the supervisor, and on a socket of its own whose name only its session knows."""

from __future__ import annotations

import asyncio
import select
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from isolate._protocol.framing import Frames
from isolate._protocol.messages import MAX_PENDING, Call, decode_call
from isolate.errors import ProtocolError

from ..forking.process import Message, Process
from .calls import Calls

_SEND_BUFFER = 4 << 20
_MALFORMED = (msgspec.DecodeError, ProtocolError, RecursionError, UnicodeError)


class Listener:
    def __init__(self, process: Process, path: str | None) -> None:
        """With no `path`, calls come only by way of the supervisor."""
        self._process = process
        self._poll = select.poll()
        self._poll.register(process.control, select.POLLIN)
        self._socket: socket.socket | None = None
        self._client: socket.socket | None = None
        self._frames = Frames()
        if path is not None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(path)
            self._socket.listen(MAX_PENDING)
            self._poll.register(self._socket, select.POLLIN)

    def files(self) -> list[int]:
        return [each.fileno() for each in (self._socket, self._client) if each is not None]

    def serve(self, calls: Calls, before_each: Callable[[], None] | None) -> Message:
        """Pass calls on until the supervisor has an instruction, and return that."""
        process = self._process
        wait = self._poll.poll if before_each is None else lambda: (self._poll.poll(), before_each())[0]
        while True:
            ready = self._serve_client(calls, wait, hurry=before_each is None)
            if self._socket is not None and ready == self._socket.fileno():
                self._accept(self._socket)
            elif process.inbox or ready == process.control.fileno():
                if not isinstance((message := process.receive()).content, Call):
                    return message
                calls.take(process.control, message.content, message.raw)

    def _serve_client(self, calls: Calls, wait: Callable[[], list[tuple[int, int]]], *, hurry: bool) -> int | None:
        """Go on until something else needs seeing to, and return its descriptor if it has one."""
        client: Any = self._client
        frames: Any = self._frames
        inbox, take, executor = self._process.inbox, calls.take, calls.executor
        client_fd = client and client.fileno()
        try:
            while not inbox:
                if executor.adapter.loop is not None:
                    self._run_until_readable(executor.adapter.loop)
                if (ready := wait()[0][0]) != client_fd:
                    return ready
                data: bytes | None = client.recv(frames.want)
                while data:
                    *earlier, last = frames.feed(data) or [None]
                    for raw in earlier:
                        take(client, decode_call(raw), raw)
                    more = (wait, [(client_fd, select.POLLIN)], frames.want) if hurry and frames.is_empty else None
                    data = last and take(client, decode_call(last), last, more)
                if data is not None:
                    break
            else:
                return None
        except _MALFORMED as error:
            calls.refuse(client, ProtocolError(f"The worker got a malformed call: {error}"))
        except ConnectionError:
            pass
        self._drop_client()
        return None

    def close(self) -> None:
        self._drop_client()
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _run_until_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        """An async environment's tasks go on between its calls."""
        sockets: list[Any] = [self._process.control.fileno(), *self.files()]
        for each in sockets:
            loop.add_reader(each, loop.stop)
        loop.run_forever()
        for each in sockets:
            loop.remove_reader(each)

    def _accept(self, listening: socket.socket) -> None:
        self._drop_client()
        self._client, _ = listening.accept()
        self._client.setblocking(True)
        self._client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._frames = Frames()
        self._poll.register(self._client, select.POLLIN)

    def _drop_client(self) -> None:
        if self._client is not None:
            self._poll.unregister(self._client)
            self._client.close()
            self._client = None
