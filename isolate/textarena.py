"""TextArena's own interface, with the game in a process of its own."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Sequence
from typing import Any

import textarena

from isolate._client.lowlevel import BaseClient, Session, client_of, drive, open_blocking
from isolate._objects.remote import Proxy, call
from isolate._objects.textarena_game import Game, open_game
from isolate._spec import EnvLike
from isolate._values.classes import short_name
from isolate.errors import IsolateError

__all__ = ["Env", "make"]


def make(env_id: EnvLike | Sequence[str], *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `textarena.make`. Pass a `Spec` to set timeouts or a memory limit."""
    return _layer(drive(open_game(open_blocking, client_of(runtime), env_id, kwargs)), "")


class _Part(Proxy):
    """The game, one of its layers or its `state`."""

    _isolate_link: Game

    def __init__(self, game: Game, prefix: str = "") -> None:
        vars(self).update(_isolate_link=game, _isolate_prefix=prefix)

    def _isolate_locate(self, name: str) -> tuple[Any, str]:
        return self, self._isolate_prefix + name

    def __getattr__(self, name: str) -> Any:
        if name != "state" or self._isolate_keeps(name):
            return super().__getattr__(name)
        _states[state := _Part(self._isolate_link, f"{self._isolate_prefix}state.")] = self._isolate_link
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a part of the game is an ordinary object."""
        game = self._isolate_link
        game.check_unfreed()
        state = game.run(lambda: game.driver.get(self._isolate_prefix.removesuffix(".")))
        if hasattr(textarena.State, "lang"):  # TextArena's main branch keeps that on the class, which isn't copied
            state.lang = self.lang
        return state


class _EarlierState(_Part):
    """What a `state` that the caller has kept becomes at the next reset: its last plain values."""

    __deepcopy__ = None  # type: ignore[assignment]

    def _isolate_keeps(self, name: str) -> bool:
        return True


_states: weakref.WeakKeyDictionary[_Part, Game] = weakref.WeakKeyDictionary()  # that callers hold


class Env(_Part, textarena.Env):  # type: ignore[misc]
    """An isolated game. Its attributes read and write through to the game."""

    @property
    def session(self) -> Session:
        """The session underneath, for `tag`, `fork` and the like."""
        return self._isolate_link.session  # type: ignore[no-any-return]

    def _reset(
        self, num_players: int | None = None, seed: int | None = None, lang_mapping: Any = None, **kwargs: Any
    ) -> None:
        game = self._isolate_link
        if _states:
            _leave_states(game)
        game.run(game.start, num_players, seed, lang_mapping, kwargs)

    def get_observation(self) -> tuple[int, Any]:
        game = self._isolate_link
        if self._isolate_prefix:  # past the outer wrappers
            return call("get_observation", self, (), {})  # type: ignore[no-any-return]
        if game.may_have_changed:
            game.run(game.look)
        return game.observe()

    def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        game = self._isolate_link
        if self._isolate_prefix:
            return call("step", self, (action,), {})  # type: ignore[no-any-return]
        return game.run(game.move, action)  # type: ignore[no-any-return]

    def close(self) -> Any:
        """Return the rewards and game info, and free the worker. Plain attributes can still be read; `reset` works."""
        return drive(self._isolate_link.close())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the game is a fork."""
        return type(self)(copy.deepcopy(self._isolate_link, memo), self._isolate_prefix)


class _Wrapper(Env):
    """A layer that is one of TextArena's wrappers in the worker. It passes for one here, as their checks need."""

    @property
    def env(self) -> Env:
        return _layer(self._isolate_link, f"{self._isolate_prefix}env.")

    def is_wrapped_with(self, wrapper_class: type) -> bool:
        inside = self._isolate_link.wrappers[self._isolate_prefix.count(".") :]
        return any(short_name(wrapper_class) in kinds for kinds in inside)


def _forwarded(name: str) -> property:
    return property(lambda self: self.__getattr__(name))


# TextArena's main branch rewrites each subclass's `reset`, and gives `Env` members that would hide the game's own.
Env.reset = Env._reset
Env.__abstractmethods__ = _Wrapper.__abstractmethods__ = frozenset()
for _name in [name for name in vars(textarena.Env) if not (name.startswith("_") or name in vars(Env))]:
    setattr(Env, _name, _forwarded(_name))
textarena.Wrapper.register(_Wrapper)


def _layer(game: Game, path: str) -> Env:
    return (_Wrapper if path.count(".") < len(game.wrappers) else Env)(game, path)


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
