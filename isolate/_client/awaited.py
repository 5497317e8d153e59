"""The asyncio client, with its sessions and snapshots."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from typing import Any, Self

from isolate._client.blocking import BaseClient, BaseRuntime
from isolate._client.broker_pool import PATIENCE, RemotePool
from isolate._client.driver import Driver
from isolate._client.session import BaseSession, BaseSnapshot, position_of
from isolate._client.waiting import ASYNC
from isolate._spec import EnvLike, Episode, Step, as_spec
from isolate.errors import IsolateError


class Snapshot(BaseSnapshot):
    """A session's position: its memory, its random streams and its own files. It is closed when it is collected."""

    async def open(self) -> Session:
        return Session(await self._position.open())

    async def close(self) -> None:
        self._position.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Session(BaseSession):
    """One environment, in a process of its own. A cancelled call may still take effect."""

    async def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Step:
        async with self._driver.turn:
            return await self._driver.reset(seed, episode_id, kwargs)

    async def step(self, action: Any, timeout: float | None = None) -> Step:
        async with self._driver.turn:
            return await self._driver.step(action, timeout)

    async def get(self, path: str) -> Any:
        async with self._driver.turn:
            return await self._driver.get(path)

    async def set(self, path: str, value: Any) -> None:
        async with self._driver.turn:
            await self._driver.set(path, value)

    async def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        async with self._driver.turn:
            return await self._driver.invoke(path, args, kwargs)

    async def tag(self, /, **tags: Any) -> None:
        async with self._driver.turn:
            await self._driver.tag(tags)

    async def fork(self, n: int = 1) -> list[Session]:
        async with self._driver.turn:
            return [Session(driver) for driver in await self._driver.fork(n)]

    async def snapshot(self) -> Snapshot:
        async with self._driver.turn:
            return Snapshot(await self._driver.snapshot())

    async def restore(self, snapshot: Snapshot) -> Step | None:
        async with self._driver.turn:
            return await self._driver.restore(position_of(snapshot))

    async def output(self) -> str:
        return await self._driver.output()

    async def close(self) -> None:
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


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
