"""The parts of `Client` and `Runtime` that don't wait, and so are the same in both clients."""

from __future__ import annotations

import os
from typing import Self

from isolate._client.broker_pool import BrokerPool, EmbeddedPool
from isolate._files import settings


class BaseClient:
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
