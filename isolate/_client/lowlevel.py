"""All that the integrations, the commands and the audit may use of the client, besides its public interface.

A session's `Driver` has its calls as coroutines, with the few choices that `Session` doesn't offer. `wait` runs one
of them, `together` runs many, and an asyncio program awaits them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from isolate._client import awaited, machine
from isolate._client.arguments import as_seed, as_timeout, fresh_seed
from isolate._client.blocking import BaseClient, Client, Runtime, connect
from isolate._client.broker_pool import BrokerPool, EmbeddedPool, SinglePool
from isolate._client.driver import NO_OPTIONS, Driver, Options
from isolate._client.session import BaseSession, Session, together, wait
from isolate._client.waiting import ASYNC, BLOCKING, drive, drive_all
from isolate._files.settings import Settings
from isolate._journal import series
from isolate._protocol import messages as p
from isolate._protocol.messages import EncodedSpec
from isolate._spec import Spec
from isolate.errors import ConfigError, IsolateError

__all__ = [
    "BaseClient",
    "BaseSession",
    "Client",
    "Driver",
    "Options",
    "Runtime",
    "Session",
    "as_seed",
    "as_timeout",
    "client_of",
    "close_many",
    "connect",
    "drive",
    "driver_of",
    "fresh_seed",
    "open_async",
    "open_baseline",
    "open_blocking",
    "open_many",
    "open_object",
    "open_object_async",
    "portable",
    "resumable",
    "resume",
    "shares_modules",
    "succeeded",
    "together",
    "wait",
]

T = TypeVar("T")

_shared: dict[int, BrokerPool] = {}  # by process


def client_of(runtime: BaseClient | None) -> Client:
    """Return a blocking client for any client, or else for the shared runtime, which starts at its first call."""
    if runtime is None:
        return Client(_shared.get(os.getpid()) or _shared.setdefault(os.getpid(), EmbeddedPool(Settings())))
    if not isinstance(runtime, BaseClient):
        raise ConfigError(f"runtime must come from isolate.Runtime or isolate.connect, not be {runtime!r}.")
    return Client(runtime._pool)


def shares_modules(client: Client) -> bool:
    """Do its workers find modules as this process does?"""
    return client._pool.shares_modules


def driver_of(session: BaseSession) -> Driver:
    return session._driver


def open_many(client: Client, specs: Sequence[Spec]) -> list[Session]:
    """Open sessions side by side: all of them, or none."""
    pool = client._pool
    encoded = {key: pool.encode(spec) for key, spec in {id(spec): spec for spec in specs}.items()}
    opened = drive_all([Driver.open(pool, BLOCKING, encoded[id(spec)]) for spec in specs])
    if any(isinstance(driver, IsolateError) for driver in opened):
        drive_all([driver.close() for driver in opened if isinstance(driver, Driver)])
    return [Session(driver) for driver in succeeded(opened)]


def open_object(client: Client, spec: Spec, seed: int | None = None, family: str = "object") -> Session:
    """Open a session of any object, which needs no `reset` and no `step`."""
    return Session(drive(Driver.open(client._pool, BLOCKING, client._pool.encode(spec, family), Options(seed))))


def open_baseline(
    client: Client, env: Spec | EncodedSpec, import_seed: int = 0, family: str = "callable", **changes: Any
) -> Session:
    """Open a session whose calls go to a worker's `Baseline` of this environment."""
    spec = client._pool.encode(env, family) if isinstance(env, Spec) else env
    spec = replace(
        spec, **{"baseline": import_seed, "prebuild": False, "replayable": False, "checkpoint": 0, **changes}
    )
    return Session(drive(Driver.open(client._pool, BLOCKING, spec)))


async def open_blocking(client: Client, spec: Spec) -> Session:
    return Session(await Driver.open(client._pool, BLOCKING, client._pool.encode(spec)))


async def open_async(
    client: Client, spec: Spec, options: Options = NO_OPTIONS, family: str = "callable"
) -> awaited.Session:
    return awaited.Session(await Driver.open(client._pool, ASYNC, client._pool.encode(spec, family), options))


async def open_object_async(client: Client, spec: Spec, seed: int | None) -> awaited.Session:
    return await open_async(client, spec, Options(seed), "object")


async def resumable(client: Client, spec: Spec) -> list[p.Resumable]:
    pool = client._pool
    await pool.ready(ASYNC)
    encoded = pool.encode(spec, "object")
    request = p.FindResumable(encoded.target, encoded.built_with())
    return (await ASYNC.expect(await pool.place(ASYNC, None), request, p.Resumables)).rollouts


async def resume(client: Client, spec: Spec, episode_id: str, calls: int | None) -> awaited.Session:
    """Open a branch of a stored rollout, after so many of its model's calls."""
    pool = client._pool
    connection = await pool.place(ASYNC, None)
    point = await ASYNC.expect(connection, p.LocateCall(episode_id, calls), p.Point, episode_id)
    driver = Driver.at(pool, ASYNC, connection, pool.encode(spec, "object"), NO_OPTIONS)
    history = machine.History(point.seq, was_reset=True, running=True)
    return awaited.Session(await driver.opened_by(machine.Rewind(point, series.Ids().new(), history)))


def portable(runtime: BaseClient | None) -> Any:
    """Return what gives a client of the same broker, in a process that gets it as a pickle."""
    if runtime is None or not isinstance(runtime._pool, SinglePool):
        return runtime
    return _Connect(runtime.address, getattr(runtime._pool, "key_file", None))


class _Connect:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, self._arguments


def close_many(sessions: Iterable[Session]) -> None:
    succeeded(drive_all([session._driver.close() for session in sessions]))


def succeeded(results: list[T | IsolateError]) -> list[T]:
    for result in results:
        if isinstance(result, IsolateError):
            raise result
    return results  # type: ignore[return-value]
