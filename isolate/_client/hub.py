"""Where a client's sessions go. This hub has one broker; `isolate.ray` has one with many."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from msgspec.structs import replace

from isolate._client.launch import EmbeddedBroker
from isolate._client.transport.link import Link
from isolate._client.transport.waiting import BLOCKING, Waiter, drive
from isolate._files import keys
from isolate._files.settings import Settings
from isolate._spec import Episode, Spec
from isolate._wire import linux, places
from isolate._wire import protocol as p
from isolate._wire.classes import dump_pickle
from isolate._wire.codec import MAX_SIZE, Codec
from isolate._wire.failures import describe
from isolate.errors import BrokerUnavailable, ConfigError, EncodeError, SpecError

#: How long a call waits for a broker that has gone silent.
PATIENCE = 20.0
_LEAVE_TIMEOUT = 6.0

_hubs: weakref.WeakSet[Hub] = weakref.WeakSet()


class Hub:
    #: Do workers find modules as this process does?
    shares_modules = False

    def __init__(self) -> None:
        self.sessions: weakref.WeakSet[Any] = weakref.WeakSet()
        self.started = False
        self.closed = False
        self._lock = threading.RLock()
        _hubs.add(self)

    def start(self) -> None:
        """Connect, if this process hasn't yet. This blocks."""
        with self._lock:
            if self.closed:
                raise BrokerUnavailable("This client has been closed. Start another.")
            if not self.started:
                linux.raise_file_limit()  # each session has a descriptor for its lane
                self._connect()
                self.started = True

    def close(self) -> None:
        with self._lock:
            self.closed, self.started = True, False
            for session in list(self.sessions):
                session.disown("Its client has been closed.")
            self._disconnect()

    def after_fork(self) -> None:
        """In a fork of the host: the sessions are the parent's, and the connection is to be made again."""
        self._lock = threading.RLock()
        self.started = False
        for session in list(self.sessions):
            session.disown("It belongs to the parent of this process. attach() takes it over.", inherited=True)

    async def ready(self, waiter: Waiter) -> None:
        if not self.started:
            await waiter.run(self.start)

    def recipe(self, spec: Spec) -> p.Recipe:
        target, factory = spec.target, None
        if not isinstance(target, str):
            named = getattr(target, "func", target)
            label = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', type(named).__name__)}"
            try:
                target, factory = f"callable:{label}", dump_pickle(target)
            except Exception as error:
                raise SpecError(
                    f"{label} can't be sent to a worker: {describe(error)}. Have it build what it needs itself, "
                    "or name it as python:module:factory."
                ) from error
        if not target.isprintable():
            raise SpecError(f"{target!r} is not a target such as 'textarena:Wordle-v0'.")
        encode = Codec(local=True).encode
        kwargs = {name: bytes(encode(value, f"kwargs[{name!r}]")) for name, value in spec.kwargs.items()}
        if len(factory or b"") + sum(map(len, kwargs.values())) > MAX_SIZE:
            raise EncodeError(f"The spec of {target} is past the size limit of {MAX_SIZE >> 20} MiB.")
        python = None if spec.python is None else os.fspath(spec.python)
        recipe = p.Recipe(
            target.strip(),
            kwargs,
            factory,
            dict(spec.environ),
            os.path.abspath(python) if python and os.sep in python else python,
            None if spec.step_timeout is None else float(spec.step_timeout),
            None if spec.reset_timeout is None else float(spec.reset_timeout),
            None if spec.memory_limit is None else int(spec.memory_limit),
            spec.prebuild,
            bool(spec.reuse_worker),
            spec.replayable,
        )
        return self.placed(recipe)

    def placed(self, recipe: p.Recipe) -> p.Recipe:
        """Add this process's module path and working directory, if workers are to share them."""
        if not self.shares_modules:
            return recipe
        return replace(
            recipe,
            path=places.module_path([*sys.path, ""], foreign=recipe.python is not None),
            cwd=os.getcwd(),
        )

    async def episodes(self, waiter: Waiter, *, memory: bool) -> list[Episode]:
        await self.ready(waiter)
        listings = await waiter.survey(await self.links(waiter), p.Survey(memory))
        return [episode for listing in listings.values() for episode in listing.episodes]

    @property
    def broker_pid(self) -> int:
        return drive(BLOCKING.expect(self.nearest(), p.Hello(), p.Welcome)).pid

    # What a hub with many brokers does differently

    def nearest(self) -> Link:
        """Return the link to this machine's broker, or else to any."""
        raise NotImplementedError

    async def links(self, waiter: Waiter) -> list[Link]:
        raise NotImplementedError

    async def place(self, waiter: Waiter, recipe: p.Recipe | None) -> Link:
        """Choose the broker for a new session."""
        return (await self.links(waiter))[0]

    async def ship(self, waiter: Waiter, link: Link, recipe: p.Recipe) -> p.Recipe:
        """Return the recipe as that broker is to get it."""
        return recipe

    def reserved(self, waiter: Waiter, episode_id: str | None) -> AbstractAsyncContextManager[Link | None]:
        """Keep other clients off this id for the block, and give the broker that has it live."""
        return nullcontext()

    def _connect(self) -> None:
        raise NotImplementedError

    def _disconnect(self) -> None:
        raise NotImplementedError


class SingleHub(Hub):
    def __init__(self) -> None:
        super().__init__()
        self._link: Link
        self._finalizer: Callable[[], object] = lambda: None

    def nearest(self) -> Link:
        if not (self.closed and hasattr(self, "_link")):
            self.start()
        return self._link

    async def links(self, waiter: Waiter) -> list[Link]:
        return [self._link]

    def _disconnect(self) -> None:
        self._finalizer()


class RemoteHub(SingleHub):
    """A client of a broker that someone else runs."""

    def __init__(self, address: str | None, key: str | os.PathLike[str] | None, patience: float) -> None:
        super().__init__()
        self._address = places.default_address() if address is None else address
        places.check_address(self._address)
        if not isinstance(patience, int | float) or not patience > 0:
            raise ConfigError(f"timeout must be a positive number of seconds, not {patience!r}.")
        key = key or os.environ.get("ISOLATE_KEY")
        self._key = keys.read_client_key(key) if key and self._address.startswith("tcp://") else None
        self._patience = patience

    def _connect(self) -> None:
        self._link = link = Link(self._address, self._key, self._patience)
        try:
            drive(BLOCKING.expect(link, p.Hello(), p.Welcome))
        except BaseException:
            link.close()
            raise
        self._finalizer = weakref.finalize(self, leave, link, os.getpid())


class EmbeddedHub(SingleHub):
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

    def _connect(self) -> None:
        if self._broker is None:
            self._broker = broker = EmbeddedBroker(self._settings)
            self._link = Link(broker.addresses[0], None, PATIENCE, broker.revive, known=True)
            self._finalizer = weakref.finalize(self, _stop, self._link, broker, os.getpid())
        else:  # a fork of the host is one more client of the host's broker
            self._link = Link(self._broker.addresses[0], None, PATIENCE)
            self._finalizer = weakref.finalize(self, leave, self._link, os.getpid())


def leave(link: Link, pid: int) -> None:
    """Close a link's sessions, if its broker answers soon, and then the link."""
    if pid == os.getpid():
        if link.connected:
            left = threading.Event()
            link.post(p.Leave(), lambda _: left.set())
            link.flush()
            left.wait(_LEAVE_TIMEOUT)
        link.close()


def _stop(link: Link, broker: EmbeddedBroker, pid: int) -> None:
    if pid == os.getpid():
        broker.stop()
        link.close()


def _after_fork() -> None:
    for hub in list(_hubs):
        hub.after_fork()


os.register_at_fork(after_in_child=_after_fork)
