"""A worker's loop. It waits for the supervisor, and on a socket of its own whose name only its session knows."""

from __future__ import annotations

import asyncio
import os
import select
import socket
from collections.abc import Callable

import msgspec

from isolate._protocol.framing import QUIETLY, Frames, frame
from isolate._protocol.messages import MAX_PENDING, AnyAnswer, Call, Failed, decode_call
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
        self._client_fd = -1
        self._frames = Frames()
        if path is not None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(path)
            self._socket.listen(MAX_PENDING)
            self._poll.register(self._socket, select.POLLIN)

    def files(self) -> list[int]:
        return [each.fileno() for each in (self._socket, self._client) if each is not None]

    def serve(self, calls: Calls, before_each: Callable[[], None] | None) -> Message:
        """Answer calls until the supervisor has an instruction, and return that."""
        process, executor = self._process, calls.executor
        control = process.control.fileno()
        while True:
            if process.inbox:
                ready = control
            else:
                if executor.adapter.loop is not None:
                    self._run_until_readable(executor.adapter.loop)
                ready = self._poll.poll()[0][0]
            if before_each is not None:
                before_each()

            if ready == self._client_fd:
                self._answer_client(calls)
            elif ready != control:
                self._accept()
            elif isinstance((message := process.receive()).content, Call):
                _send(process.control, calls.answer(message.content, message.raw), calls)
            else:
                return message

    def close(self) -> None:
        self._drop_client()
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _answer_client(self, calls: Calls) -> None:
        client = self._client
        assert client is not None
        try:
            data = client.recv(self._frames.want)
            for raw in self._frames.feed(data):
                _send(client, calls.answer(decode_call(raw), raw), calls)
            if data:
                return
        except _MALFORMED as error:
            _send(client, calls.refusal(ProtocolError(f"The worker got a malformed call: {error}")), calls)
        except ConnectionError:
            pass
        self._drop_client()

    def _run_until_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        """An async environment's tasks go on between its calls."""
        sockets = [self._process.control.fileno(), *self.files()]
        for each in sockets:
            loop.add_reader(each, loop.stop)
        loop.run_forever()
        for each in sockets:
            loop.remove_reader(each)

    def _accept(self) -> None:
        assert self._socket is not None
        self._drop_client()
        self._client, _ = self._socket.accept()
        self._client.setblocking(True)
        self._client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._client_fd, self._frames = self._client.fileno(), Frames()
        self._poll.register(self._client, select.POLLIN)

    def _drop_client(self) -> None:
        if self._client is not None:
            self._poll.unregister(self._client)
            self._client.close()
            self._client, self._client_fd = None, -1


def _send(peer: socket.socket, answer: AnyAnswer | None, calls: Calls) -> None:
    if answer is None:
        return
    try:
        peer.sendall(frame(answer), QUIETLY)
    except OSError:
        pass  # the caller has gone, and will ask again if it comes back
    else:
        if answer.notices is not None:
            calls.after_sending(answer.notices)
    if type(answer) is Failed and answer.fatal:
        os._exit(1)
