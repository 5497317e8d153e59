"""TextArena's own interface, with the game in a process of its own."""

from __future__ import annotations

import copy
import functools
import secrets
from collections.abc import Sequence
from typing import Any

import textarena

from isolate._client.shared import hub_of
from isolate._client.shell import ClientView
from isolate._client.sync import Client, Session
from isolate._spec import EnvLike, Spec, Step, face_spec
from isolate.errors import EpisodeOver, NotAllowed

__all__ = ["Env", "make"]

_OURS = ("player_id", "rewards", "game_info")
_PARTS = ("state", "env")  # attributes that are reached in place, where any other is copied


def make(env_id: EnvLike | Sequence[str], *, runtime: ClientView | None = None, **kwargs: Any) -> Env:
    """Like `textarena.make`. Pass a `Spec` to set timeouts or a memory limit."""
    chosen: Any = secrets.choice(env_id) if isinstance(env_id, list | tuple) else env_id
    return Env(_Game(Client(hub_of(runtime)), face_spec("textarena", chosen, kwargs)))


class _Remote:
    """Forwards attribute access to the object at a path in the worker."""

    _game: _Game
    _path: str

    def __init__(self, game: _Game, path: str = "") -> None:
        vars(self).update(_game=game, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_game", "_path"):
            raise AttributeError(name)
        path = self._path + name
        if name == "env":
            try:
                self._game.get(f"{path}.step")  # the innermost layer has none
            except NotAllowed as error:
                raise AttributeError(str(error)) from None
        return _Remote(self._game, f"{path}.") if name in _PARTS else self._game.get(path)

    def __setattr__(self, name: str, value: Any) -> None:
        self._game.set(self._path + name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the game is a fork. A copy of a part of it is an ordinary object."""
        if self._path:
            return self._game.session().get(self._path.removesuffix("."))
        return type(self)(copy.deepcopy(self._game, memo))


class Env(_Remote, textarena.Env):  # type: ignore[misc]
    """An isolated game. Assigning to an attribute changes the game; changing a value you have read doesn't."""

    @property
    def session(self) -> Session:
        """The session underneath, for `episode_id`, `fork` and the like."""
        return self._game.session()

    def reset(self, num_players: int | None = None, seed: int | None = None, **kwargs: Any) -> None:
        game, session = self._game, self.session
        if num_players is not None:
            kwargs["num_players"] = num_players
        game.unread.clear()
        game.show(session._run(session._core.reset, seed, None, kwargs))

    def get_observation(self) -> tuple[int, Any]:
        return self._game.observe()

    def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        step = self._game.show(self.session.step(action))
        return step.done, {name: value for name, value in step.info.items() if name not in _OURS}

    def close(self) -> Any:
        """Return the rewards and game info, and free the worker. `state` can still be read; `reset` works."""
        return self._game.close()


class _Game:
    def __init__(self, client: Client, spec: Spec) -> None:
        self._open = functools.partial(client.open, spec)
        self._session: Session | None = self._open()
        self._result: Any = None, {}
        self._final_state: dict[str, Any] = {}
        self._seen: tuple[int, Any] | None = None
        self._touched = False  # by a set or a call, since then
        self.unread: dict[int, list[Any]] = {}

    def session(self) -> Session:
        if self._session is None:
            self._session = self._open()
        return self._session

    def show(self, step: Step) -> Step:
        self._final_state = {}
        self._see(step.info["player_id"], step.observation)
        return step

    def observe(self) -> tuple[int, Any]:
        if self._seen is None:
            raise EpisodeOver("Call reset() to start an episode.")
        if self._touched and self._session is not None and self._session._core.running:
            self._see(*self._session.call("@observe"))
        player, observation = self._seen
        # A -raw game hands each message over once.
        return player, self.unread.pop(player, []) if isinstance(observation, list) else observation

    def get(self, path: str) -> Any:
        if path in self._final_state:
            return self._final_state[path]
        session = self.session()
        kind, value = session._run(session._core.probe, path)
        if kind == "missing":
            freed = ". close() has freed the game, all but the plain values of `state`: read this before it."
            raise AttributeError(value + (freed if self._final_state and session.last is None else ""))
        return functools.partial(self._call, path) if kind == "callable" else value

    def set(self, path: str, value: Any) -> None:
        session, self._touched = self.session(), True
        session.set(path, value)
        # A reset replaces `state`. Anything else that the caller sets is meant to last, so the worker must.
        if "state." not in path:
            session._core.keep = "always"

    def close(self) -> Any:
        if (session := self._session) is not None:
            try:
                if session._core.running and (last := session.last):
                    self._result = (
                        (last.info["rewards"], last.info["game_info"]) if last.done else session.call("@close")
                    )
                    self._final_state = {f"state.{name}": value for name, value in session.call("@state").items()}
            finally:
                if session._core.keep != "always":
                    self._session = None
                    session.close()
        return self._result

    def _call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        self._touched = True
        return self.session().call(path, *args, **kwargs)

    def _see(self, player: int, observation: Any) -> None:
        self._seen, self._touched = (player, observation), False
        if isinstance(observation, list):
            self.unread.setdefault(player, []).extend(observation)
