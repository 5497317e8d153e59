"""`Session` and `Snapshot` as the asyncio client has them."""

from __future__ import annotations

from typing import Any, Self

from isolate._client.session import BaseSession, BaseSnapshot, position_of
from isolate._spec import Step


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
