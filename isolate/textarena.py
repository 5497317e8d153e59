"""TextArena's own interface, with the game in a process of its own."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import random
import weakref
from collections.abc import Sequence
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from isolate._client.lowlevel import BaseClient, Client, Driver, Session, client_of, driver_of, shares_modules, wait
from isolate._spec import EnvLike, Spec, Step, family_spec
from isolate._values.classes import short_name
from isolate.errors import ConfigError, EpisodeOver, IsolateError, NotAllowed, SpecError

__all__ = ["Env", "make"]

_OURS = ("player_id", "rewards", "game_info")
_FREED = "close() has freed the game, all but its plain values: use this before it."


def make(env_id: EnvLike | Sequence[str], *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `textarena.make`. Pass a `Spec` to set timeouts or a memory limit."""
    if isinstance(env_id, list | tuple) and not env_id:
        raise ConfigError("The list of games to choose from is empty.")
    chosen: Any = random.choice(env_id) if isinstance(env_id, list | tuple) else env_id
    client, spec = client_of(runtime), family_spec("textarena", chosen, kwargs)
    name = str(spec.target).removeprefix("textarena:")
    registered: Any = ENV_REGISTRY.get(name) if shares_modules(client) else None
    try:
        game = _Game(client, spec)
        if registered is None or spec.python is not None or game.session().get("@registered") == repr(registered):
            return _layer(game, "")
        game.close()
    except SpecError as error:
        is_stock = str(getattr(registered, "entry_point", "")).startswith("textarena.")
        if registered is None or (is_stock and "has no game" not in str(error)):
            raise

    def build(**kwargs: Any) -> Any:  # a worker knows nothing of what this process has registered or edited
        textarena.envs.registration.ENV_REGISTRY[registered.id] = registered
        return textarena.make(registered.id, **kwargs)

    return _layer(_Game(client, dataclasses.replace(spec, target=build)), "")


class _Remote:
    """Forwards attribute access to the object at a path in the worker."""

    _game: _Game
    _path: str

    def __init__(self, game: _Game, path: str = "") -> None:
        vars(self).update(_game=game, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_game", "_path"):
            raise AttributeError(name)
        if name == "state":
            _states[state := _Remote(self._game, f"{self._path}state.")] = self._game
            return state
        if name == "observations" and self._path.endswith("state."):
            return self._game.observations()
        return self._game.get(self._path + name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._game.set(self._path + name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a part of the game is an ordinary object."""
        return self._game.unfreed().get(self._path.removesuffix("."))


class _EarlierState:
    """What a `state` that the caller has kept becomes at the next reset: its last plain values."""


_states: weakref.WeakKeyDictionary[_Remote, _Game] = weakref.WeakKeyDictionary()  # that callers hold


class Env(_Remote, textarena.Env):  # type: ignore[misc]
    """An isolated game. Assigning to an attribute changes the game; changing a value you have read doesn't."""

    @property
    def session(self) -> Session:
        """The session underneath, for `episode_id`, `fork` and the like."""
        return self._game.session()

    def _reset(self, num_players: int | None = None, seed: int | None = None, **kwargs: Any) -> None:
        self._game.reset(seed, kwargs if num_players is None else {**kwargs, "num_players": num_players})

    def get_observation(self) -> tuple[int, Any]:
        return self._game.call(f"{self._path}get_observation") if self._path else self._game.observe()

    def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        if self._path:  # past the outer wrappers
            return self._game.call(f"{self._path}step", action)  # type: ignore[no-any-return]
        step = self._game.show(self.session.step(action))
        return step.done, {name: value for name, value in step.info.items() if name not in _OURS}

    def close(self) -> Any:
        """Return the rewards and game info, and free the worker. Plain attributes can still be read; `reset` works."""
        return self._game.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the game is a fork."""
        return type(self)(self._game.copy(memo), self._path)


class _Wrapper(Env):
    """A layer that is one of TextArena's wrappers in the worker. It passes for one here, as their checks need."""

    @property
    def env(self) -> Env:
        return _layer(self._game, f"{self._path}env.")

    def is_wrapped_with(self, wrapper_class: type) -> bool:
        return any(short_name(wrapper_class) in kinds for kinds in self._game.wrappers[self._path.count(".") :])


def _forwarded(name: str) -> property:
    return property(lambda self: self._game.get(self._path + name))


# TextArena's main branch rewrites each subclass's `reset`, and gives `Env` members that would hide the game's own.
Env.reset = Env._reset
Env.__abstractmethods__ = _Wrapper.__abstractmethods__ = frozenset()
for _name in [name for name in vars(textarena.Env) if not (name.startswith("_") or name in vars(Env))]:
    setattr(Env, _name, _forwarded(_name))
textarena.Wrapper.register(_Wrapper)


def _layer(game: _Game, path: str) -> Env:
    return (_Wrapper if path.count(".") < len(game.wrappers) else Env)(game, path)


class _Game:
    def __init__(self, client: Client, spec: Spec) -> None:
        self._open = functools.partial(client.open, spec)
        self._session: Session | None = self._open()
        #: The classes of each wrapper, outermost first.
        self.wrappers: list[list[str]] = self._session.get("@wrappers")
        self._result: Any = None, {}
        self._final: dict[str, Any] = {}  # the plain attributes of a game that has been closed, by path
        self._seen: tuple[int, Any] | None = None
        self._touched = False  # by a set or a call, since then
        self._looked = False  # at what was seen
        self._unread: dict[int, list[Any]] = {}
        self._episode_id: str | None = None  # in which that was seen

    def session(self) -> Session:
        if self._session is None:
            self._session = self._open()
        return self._session

    def unfreed(self) -> Session:
        """After `close`, the session has a new game, which mustn't pass for the one that was played."""
        if self._final and self.session().last is None:
            raise EpisodeOver(_FREED)
        return self.session()

    def copy(self, memo: dict[int, Any]) -> _Game:
        if (session := self._session) is not None and session.last is None and not driver_of(session).changed:
            memo[id(session)] = None  # there is nothing to fork, so the copy opens its own
        self._notice_restore()
        twin = copy.deepcopy(self, memo)
        twin._episode_id = None if twin._session is None else twin._session.episode_id
        return twin

    def reset(self, seed: int | None, kwargs: dict[str, Any]) -> None:
        self._leave_states()
        self.show(wait(self.session(), Driver.reset, seed, None, kwargs))

    def show(self, step: Step) -> Step:
        if step.episode_id != self._episode_id:
            self._unread.clear()
        self._final, self._episode_id = {}, step.episode_id
        self._see(step.info["player_id"], step.observation)
        return step

    def observe(self) -> tuple[int, Any]:
        self._notice_restore()
        if self._seen is None:
            raise EpisodeOver("Call reset() to start an episode.")
        if self._touched and self._session is not None and driver_of(self._session).running:
            self._see(*self._session.call("@observe"))
        (player, observation), self._looked = self._seen, True
        # A -raw game hands each message over once.
        return player, self._unread.pop(player, []) if isinstance(observation, list) else observation

    def observations(self) -> Any:
        """The worker looks at once after each move, which takes messages from `state` that the caller hasn't yet."""
        self._notice_restore()
        waiting = self.get("state.observations")
        taken = dict(self._unread)
        if self._seen is not None and not self._looked and not isinstance(self._seen[1], list):
            taken[self._seen[0]] = self.get("@taken")
        return {player: [*taken.get(player, ()), *messages] for player, messages in waiting.items()}

    def get(self, path: str) -> Any:
        for known in (path, path.replace("env.", "")):
            if known in self._final:
                return self._final[known]
        session = self.session()
        if path == "@taken":
            return session.get(path)
        try:
            kind, value = wait(session, Driver.probe, path)
        except NotAllowed as error:
            if path.rpartition(".")[2] != "env":
                raise
            kind, value = "missing", str(error)  # a loop that unwraps is to stop here
        if kind == "missing":
            raise AttributeError(f"{value}. {_FREED}" if self._final and session.last is None else value)
        return functools.partial(self.call, path) if kind == "callable" else value

    def set(self, path: str, value: Any) -> None:
        """A reset replaces `state`. Anything else that the caller sets is meant to last."""
        self._touched = True
        self._final.pop(path, None)
        wait(self.session(), Driver.set, path, value, lasting="state." not in path)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        self._touched = True
        return self.unfreed().call(path, *args, **kwargs)

    def close(self) -> Any:
        if (session := self._session) is not None:
            try:
                if driver_of(session).running and (last := session.last):
                    self._result = (
                        (last.info["rewards"], last.info["game_info"]) if last.done else session.call("@close")
                    )
                    self._final = session.get("@attributes")
            finally:
                if not driver_of(session).changed:
                    self._session = None
                    session.close()
        return self._result

    def _notice_restore(self) -> None:
        """The caller may have taken the session to a snapshot."""
        if (session := self._session) is not None and session.episode_id != self._episode_id and session.last:
            self.show(session.last)

    def _leave_states(self) -> None:
        kept = [state for state in (each() for each in _states.keyrefs()) if state and _states.get(state) is self]
        if kept and self._seen is not None:
            values = self._final
            with contextlib.suppress(IsolateError):  # a reset is to work whatever became of the last game
                values = values or self.session().get("@attributes")
            for state in kept:
                del _states[state]
                own = {path[6:]: value for path, value in values.items() if path.startswith("state.")}
                object.__setattr__(state, "__dict__", own)
                object.__setattr__(state, "__class__", _EarlierState)

    def _see(self, player: int, observation: Any) -> None:
        self._seen, self._touched, self._looked = (player, observation), False, False
        if isinstance(observation, list):
            self._unread.setdefault(player, []).extend(observation)
