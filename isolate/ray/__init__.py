"""Sessions over a Ray cluster. Ray places and watches one broker on each node; steps never pass through it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

from isolate import aio
from isolate._client.blocking import BaseClient, Client
from isolate._files import settings
from isolate.ray._actors import Fleet
from isolate.ray._pool import ClusterPool

__all__ = ["Runtime"]


class _ClusterView(BaseClient):
    _pool: ClusterPool

    def versions(self) -> dict[str, dict[str, str]]:
        """Return the package versions of each node in use, by Ray's node id."""
        return self._pool.versions()

    def __reduce__(self) -> tuple[Any, ...]:
        self._pool.start()
        return _borrow, (self._pool.fleet,)


class _AsyncRuntime(_ClusterView, aio.Client):
    """What `async with` gives."""


class Runtime(_ClusterView, Client):
    """A client of a broker on each chosen node. `async with` gives the asyncio client instead.

    It uses the running Ray connection, or connects to `address`, or starts a local Ray. Only nodes with all
    of `resources` and `labels` are used. `max_sessions` is for each node, and the other `options` are those
    of `isolate.Runtime`. The object can be passed to Ray tasks and actors.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None = None,
        max_sessions: int = settings.MAX_SESSIONS,
        *,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        address: str | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - {"capacity_wait", "journal", "fsync", "keep_seconds", "keep_bytes", "record"}:
            raise TypeError(f"Runtime() got an unexpected keyword argument {min(unknown)!r}")
        chosen = settings.load(state_dir=state_dir, max_sessions=max_sessions, **options)
        super().__init__(ClusterPool(Fleet(chosen, dict(resources or {}), dict(labels or {})), address))

    def __enter__(self) -> Self:
        try:
            self._pool.start()
        except BaseException:
            self.close()
            raise
        return self

    async def __aenter__(self) -> _AsyncRuntime:
        return await _AsyncRuntime(self._pool)

    async def __aexit__(self, *exc_info: object) -> None:
        await _AsyncRuntime(self._pool).close()


def _borrow(fleet: Fleet | None, address: str | None = None) -> Runtime:
    """Return a client that doesn't keep the brokers alive. With no fleet, it sees every runtime's."""
    runtime = Runtime.__new__(Runtime)
    Client.__init__(runtime, ClusterPool(fleet, address, member=False))
    return runtime
