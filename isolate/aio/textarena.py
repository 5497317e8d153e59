"""TextArena's own interface for asyncio: whatever reaches the game is awaited, and nothing blocks the loop."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, NoReturn

from isolate._client.awaited import Session
from isolate._client.lowlevel import BaseClient, client_of, open_async
from isolate._objects.textarena_game import Game, open_game
from isolate._spec import EnvLike

__all__ = ["Env", "make"]


async def make(env_id: EnvLike | Sequence[str], *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `isolate.textarena.make`."""
    return Env(await open_game(open_async, client_of(runtime), env_id, kwargs))


class _Attributes:
    _game: Game
    _prefix: str

    def __getattr__(self, name: str) -> _Attribute:
        if name.startswith("__") or name in ("_game", "_prefix"):
            raise AttributeError(name)
        return _Attribute(self._game, self._prefix + name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise TypeError(f"An assignment can't be awaited. Use `await env.session.set({self._prefix + name!r}, ...)`.")


class _Attribute(_Attributes):
    """`await` reads it, and it can also be called."""

    def __init__(self, game: Game, path: str) -> None:
        vars(self).update(_game=game, _prefix=f"{path}.")

    def __await__(self) -> Generator[Any, None, Any]:
        return self._isolate_read().__await__()

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        game = self._game
        game.check_unfreed()
        result = await _in_turn(game, game.call, self._prefix[:-1], args, kwargs)
        if game.needs_a_look:  # now, since `get_observation` can't wait
            await _in_turn(game, game.look)
        return result

    def __bool__(self) -> NoReturn:
        raise TypeError("An attribute of an awaited game has to be awaited.")

    async def _isolate_read(self) -> Any:
        game, path = self._game, self._prefix[:-1]
        is_kept, value = game.kept(path)
        if not is_kept:
            is_method, value = await _in_turn(game, game.get, path)
            value = self if is_method else value
        if path.endswith("state.observations"):
            async with game.driver.turn:
                return await game.with_unread(value)
        return value


class Env(_Attributes):
    """An isolated game. Its other attributes are read by awaiting them, as in `await env.state.turn`."""

    def __init__(self, game: Game) -> None:
        vars(self).update(_game=game, _prefix="")

    @property
    def session(self) -> Session:
        """The session underneath, for `tag`, `fork` and the like."""
        return self._game.session  # type: ignore[no-any-return]

    async def reset(self, num_players: int | None = None, seed: int | None = None, **kwargs: Any) -> None:
        await _in_turn(self._game, self._game.reset, num_players, seed, kwargs)

    def get_observation(self) -> tuple[int, Any]:
        """It came with the last answer."""
        return self._game.observe()

    async def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        async with self._game.driver.turn:
            return await self._game.step(action)

    async def close(self) -> Any:
        """Return the rewards and game info, and free the worker. Plain attributes can still be read; `reset` works."""
        game = self._game
        try:
            if not game.is_closed:
                await _in_turn(game, game.finish)
        finally:
            result = await game.close()
        return result


async def _in_turn(game: Game, work: Callable[..., Coroutine[Any, Any, Any]], *args: Any) -> Any:
    if game.is_closed:
        await game.opened()
    async with game.driver.turn:
        return await work(*args)
