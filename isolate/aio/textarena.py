"""TextArena's own interface for asyncio: whatever reaches the game is awaited, and nothing blocks the loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isolate._client.awaited import Session
from isolate._client.lowlevel import BaseClient, client_of, open_async
from isolate._objects.remote import Proxy
from isolate._objects.textarena_game import Game, open_game
from isolate._spec import EnvLike

__all__ = ["Env", "make"]


async def make(env_id: EnvLike | Sequence[str], *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `isolate.textarena.make`."""
    return Env(await open_game(open_async, client_of(runtime), env_id, kwargs))


class Env(Proxy):
    """An isolated game. Its other attributes are read by awaiting them, as in `await env.state.turn`."""

    _isolate_link: Game

    def __init__(self, game: Game) -> None:
        self._isolate_link = game

    @property
    def session(self) -> Session:
        """The session underneath, for `tag`, `fork` and the like."""
        return self._isolate_link.session  # type: ignore[no-any-return]

    async def reset(
        self, num_players: int | None = None, seed: int | None = None, lang_mapping: Any = None, **kwargs: Any
    ) -> None:
        await self._isolate_link.run(self._isolate_link.start, num_players, seed, lang_mapping, kwargs)

    def get_observation(self) -> tuple[int, Any]:
        """Return the observation that came with the last answer."""
        return self._isolate_link.observe()

    async def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        async with self._isolate_link.driver.turn:
            return await self._isolate_link.move(action)

    async def close(self) -> Any:
        """Return the rewards and game info, and free the worker. Plain attributes can still be read; `reset` works."""
        return await self._isolate_link.close()
