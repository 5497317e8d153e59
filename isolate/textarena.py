"""TextArena's own interface, with the game in a process of its own."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import textarena

from isolate._client.lowlevel import BaseClient, Session, client_of, drive, open_blocking
from isolate._objects.textarena_game import Game, open_game
from isolate._spec import EnvLike
from isolate._values.classes import short_name
from isolate.errors import IsolateError

__all__ = ["Env", "make"]

T = TypeVar("T")


def make(env_id: EnvLike | Sequence[str], *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `textarena.make`. Pass a `Spec` to set timeouts or a memory limit."""
    return _layer(drive(open_game(open_blocking, client_of(runtime), env_id, kwargs)), "")


class _Remote:
    """Forwards attribute access to the object at a path in the worker."""

    _game: Game
    _path: str

    def __init__(self, game: Game, path: str = "") -> None:
        vars(self).update(_game=game, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_game", "_path"):
            raise AttributeError(name)
        if name == "state":
            _states[state := _Remote(self._game, f"{self._path}state.")] = self._game
            return state
        if name == "observations" and self._path.endswith("state."):
            waiting = _get(self._game, "state.observations")
            with self._game.driver.turn:
                return drive(self._game.with_unread(waiting))
        return _get(self._game, self._path + name)

    def __setattr__(self, name: str, value: Any) -> None:
        _in_turn(self._game, self._game.set, self._path + name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a part of the game is an ordinary object."""
        game = self._game
        game.check_unfreed()
        return _in_turn(game, lambda: game.driver.get(self._path.removesuffix(".")))


class _EarlierState:
    """What a `state` that the caller has kept becomes at the next reset: its last plain values."""


_states: weakref.WeakKeyDictionary[_Remote, Game] = weakref.WeakKeyDictionary()  # that callers hold


class Env(_Remote, textarena.Env):  # type: ignore[misc]
    """An isolated game. Assigning to an attribute changes the game; changing a value you have read doesn't."""

    @property
    def session(self) -> Session:
        """The session underneath, for `tag`, `fork` and the like."""
        return self._game.session  # type: ignore[no-any-return]

    def _reset(self, num_players: int | None = None, seed: int | None = None, **kwargs: Any) -> None:
        if _states:
            _leave_states(self._game)
        _in_turn(self._game, self._game.reset, num_players, seed, kwargs)

    def get_observation(self) -> tuple[int, Any]:
        game = self._game
        if self._path:
            return _call(game, f"{self._path}get_observation")  # type: ignore[no-any-return]
        if game.needs_a_look:
            _in_turn(game, game.look)
        return game.observe()

    def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        if self._path:  # past the outer wrappers
            return _call(self._game, f"{self._path}step", action)  # type: ignore[no-any-return]
        return _in_turn(self._game, self._game.step, action)

    def close(self) -> Any:
        """Return the rewards and game info, and free the worker. Plain attributes can still be read; `reset` works."""
        game = self._game
        try:
            if not game.is_closed:
                _in_turn(game, game.finish)
        finally:
            result = drive(game.close())
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the game is a fork."""
        twin = self._game.copy(memo)
        if twin.is_closed and not self._game.is_closed:  # there was nothing to fork
            drive(twin.opened())
        return type(self)(twin, self._path)


class _Wrapper(Env):
    """A layer that is one of TextArena's wrappers in the worker. It passes for one here, as their checks need."""

    @property
    def env(self) -> Env:
        return _layer(self._game, f"{self._path}env.")

    def is_wrapped_with(self, wrapper_class: type) -> bool:
        return any(short_name(wrapper_class) in kinds for kinds in self._game.wrappers[self._path.count(".") :])


def _forwarded(name: str) -> property:
    return property(lambda self: _get(self._game, self._path + name))


# TextArena's main branch rewrites each subclass's `reset`, and gives `Env` members that would hide the game's own.
Env.reset = Env._reset
Env.__abstractmethods__ = _Wrapper.__abstractmethods__ = frozenset()
for _name in [name for name in vars(textarena.Env) if not (name.startswith("_") or name in vars(Env))]:
    setattr(Env, _name, _forwarded(_name))
textarena.Wrapper.register(_Wrapper)


def _layer(game: Game, path: str) -> Env:
    return (_Wrapper if path.count(".") < len(game.wrappers) else Env)(game, path)


def _in_turn(game: Game, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    if game.is_closed:
        drive(game.opened())
    with game.driver.turn:
        return drive(work(*args))


def _get(game: Game, path: str) -> Any:
    is_kept, value = game.kept(path)
    if is_kept:
        return value
    is_method, value = _in_turn(game, game.get, path)
    return functools.partial(_call, game, path) if is_method else value


def _call(game: Game, path: str, /, *args: Any, **kwargs: Any) -> Any:
    game.check_unfreed()
    return _in_turn(game, game.call, path, args, kwargs)


def _leave_states(game: Game) -> None:
    """Give each `state` that the caller holds the last values of its own game."""
    kept = [state for state in (each() for each in _states.keyrefs()) if state and _states.get(state) is game]
    if kept and game.has_begun:
        values: dict[str, Any] = {}
        with contextlib.suppress(IsolateError), game.driver.turn:  # a reset is to work whatever became of the last game
            values = drive(game.plain_state())
        for state in kept:
            del _states[state]
            object.__setattr__(state, "__dict__", dict(values))
            object.__setattr__(state, "__class__", _EarlierState)
