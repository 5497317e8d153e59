"""Where a client's sessions go. This pool has one broker; `isolate.ray` has one with many."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from msgspec.structs import replace

from isolate._client.broker_connection import BrokerConnection
from isolate._client.launch import EmbeddedBroker
from isolate._client.notices import LogForwarder, pass_on_warning
from isolate._client.waiting import BLOCKING, Waiter, drive
from isolate._client.warm import WarmWorkers
from isolate._files import keys
from isolate._files.settings import Settings
from isolate._protocol import addresses
from isolate._protocol import messages as p
from isolate._spec import Episode, Spec
from isolate._system import system, worker_environ
from isolate._values import pickles
from isolate._values.specs import encode_spec, without_large
from isolate.errors import BrokerUnavailable, ConfigError

#: How long a call waits for a broker that has gone silent.
PATIENCE = 20.0
_LEAVE_TIMEOUT = 6.0

_pools: weakref.WeakSet[BrokerPool] = weakref.WeakSet()


class BrokerPool:
    #: Do workers find modules as this process does?
    shares_modules = False
    #: May its broker be someone else's?
    is_guest = False

    def __init__(self) -> None:
        self.sessions: weakref.WeakSet[Any] = weakref.WeakSet()
        self.snapshots: weakref.WeakSet[Any] = weakref.WeakSet()
        self.warm = WarmWorkers()
        self.started = False
        self.closed = False
        self.log_forwarder = LogForwarder()
        self._environ: worker_environ.Variables | None = None  # as it was when the brokers began
        self._slimmed: tuple[p.EncodedSpec | None, bool, tuple[p.EncodedSpec, list[bytes]]] = (
            None,
            False,
            (p.EncodedSpec(""), []),
        )
        self._longest_close = 0.0
        self._lock = threading.RLock()
        _pools.add(self)

    def start(self) -> None:
        """Connect, if this process hasn't yet. This blocks."""
        with self._lock:
            if self.closed:
                raise BrokerUnavailable("This client has been closed. Start another.")
            if not self.started:
                system.raise_file_limit()  # each session has a descriptor for its worker's socket
                self._environ = self._environ or worker_environ.Variables()
                self._connect()
                self.started = True

    def close(self) -> None:
        with self._lock:
            self.closed, self.started = True, False
            for session in _live(self.sessions):
                session.disown("Its client has been closed.")
            self.warm.forget()
            self._disconnect()

    def after_fork(self) -> None:
        """In a fork of the host: the sessions are the parent's, and the connection is to be made again."""
        self._lock = threading.RLock()
        self.started = False
        self.warm.forget(inherited=True)
        for session in _live(self.sessions):
            session.disown("It belongs to the parent of this process. attach() takes it over.", inherited=True)

    async def ready(self, waiter: Waiter) -> None:
        if not self.started:
            await waiter.run(self.start)

    def encode(self, given: Spec, family: str = "callable") -> p.EncodedSpec:
        pickles.met_a_manager.set(False)
        spec = self.placed(encode_spec(given, family))
        self._longest_close = max(self._longest_close, spec.close_timeout)
        if pickles.met_a_manager.get() and not self.is_guest:
            # A manager admits only processes that have its host's key.
            key = multiprocessing.current_process().authkey.hex()
            spec = replace(spec, host_environ={**spec.host_environ, "ISOLATE_AUTHKEY": key})
        return spec

    def placed(self, spec: p.EncodedSpec) -> p.EncodedSpec:
        """Add this process's module path, working directory and variables, if workers are to share them."""
        if not self.shares_modules:
            return spec
        return replace(
            spec,
            path=worker_environ.module_path([*sys.path, ""], foreign=spec.python is not None),
            cwd=os.getcwd(),
            host_environ=self._environ.changes() if self._environ else {},
        )

    def slim(self, spec: p.EncodedSpec, connection: BrokerConnection) -> tuple[p.EncodedSpec, list[bytes]]:
        """Take the large arguments out of a spec. Resets ask for the same one again and again."""
        known, local, result = self._slimmed
        if known is not spec or local != connection.local:
            result = without_large(spec, factory_too=connection.local)  # Ray brings a callable to another node
            self._slimmed = spec, connection.local, result
        return result

    def held_at(self, connection: BrokerConnection) -> p.Retain | None:
        """Return the sessions and snapshots at that broker."""
        sessions, snapshots = (
            [held for each in _live(kind) if (held := each.held_at(connection))]
            for kind in (self.sessions, self.snapshots)
        )
        return p.Retain(sessions, snapshots) if sessions or snapshots else None

    async def episodes(self, waiter: Waiter, *, memory: bool) -> list[Episode]:
        await self.ready(waiter)
        listings = await waiter.list_episodes(await self.connections(waiter), p.ListEpisodes(memory))
        return [episode for listing in listings.values() for episode in listing.episodes]

    @property
    def broker_pid(self) -> int:
        return drive(BLOCKING.expect(self.nearest(), p.Hello(), p.Welcome)).pid

    # What a pool with many brokers does differently

    def nearest(self) -> BrokerConnection:
        """Return the connection to this machine's broker, or else to any."""
        raise NotImplementedError

    async def connections(self, waiter: Waiter) -> list[BrokerConnection]:
        raise NotImplementedError

    async def place(self, waiter: Waiter, spec: p.EncodedSpec | None) -> BrokerConnection:
        """Choose the broker for a new session."""
        return (await self.connections(waiter))[0]

    async def ship(self, waiter: Waiter, connection: BrokerConnection, spec: p.EncodedSpec) -> p.EncodedSpec:
        """Return the spec as that broker is to get it."""
        return spec

    def reserved(self, waiter: Waiter, episode_id: str | None) -> AbstractAsyncContextManager[BrokerConnection | None]:
        """Keep other clients off this id for the block, and give the broker that has it live."""
        return nullcontext()

    def _connect(self) -> None:
        raise NotImplementedError

    def _disconnect(self) -> None:
        raise NotImplementedError


class SinglePool(BrokerPool):
    def __init__(self) -> None:
        super().__init__()
        self._connection: BrokerConnection
        self._finalizer: Callable[[], object] = lambda: None

    def nearest(self) -> BrokerConnection:
        if not (self.closed and hasattr(self, "_connection")):
            self.start()
        return self._connection

    async def connections(self, waiter: Waiter) -> list[BrokerConnection]:
        return [self._connection]

    def _disconnect(self) -> None:
        self._finalizer()


class RemotePool(SinglePool):
    """A client of a broker that someone else runs."""

    def __init__(self, address: str | None, key: str | os.PathLike[str] | None, patience: float) -> None:
        super().__init__()
        self._address = addresses.default_address() if address is None else address
        addresses.check_address(self._address)
        if not isinstance(patience, int | float) or not patience > 0:
            raise ConfigError(f"timeout must be a positive number of seconds, not {patience!r}.")
        self.key_file = key = key or os.environ.get("ISOLATE_KEY")
        self.is_guest = self._address.startswith("tcp://")
        self._key = keys.read_client_key(key) if key and self.is_guest else None
        self._patience = patience

    def _connect(self) -> None:
        self._connection = connection = BrokerConnection(self._address, self._key, self._patience, self.held_at)
        try:
            drive(BLOCKING.expect(connection, p.Hello(), p.Welcome))
        except BaseException:
            connection.close()
            raise
        self._finalizer = weakref.finalize(self, leave, connection, os.getpid())


class EmbeddedPool(SinglePool):
    """A client of a private broker, which ends with it."""

    shares_modules = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._broker: EmbeddedBroker | None = None

    @property
    def broker_pid(self) -> int:
        """Known without asking, so also while the broker is stopped or being replaced."""
        self.nearest()
        assert self._broker is not None
        return self._broker.pid

    def _disconnect(self) -> None:
        if self._broker is not None:
            self._broker.close_timeout = self._longest_close
        super()._disconnect()

    def _connect(self) -> None:
        if self._broker is None:
            self._broker = broker = EmbeddedBroker(self._settings)
            self._connection = BrokerConnection(
                broker.addresses[0], None, PATIENCE, self.held_at, broker.revive, known=True
            )
            self._finalizer = weakref.finalize(self, _stop, self._connection, broker, os.getpid())
        else:  # a fork of the host is one more client of the host's broker
            self._connection = BrokerConnection(self._broker.addresses[0], None, PATIENCE, self.held_at)
            self._finalizer = weakref.finalize(self, leave, self._connection, os.getpid())


def _live(objects: weakref.WeakSet[Any]) -> list[Any]:
    """Another thread may be adding one, and copying the references is one call into C."""
    return [each for reference in objects.data.copy() if (each := reference())]  # type: ignore[attr-defined]


def leave(connection: BrokerConnection, pid: int) -> None:
    """Close a connection's sessions, if its broker answers soon, and then the connection."""
    if pid == os.getpid():
        if connection.connected:
            pass_on_warning(drive(BLOCKING.ask(connection, p.Leave(), _LEAVE_TIMEOUT)))
        connection.close()


def _stop(connection: BrokerConnection, broker: EmbeddedBroker, pid: int) -> None:
    if pid == os.getpid():
        broker.stop()
        connection.close()


def _after_fork() -> None:
    for pool in list(_pools):
        pool.after_fork()


os.register_at_fork(after_in_child=_after_fork)
