"""The asyncio client: the same names as `isolate`, with every call awaited."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from typing import Any, Self

from isolate._client.awaited import Session, Snapshot
from isolate._client.base import BaseClient, BaseRuntime
from isolate._client.broker_pool import PATIENCE, RemotePool
from isolate._client.driver import Driver
from isolate._client.waiting import ASYNC
from isolate._objects.classes import isolated_class
from isolate._objects.rollouts import Rollouts
from isolate._spec import EnvLike, Episode, Step, as_spec
from isolate.aio import textarena
from isolate.errors import IsolateError

__all__ = ["Client", "Rollouts", "Runtime", "Session", "Snapshot", "connect", "isolated", "textarena"]


class Client(BaseClient):
    """A client of a broker. It connects on `async with`, on `await`, or at its first call."""

    async def open(self, env: EnvLike) -> Session:
        return Session(await Driver.open(self._pool, ASYNC, self._pool.encode(as_spec(env))))

    async def attach(self, episode_id: str) -> Session:
        return Session(await Driver.attach(self._pool, ASYNC, episode_id))

    async def step_many(self, pairs: Iterable[tuple[Session, Any]]) -> list[Step | IsolateError]:
        return await ASYNC.gather([session.step(action) for session, action in pairs])

    async def reset_many(
        self, pairs: Iterable[tuple[Session, int | None]], /, **kwargs: Any
    ) -> list[Step | IsolateError]:
        async def reset(session: Session, seed: int | None) -> Step:
            async with session._driver.turn:
                return await session._driver.reset(seed, None, kwargs)

        return await ASYNC.gather([reset(session, seed) for session, seed in pairs])

    async def episodes(self, *, memory: bool = False) -> list[Episode]:
        return await self._pool.episodes(ASYNC, memory=memory)

    async def close(self) -> None:
        await ASYNC.run(self._pool.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._pool.ready(ASYNC)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Runtime(BaseRuntime, Client):
    """Starts a private broker, and is a client of it."""


def connect(
    address: str | None = None, key: str | os.PathLike[str] | None = None, *, timeout: float = PATIENCE
) -> Client:
    """Return a client of a running broker, as `isolate.connect` does."""
    return Client(RemotePool(address, key, timeout))


def isolated(cls: Callable[..., Any], *, runtime: BaseClient | None = None, **spec_fields: Any) -> Any:
    """Like `isolate.isolated`, but the constructor and every method are awaited, and nothing blocks the loop."""
    return isolated_class(cls, runtime, spec_fields, True)
