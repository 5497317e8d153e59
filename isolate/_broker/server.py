"""The broker's ZeroMQ sockets: it reads requests, answers each exactly once, and keeps the leases."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import stat
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq
from msgspec import Raw
from zmq.auth.thread import ThreadAuthenticator

from isolate._broker.broker import Broker
from isolate._broker.monitor import Monitor
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.session_table import Peer
from isolate._files import keys
from isolate._files.settings import Settings
from isolate._protocol import messages as p
from isolate._protocol.failures import describe, failure_of
from isolate._system import run_folder
from isolate._system.shortage import FILES, out_of
from isolate.errors import AtCapacity, ConfigError, IsolateError, NotAllowed, ProtocolError

#: For each client: requests in progress or with unacknowledged replies, and the bytes of those replies.
MOST_REQUESTS = 32_768
MOST_BYTES = 1 << 30
_READS_PER_TURN = 32
_FILES_IN_RESERVE = 32  # below this a new client is sent away, while there is still room to tell it so
_DOMAIN = "isolate"
_MALFORMED = (msgspec.DecodeError, RecursionError, UnicodeError)

_encode = msgspec.msgpack.Encoder().encode
_decode_version = msgspec.msgpack.Decoder(list[Raw]).decode
_decode_batch = msgspec.msgpack.Decoder(p.Requests).decode
_decode_request = msgspec.msgpack.Decoder(p.Request).decode


@dataclass(eq=False)
class ClientConnection:
    """A client's connection, across reconnects."""

    socket: zmq.Socket[bytes]
    identity: bytes
    peer: Peer
    leased: bool
    replies: dict[int, bytes | None] = field(default_factory=dict)  # None while in progress
    reply_bytes: int = 0
    outbox: list[tuple[int, Raw]] = field(default_factory=list)
    lost_since: float | None = None


class Server:
    def __init__(
        self,
        settings: Settings,
        broker: Broker,
        monitor: Monitor,
        supervisor: Supervisor,
        *,
        host: int | None,
        cluster: bool,
    ) -> None:
        self._settings = settings
        self._broker = broker
        self._monitor = monitor
        self._supervisor = supervisor
        self._host = host
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None
        self._sockets: dict[zmq.Socket[bytes], bool] = {}  # whether each is local
        self._paths: dict[str, zmq.Socket[bytes]] = {}  # of the local ones
        self._names: dict[str, str] = {}  # of the keys that have been admitted
        self._connections: dict[tuple[zmq.Socket[bytes], bytes, str], ClientConnection] = {}
        self._due: set[ClientConnection] = set()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.draining = False

    def bind(self, address: str) -> str:
        """Listen there, and return the address with any wildcard port filled in."""
        local = address.startswith("ipc://")
        socket = self._context.socket(zmq.ROUTER)
        self._sockets[socket] = local
        lease = min(self._settings.lease, 3600) * 1000
        socket.setsockopt(zmq.LINGER, 500)
        socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        socket.setsockopt(zmq.MAXMSGSIZE, p.MAX_MESSAGE)
        socket.setsockopt(zmq.BACKLOG, 1024)
        # ZeroMQ's own thread answers these, so a client is alive however long its Python is busy.
        socket.setsockopt(zmq.HEARTBEAT_IVL, max(50, int(lease / 6)))
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, max(200, int(lease / 3)))
        socket.setsockopt(zmq.IPV6, "[" in address)
        if not local and self._settings.keys is not None:
            self._require_keys(socket, self._settings.keys)
        self._listen(socket, address)
        self._loop.add_reader(socket.fileno(), self._read, socket)
        self._loop.call_soon(self._read, socket)
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def run(self) -> None:
        """Greet each client, and free the sessions of one that has been out of reach for a whole lease."""
        while True:
            await asyncio.sleep(min(1.0, self._settings.lease / 6))
            now = time.monotonic()
            for path, socket in self._paths.items():
                if not os.path.exists(path):  # a cleaner of temporary files has removed it
                    self._supervisor.mend_folders()
                    with contextlib.suppress(ConfigError):
                        self._listen(socket, f"ipc://{path}", again=True)
            for key, connection in list(self._connections.items()):
                if self._send(connection):
                    connection.lost_since = None
                elif connection.lost_since is None:
                    connection.lost_since = now
                elif connection.leased and now - connection.lost_since >= self._settings.lease:
                    del self._connections[key]
                    self._broker.close_all(connection.peer, "abandoned")
            self._read_all()

    def close(self) -> None:
        self._flush()
        for socket in self._sockets:
            self._loop.remove_reader(socket.fileno())
            socket.close()
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.term()
        for path in (*self._paths, *(f"{each}.lock" for each in self._paths)):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._paths.clear()  # or `run` would put them back while the workers end

    def _listen(self, socket: zmq.Socket[bytes], address: str, *, again: bool = False) -> None:
        mask = os.umask(0o077)
        try:
            if address.startswith("ipc://"):
                if not (again and os.path.exists(f"{address[6:]}.lock")):
                    self._claim(address[6:])
                self._paths[address[6:]] = socket
            socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
        except (zmq.ZMQError, OSError) as error:
            hint = " Is another broker there?" if error.errno == errno.EADDRINUSE else ""
            raise ConfigError(f"Can't listen on {address}: {error.strerror}.{hint}") from None
        finally:
            os.umask(mask)

    def _claim(self, path: str) -> None:
        """ZeroMQ would unlink whatever is at an ipc path, another broker's socket included."""
        os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
        if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise ConfigError(f"Can't listen on ipc://{path}: something other than a socket is there.")
        if run_folder.lock(f"{path}.lock", patience=1.0) is None:
            raise ConfigError(f"Another broker is listening on ipc://{path}. Connect to it, or --bind elsewhere.")

    def _require_keys(self, socket: zmq.Socket[bytes], folder: str) -> None:
        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.configure_curve_callback(_DOMAIN, _ClientList(folder, self._names, self._monitor))
            self._authenticator.start()
        key = keys.read_broker_key(folder)
        socket.setsockopt(zmq.ZAP_DOMAIN, _DOMAIN.encode())  # with no domain, CURVE may admit any key
        socket.setsockopt(zmq.CURVE_SECRETKEY, key.secret.encode())
        socket.setsockopt(zmq.CURVE_SERVER, 1)

    def _read_all(self) -> None:
        """ZeroMQ's descriptor signals edges, and any send may swallow one."""
        for socket in self._sockets:
            self._read(socket)

    def _read(self, socket: zmq.Socket[bytes]) -> None:
        for _ in range(_READS_PER_TURN):
            if socket.closed or not int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return
            identity, *frames = socket.recv_multipart(zmq.NOBLOCK, copy=False)
            known = len(self._connections)
            connection = self._connection(socket, identity.bytes, frames[0])
            connection.lost_since = None
            try:
                if len(self._connections) > known and self._supervisor.files_left() < _FILES_IN_RESERVE:
                    raise out_of(FILES)
                self._take(connection, _open(frames))
            except (ProtocolError, AtCapacity) as error:
                self._monitor.refusal(type(error).__name__, str(error), connection.peer.name)
                self._send(connection, failure_of(error))
        self._loop.call_soon(self._read, socket)

    def _connection(self, socket: zmq.Socket[bytes], identity: bytes, frame: zmq.Frame) -> ClientConnection:
        local = self._sockets[socket]
        guest = not local and not self._cluster
        owner = ""
        if guest:
            owner = "anyone" if self._authenticator is None else str(frame.get("User-Id"))
        connection = self._connections.get((socket, identity, owner))
        if connection is None:
            # The host of an embedded broker is watched by its pid, so it may be stopped for as long as it likes.
            is_host = local and identity.startswith(b"%d-" % (self._host or 0))
            peer = Peer(local, guest, owner, self._names.get(owner))
            connection = self._connections[socket, identity, owner] = ClientConnection(
                socket, identity, peer, not is_host
            )
        return connection

    def _take(self, connection: ClientConnection, batch: p.Requests) -> None:
        forgotten = batch.received
        if batch.awaited is not None:
            forgotten = list(connection.replies.keys() - set(batch.awaited))
        for number in forgotten:
            connection.reply_bytes -= len(connection.replies.pop(number, None) or b"")
        for number, raw in batch.requests:
            if number in connection.replies:
                if (reply := connection.replies[number]) is not None:
                    self._post(connection, number, reply)
            elif not self.draining:  # while draining, a request is left for the client to send to the next broker
                self._start(connection, number, raw)
        if not batch.requests and not batch.received:
            self._post_soon(connection)

    def _start(self, connection: ClientConnection, number: int, raw: Raw) -> None:
        if len(connection.replies) >= MOST_REQUESTS or connection.reply_bytes > MOST_BYTES:
            error = AtCapacity("This client has too many requests unanswered or unread. Wait for those first.")
            self._post(connection, number, _encode(self._refusal(connection, error)))
            return
        connection.replies[number] = None

        def reply(result: p.Reply | Coroutine[Any, Any, p.Reply]) -> None:
            if isinstance(result, msgspec.Struct):
                if number in connection.replies:
                    connection.replies[number] = data = _encode(result)
                    connection.reply_bytes += len(data)
                    self._post(connection, number, data)
            else:
                self.tasks.add(task := self._loop.create_task(result))
                task.add_done_callback(finished)

        def finished(task: asyncio.Task[p.Reply]) -> None:
            self.tasks.discard(task)
            if task.cancelled():
                if not self.draining:
                    reply(p.Failure("EpisodeOver", "The session was closed, or asked for something else."))
            else:
                error = task.exception()
                reply(task.result() if error is None else self._refusal(connection, error))

        try:
            request = _decode_request(raw)
            if isinstance(request, p.Relay):
                self._broker.relay(connection.peer, request, reply)
            else:
                reply(self._broker.handle(connection.peer, request))
        except Exception as error:
            reply(self._refusal(connection, error))

    def _refusal(self, connection: ClientConnection, error: BaseException) -> p.Failure:
        if isinstance(error, _MALFORMED):
            error = ProtocolError(
                f"The broker got a malformed request: {error}. If the client is of another release of isolate, install "
                "the same on both."
            )
        elif not isinstance(error, IsolateError):
            self._monitor.bug(error)
            error = IsolateError(f"The broker failed to serve this call: {describe(error)}. See its log.")
        if isinstance(error, AtCapacity | NotAllowed | ProtocolError):
            self._monitor.refusal(type(error).__name__, str(error), connection.peer.name)
        return failure_of(error)

    def _post(self, connection: ClientConnection, number: int, reply: bytes) -> None:
        if len(connection.outbox) < 2 * MOST_REQUESTS:
            connection.outbox.append((number, Raw(reply)))
        self._post_soon(connection)

    def _post_soon(self, connection: ClientConnection) -> None:
        """Replies that are ready in one turn of the loop travel together."""
        if not self._due:
            self._loop.call_soon(self._flush)
        self._due.add(connection)

    def _flush(self) -> None:
        due, self._due = self._due, set()
        for connection in due:
            self._send(connection)
        for socket in {connection.socket for connection in due}:
            self._read(socket)

    def _send(self, connection: ClientConnection, failure: p.Failure | None = None) -> bool:
        """Send the connection's outbox, empty or not, and return whether the client is connected."""
        try:
            connection.socket.send(connection.identity, zmq.NOBLOCK | zmq.SNDMORE)
        except zmq.Again:
            return True  # the client is slow to read, and the next greeting tries again
        except zmq.ZMQError:
            connection.outbox = []  # the client asks again when it reconnects
            return False
        connection.socket.send(_encode(p.Replies(p.VERSION, connection.outbox, failure)), zmq.NOBLOCK)
        connection.outbox = []
        return True


class _ClientList:
    """Reads the list at each handshake, so that a key can be added or withdrawn with no restart."""

    def __init__(self, folder: str, names: dict[str, str], monitor: Monitor) -> None:
        self._folder = folder
        self._names = names
        self._loop = asyncio.get_running_loop()
        self._monitor = monitor

    def callback(self, domain: str, key: bytes) -> bool:
        try:
            for name, listed in keys.read_clients(self._folder).items():
                if listed == key.decode():
                    self._names[listed] = name
                    return True
            problem = f"The key {key.decode()} is not on the list of clients."
        except ConfigError as error:
            problem = str(error)
        self._loop.call_soon_threadsafe(self._monitor.refusal, "UnknownKey", problem)
        return False


def _open(frames: list[zmq.Frame]) -> p.Requests:
    try:
        if len(frames) != 1:
            raise ProtocolError(f"A message is one frame, not {len(frames)}.")
        data = frames[0].buffer
        if data[1:2] != bytes([p.VERSION]):
            version = msgspec.msgpack.decode(_decode_version(data)[0], type=int)
            if version != p.VERSION:
                raise ProtocolError(
                    f"The client speaks protocol version {version}, and the broker version {p.VERSION}. "
                    "Install the same release of isolate on both."
                )
        return _decode_batch(data)
    except (*_MALFORMED, IndexError) as error:
        raise ProtocolError(f"The broker got a malformed message: {error}") from None
