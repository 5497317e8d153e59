"""The blocking client, and the parts of it that the asyncio client shares."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Self

from isolate._client.broker_pool import PATIENCE, BrokerPool, EmbeddedPool, RemotePool
from isolate._client.driver import Driver
from isolate._client.session import Session, together
from isolate._client.waiting import BLOCKING, drive
from isolate._files import settings
from isolate._spec import EnvLike, Episode, Step, as_spec
from isolate.errors import IsolateError


class BaseClient:
    """The parts of `Client` and `Runtime` that don't wait, and so are the same in both clients."""

    def __init__(self, pool: BrokerPool) -> None:
        self._pool = pool

    @property
    def address(self) -> str:
        """Where `connect` reaches this client's broker."""
        return self._pool.nearest().address

    @property
    def broker_pid(self) -> int:
        return self._pool.broker_pid

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of what holds a client shares its connection


class BaseRuntime(BaseClient):
    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None = None,
        max_sessions: int = settings.MAX_SESSIONS,
        *,
        capacity_wait: float = settings.CAPACITY_WAIT,
        journal: bool = True,
        fsync: bool = False,
        keep_seconds: float | None = None,
        keep_bytes: int | None = None,
        record: bool = False,
    ) -> None:
        chosen = settings.load(
            state_dir=state_dir,
            max_sessions=max_sessions,
            capacity_wait=capacity_wait,
            journal=journal,
            record=record,
            fsync=fsync,
            keep_seconds=keep_seconds,
            keep_bytes=keep_bytes,
        )
        super().__init__(EmbeddedPool(chosen))
        self._created()

    def _created(self) -> None:
        """The blocking client starts here. The asyncio one waits until it is awaited."""


class Client(BaseClient):
    """A thread-safe client of a broker, as `connect` returns it."""

    def open(self, env: EnvLike) -> Session:
        """Build the environment in a new worker, or raise `SpecError`."""
        return Session(drive(Driver.open(self._pool, BLOCKING, self._pool.encode(as_spec(env)))))

    def attach(self, episode_id: str) -> Session:
        """Take over a live episode, or revive one from its journal."""
        return Session(drive(Driver.attach(self._pool, BLOCKING, episode_id)))

    def step_many(self, pairs: Iterable[tuple[Session, Any]]) -> list[Step | IsolateError]:
        """Step in parallel. Return a `Step` or an error for each pair, in order."""
        return together(Driver.step, [(session._driver, action) for session, action in pairs])

    def reset_many(self, pairs: Iterable[tuple[Session, int | None]], /, **kwargs: Any) -> list[Step | IsolateError]:
        """Reset in parallel, each session with its seed. Return a `Step` or an error for each pair, in order."""
        seeds = [(session._driver, seed) for session, seed in pairs]
        return together(lambda driver, seed: driver.reset(seed, None, kwargs), seeds)

    def episodes(self, *, memory: bool = False) -> list[Episode]:
        """List the live episodes. Measuring their `memory` takes a millisecond or two for each."""
        return drive(self._pool.episodes(BLOCKING, memory=memory))

    def close(self) -> None:
        """Close this client's sessions, and its broker if that is its own."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Runtime(BaseRuntime, Client):
    """Starts a private broker, and is a client of it. `docs/api.md` explains the options."""

    def _created(self) -> None:
        self._pool.start()


def connect(
    address: str | None = None, key: str | os.PathLike[str] | None = None, *, timeout: float = PATIENCE
) -> Client:
    """Return a client of a running broker: at `address`, at `ISOLATE_ADDRESS`, or this user's own.

    `key` is a file from `isolate keygen`. A call raises `BrokerUnavailable` once the broker has been silent
    for `timeout` seconds.
    """
    pool = RemotePool(address, key, timeout)
    pool.start()
    return Client(pool)
