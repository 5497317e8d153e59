"""A client's connection to one broker. A thread owns the ZeroMQ socket, and asks again after a reconnect."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from msgspec import Raw
from zmq.utils.monitor import recv_monitor_message

from isolate._files.keys import ClientKey
from isolate._protocol import messages as p
from isolate._system.shortage import FILES, PROCESSES, out_of
from isolate.errors import ConfigError, IsolateError

#: Gets the reply, or None if the broker's whole node has been lost. It runs on the connection's thread.
OnReply = Callable[[p.Reply | None], None]

_FIRST_PATIENCE = 5.0
_BATCH_BYTES = 1 << 20
_FILES, _THREADS = 12, 4  # that a connection takes, and one to spare
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED

_encode = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(p.Replies).decode
_decode_reply = msgspec.msgpack.Decoder(p.Reply).decode


class BrokerConnection:
    """`post`, `cancel` and `flush` take no lock, so a finalizer may call them from anywhere."""

    def __init__(
        self,
        address: str,
        key: ClientKey | None,
        patience: float,
        held_at: Any,
        revive: Callable[[], None] | None = None,
        *,
        known: bool = False,
    ) -> None:
        """A broker that is `known` to be there gets full patience from the start. Else a wrong address fails fast.

        `held_at` is the method of the client's pool that says what it holds on a connection.
        """
        self.address = address
        self.local = address.startswith("ipc://")
        self.lost = False
        self._key = key
        self._patience = patience
        self._held_at = weakref.WeakMethod(held_at)  # a client that is dropped is to close
        self._revive = revive
        self._numbers = itertools.count()
        self._queue: collections.deque[tuple[int, Raw | None, OnReply | None]] = collections.deque()
        self._ended: p.Failure | None = None
        self._signalled = False
        _check_room()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)

        # From here down, only the thread touches these.
        self._unanswered: dict[int, tuple[Raw, OnReply | None]] = {}
        self._received: list[int] = []  # or cancelled: the broker is to forget these
        self.connected = self._resume = False
        self._met = known
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._monitor = self._socket.get_monitor_socket(_EVENTS)
        try:
            self._dial()
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ConfigError(f"Can't connect to {address!r}: {error.strerror}.") from None
        self._thread = threading.Thread(target=self._run, name="isolate-connection", daemon=True)
        self._thread.start()

    def post(self, request: p.Request, on_reply: OnReply | None = None) -> int:
        """Queue a request, which `flush` then sends along with any others."""
        number = next(self._numbers)
        self._queue.append((number, Raw(_encode(request)), on_reply))
        if self._ended is not None:
            self._fail_queued()
        return number

    def cancel(self, number: int) -> None:
        self._queue.append((number, None, None))

    def flush(self) -> None:
        if self._queue and not self._signalled:
            self._signalled = True
            self._wake()

    def close(self, *, lost: bool = False) -> None:
        self.lost = lost
        self._end(p.Failure("BrokerUnavailable", "This client has been closed. Start another."))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=60)

    def _end(self, failure: p.Failure) -> None:
        self._ended = self._ended or failure
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def _dial(self) -> None:
        options: dict[int, int | bytes] = {
            zmq.ROUTING_ID: b"%d-%b" % (os.getpid(), secrets.token_hex(12).encode()),
            zmq.IMMEDIATE: 1,  # queue nothing for a broker that isn't there: we decide what to send again
            zmq.SNDHWM: 0,
            zmq.RCVHWM: 0,
            zmq.RECONNECT_IVL: 20,
            zmq.RECONNECT_IVL_MAX: 250,
            zmq.CONNECT_TIMEOUT: 2000,
            zmq.HEARTBEAT_IVL: 1000,
            zmq.HEARTBEAT_TIMEOUT: 10_000,
            zmq.IPV6: "[" in self.address,
        }
        if self._key is not None and not self.local:
            options[zmq.CURVE_SERVERKEY] = self._key.broker.encode()
            options[zmq.CURVE_PUBLICKEY] = self._key.public.encode()
            options[zmq.CURVE_SECRETKEY] = self._key.secret.encode()
        for option, value in options.items():
            self._socket.setsockopt(option, value)
        self._socket.connect(self.address)

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        silence, then = 0.0, time.monotonic()
        try:
            while self._ended is None:
                ready = dict(poller.poll(5 if self._resume else 250))
                now = time.monotonic()
                # Time for which this process was stopped doesn't count against the broker.
                silence = silence + min(now - then, 1.0) if self._unanswered else 0.0
                then = now
                if self._monitor in ready:
                    self._note(recv_monitor_message(self._monitor)["event"])
                if self._wakeup.fileno() in ready:
                    self._wakeup.recv(4096)
                self._signalled = False  # also if Ctrl-C came before the thread was woken
                if self._socket in ready:
                    silence = 0.0
                    self._read(self._socket.recv(copy=False).buffer)
                self._write()
                if not self.connected and self._revive is not None:
                    self._restart(self._revive)
                patience = self._patience if self._met else min(self._patience, _FIRST_PATIENCE)
                if silence > patience:
                    self._fail_unanswered(
                        p.Failure(
                            "BrokerUnavailable",
                            f"The broker at {self.address} hasn't answered for {patience:g} s. Check that "
                            "`isolate serve` is running there, and call again.",
                        )
                    )
        finally:
            self._end(p.Failure("BrokerUnavailable", "The connection to the broker failed. Connect again."))
            self._fail_unanswered(self._ended)
            self._fail_queued()
            self._context.destroy(linger=0)
            self._wakeup.close()
            self._waker.close()

    def _note(self, event: int) -> None:
        self.connected = self._resume = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self.connected and (held_at := self._held_at()) and (held := held_at(self)):
            self.post(held)  # the broker may be a new one
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            advice = "Ask its operator to add this key's public half to clients.toml."
            self._end(p.Failure("NotAllowed", f"The broker at {self.address} refused this key. {advice}"))
        elif not self._met and not self.local and not self.connected:
            cause = "This key may be for another broker, or the broker may use no keys."
            if self._key is None:
                cause = "It probably wants a key: pass key=, or set ISOLATE_KEY."
            self._end(p.Failure("BrokerUnavailable", f"The broker at {self.address} hangs up on us. {cause}"))

    def _restart(self, revive: Callable[[], None]) -> None:
        try:
            revive()
        except IsolateError as error:
            self._end(p.Failure("BrokerUnavailable", f"The broker died, and another can't start: {error}"))

    def _read(self, data: memoryview) -> None:
        self._met = True
        try:
            # Whatever else a later protocol changes, a message starts with its version.
            version = data[1] if data[1] == p.VERSION else msgspec.msgpack.decode(data)[0]
            if version != p.VERSION:
                raise ValueError(
                    f"it speaks protocol version {version}, and this client version {p.VERSION}. Install the "
                    "same release of isolate on both"
                )
            batch = _decode_batch(data)
            for number, raw in batch.replies:
                if number in self._unanswered:
                    reply = _decode_reply(raw)
                    self._received.append(number)
                    if on_reply := self._unanswered.pop(number)[1]:
                        on_reply(reply)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            self._end(p.Failure("ProtocolError", f"The broker at {self.address} can't be understood: {error}."))
        else:
            if batch.failure is not None:
                self._end(batch.failure)

    def _write(self) -> None:
        fresh = []
        while self._queue:
            number, raw, on_reply = self._queue.popleft()
            if raw is None:
                self._unanswered.pop(number, None)
                self._received.append(number)
            else:
                self._unanswered[number] = raw, on_reply
                fresh.append((number, raw))
        if self._resume:
            fresh = [(number, raw) for number, (raw, _) in self._unanswered.items()]
        # Acknowledgements ride with the next request, unless there are many.
        if self.connected and (fresh or self._resume or len(self._received) > 64):
            try:
                self._send(fresh)
            except zmq.Again:
                self._resume = True
            else:
                # The broker reads acknowledgements first, so what was cancelled before it was sent needs another.
                self._resume, self._received = False, [number for number, _ in fresh if number not in self._unanswered]

    def _send(self, requests: list[tuple[int, Raw]]) -> None:
        """Send in parts of a bounded size, since ZeroMQ drops an oversized message without a word."""
        batch = p.Requests(p.VERSION, [], self._received, list(self._unanswered) if self._resume else None)
        size = 0
        for request in requests:
            if size > _BATCH_BYTES:
                self._socket.send(_encode(batch), zmq.NOBLOCK)
                batch, size = p.Requests(p.VERSION, []), 0
            batch.requests.append(request)
            size += len(request[1])
        self._socket.send(_encode(batch), zmq.NOBLOCK)

    def _fail_unanswered(self, failure: p.Failure | None) -> None:
        unanswered, self._unanswered = self._unanswered, {}
        self._received += unanswered
        for _, on_reply in unanswered.values():
            if on_reply is not None:
                on_reply(None if self.lost else failure)

    def _fail_queued(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                if on_reply := self._queue.popleft()[2]:
                    on_reply(None if self.lost else self._ended)


def _check_room() -> None:
    """ZeroMQ aborts the process if it can't have its threads and descriptors, so see first that there are enough."""
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(_FILES):
                stack.enter_context(socket.socket(socket.AF_UNIX))
            release = threading.Event()
            for _ in range(_THREADS):
                (thread := threading.Thread(target=release.wait, args=(5,))).start()
                stack.callback(thread.join)
                stack.callback(release.set)
        except (OSError, RuntimeError) as error:
            raise out_of(FILES if isinstance(error, OSError) else PROCESSES) from None
