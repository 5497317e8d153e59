"""The asyncio client: the same names as `isolate`, with every call awaited."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Generator, Iterable
from typing import Any, Self

from isolate._client.core import Core
from isolate._client.hub import PATIENCE, RemoteHub
from isolate._client.shell import ClientView, EmbeddedView, SessionView
from isolate._client.transport.waiting import ASYNC
from isolate._spec import EnvLike, Episode, Step, as_spec
from isolate.errors import IsolateError

__all__ = ["Client", "Runtime", "Session", "connect"]


class Session(SessionView):
    """One environment, in a process of its own. A cancelled call may still take effect."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = asyncio.Lock()

    async def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Step:
        async with self._lock:
            return await self._core.reset(seed, episode_id, kwargs)

    async def step(self, action: Any, timeout: float | None = None) -> Step:
        async with self._lock:
            return await self._core.step(action, timeout)

    async def get(self, path: str) -> Any:
        async with self._lock:
            return await self._core.get(path)

    async def set(self, path: str, value: Any) -> None:
        async with self._lock:
            await self._core.set(path, value)

    async def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        async with self._lock:
            return await self._core.invoke(path, args, kwargs)

    async def fork(self, n: int = 1) -> list[Session]:
        async with self._lock:
            return [Session(core) for core in await self._core.fork(n)]

    async def output(self) -> str:
        return await self._core.output()

    async def close(self) -> None:
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Client(ClientView):
    """A client of a broker. It connects on `async with`, on `await`, or at its first call."""

    async def open(self, env: EnvLike) -> Session:
        return Session(await Core.open(self._hub, ASYNC, self._hub.recipe(as_spec(env))))

    async def attach(self, episode_id: str) -> Session:
        return Session(await Core.attach(self._hub, ASYNC, episode_id))

    async def step_many(self, pairs: Iterable[tuple[Session, Any]]) -> list[Step | IsolateError]:
        return await ASYNC.gather([session.step(action) for session, action in pairs])

    async def episodes(self, *, memory: bool = False) -> list[Episode]:
        return await self._hub.episodes(ASYNC, memory=memory)

    async def close(self) -> None:
        await ASYNC.run(self._hub.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._hub.ready(ASYNC)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Runtime(EmbeddedView, Client):
    """Starts a private broker, and is a client of it."""


def connect(
    address: str | None = None, key: str | os.PathLike[str] | None = None, *, timeout: float = PATIENCE
) -> Client:
    """Return a client of a running broker, as `isolate.connect` does."""
    return Client(RemoteHub(address, key, timeout))
