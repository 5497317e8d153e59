"""The parts of `Client` and `Session` that don't wait, and so are the same in both clients."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NoReturn, Self

from isolate._client.core import Core
from isolate._client.hub import EmbeddedHub, Hub
from isolate._files import settings
from isolate._spec import Step


class SessionView:
    _core: Core

    @property
    def last(self) -> Step | None:
        """The latest step, also right after `attach` or `fork`. None before a reset."""
        return self._core.last

    @property
    def episode_id(self) -> str | None:
        return self._core.episode_id

    @property
    def pid(self) -> int | None:
        """The worker's process id. It changes with each reset and each recovery."""
        return self._core.pid

    @property
    def journal(self) -> Path | None:
        """The episode's journal, on the broker's machine."""
        return self._core.journal

    def __reduce__(self) -> NoReturn:
        raise TypeError("A session can't be pickled. Pass its episode_id, and attach() to that.")

    def __repr__(self) -> str:
        core = self._core
        return f"<Session of {core.recipe.target}, episode {core.episode_id!r}, {core.state}>"


class ClientView:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    @property
    def address(self) -> str:
        """Where `connect` reaches this client's broker."""
        return self._hub.nearest().address

    @property
    def broker_pid(self) -> int:
        return self._hub.broker_pid

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of what holds a client shares its connection


class EmbeddedView(ClientView):
    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None = None,
        max_sessions: int = settings.MAX_SESSIONS,
        *,
        capacity_wait: float = settings.CAPACITY_WAIT,
        journal: bool = True,
        fsync: bool = False,
        keep_seconds: float = settings.KEEP_SECONDS,
        keep_bytes: int = settings.KEEP_BYTES,
    ) -> None:
        chosen = settings.load(
            state_dir=state_dir,
            max_sessions=max_sessions,
            capacity_wait=capacity_wait,
            journal=journal,
            fsync=fsync,
            keep_seconds=keep_seconds,
            keep_bytes=keep_bytes,
        )
        super().__init__(EmbeddedHub(chosen))
        self._created()

    def _created(self) -> None:
        """The blocking client starts here. The asyncio one waits until it is awaited."""
