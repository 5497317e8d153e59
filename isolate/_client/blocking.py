"""The blocking client."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Self

from isolate._client.base import BaseClient, BaseRuntime
from isolate._client.batches import run_all
from isolate._client.broker_pool import PATIENCE, RemotePool
from isolate._client.driver import Driver
from isolate._client.machine import Operation
from isolate._client.session import Session, with_locks
from isolate._client.waiting import BLOCKING, drive
from isolate._spec import EnvLike, Episode, Step, as_spec
from isolate.errors import IsolateError

_driver = attrgetter("_driver")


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
        return _in_batches(pairs, Driver.step_operation)

    def reset_many(self, pairs: Iterable[tuple[Session, int | None]], /, **kwargs: Any) -> list[Step | IsolateError]:
        """Reset in parallel, each session with its seed. Return a `Step` or an error for each pair, in order."""
        return _in_batches(pairs, lambda driver, seed: driver.reset_operation(seed, None, kwargs))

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


def _in_batches(pairs: Iterable[tuple[Session, Any]], operation_of: Callable[[Driver, Any], Operation]) -> list[Any]:
    listed = list(pairs)
    if len(batch := dict(listed)) == len(listed):
        return with_locks(batch, _run_batch, batch, operation_of)
    results: list[Step | IsolateError] = []
    batch = {}
    for session, argument in listed:
        if session in batch:  # its second call waits for its first
            results += _in_batches(batch.items(), operation_of)
            batch = {}
        batch[session] = argument
    return results + _in_batches(batch.items(), operation_of)


def _run_batch(batch: dict[Session, Any], operation_of: Callable[[Driver, Any], Operation]) -> list[Any]:
    drivers = list(map(_driver, batch))
    operations = _each(operation_of, drivers, list(batch.values()))
    return _each(Driver.step_of, drivers, run_all(drivers, operations))


def _each(function: Callable[[Driver, Any], Any], drivers: list[Driver], values: list[Any]) -> list[Any]:
    """Apply the function to each driver and its value. An error takes the place of a result, and stays there."""
    results = []
    for driver, value in zip(drivers, values, strict=True):
        try:
            results.append(value if isinstance(value, IsolateError) else function(driver, value))
        except IsolateError as error:
            results.append(error)
    return results
