"""TextArena games."""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.metadata
import io
import pickle
import random
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import textarena
from textarena.envs.registration import ENV_REGISTRY

from isolate._protocol.failures import as_unicode, unknown_id
from isolate._values.classes import short_name
from isolate._values.codec import Codec
from isolate.errors import EncodeError, SpecError
from isolate.plugins import Adapter, Transition

from ..running.blueprint import TABLE
from ..running.families import near

_CALL_AN_LLM = ("Debate", "ScenarioPlanning", "TwentyQuestions", "GuessWho")
_NEED_3_12 = ("Checkers", "Chess", "Coup", "IteratedStagHunt", "ReverseTicTacToe", "UltimateTexasHoldem")
_TESTED = "0.7.4"  # the release on which renewal is shown to equal a new process
_MOST_PLAYERS = 16
_EXAMPLE = re.compile(r"(?<![\n\[])\[[^\[\]\n]{1,40}\]")  # in brackets, but not a speaker's tag
_LISTED = re.compile(r"(?<=[:,] )\w+(?=[,.])")
_loosely = msgspec.msgpack.Encoder(enc_hook=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)).encode
_BUILT_IN = frozenset({type(None), bool, int, float, str, dict, list, tuple, set})
_CODEC = Codec(local=False)

_fewest: dict[str | None, int] = {}  # players, by game


@functools.cache
def _is_tested() -> bool:
    """TextArena's main branch may bear the same number, but is then installed from a URL or a folder."""
    try:
        installed = importlib.metadata.distribution("textarena")
    except importlib.metadata.PackageNotFoundError:
        return False
    imported = Path(str(installed.locate_file("textarena/__init__.py"))) == Path(textarena.__file__)
    return imported and installed.version == _TESTED and installed.read_text("direct_url.json") is None


_is_tested()  # once, in the family's template


class TextArenaAdapter(Adapter):
    prebuild = True
    needs_close = False  # TextArena's `close` only reports the rewards
    queries = ("attributes", "_pickled_attributes", "registered", "taken", "wrappers")
    _logged = 0
    _taken: Any = ()  # the messages that our latest look took from the game's state

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        if name not in ENV_REGISTRY:
            raise unknown_id(f"TextArena has no game {name!r}.{near(name, ENV_REGISTRY)}")
        entry_point = ENV_REGISTRY[name].entry_point
        if isinstance(entry_point, str):
            try:
                importlib.import_module(entry_point.partition(":")[0])
            except SyntaxError as error:
                if sys.version_info < (3, 12) and name.startswith(_NEED_3_12):
                    raise SpecError(
                        f"TextArena's {name} needs Python 3.12 or later. Upgrade, or name such an "
                        "interpreter in Spec(python=...)."
                    ) from error
                raise
        return functools.partial(textarena.make, name)

    @classmethod
    def names(cls) -> list[str]:
        """A pattern leaves out the games that would spend money on a model."""
        return [name for name in ENV_REGISTRY if cls.replayable(name)]

    @classmethod
    def replayable(cls, name: str) -> bool:
        return not name.startswith(_CALL_AN_LLM)

    @classmethod
    def renewal_modules(cls, name: str) -> dict[str, bool]:
        """Return the modules in which one of TextArena's own games keeps state, or none if it hasn't been tested."""
        entry_point = getattr(ENV_REGISTRY.get(name), "entry_point", None)
        if not (_is_tested() and cls.replayable(name) and str(entry_point).startswith("textarena.envs.")):
            return {}
        game = ".".join(str(entry_point).partition(":")[0].split(".")[:3])
        wrappers = {
            kind.__module__ for wrapper in ENV_REGISTRY[name].default_wrappers or () for kind in wrapper.__mro__
        }
        shared = ("textarena.core", "textarena.state", "textarena.envs.utils", "textarena.utils", game)
        used = (each for each in sys.modules if each.startswith(shared) or (each in wrappers and "textarena." in each))
        return {each: each.startswith(game) for each in used}

    @classmethod
    def accepts(cls, env: object) -> bool:
        return isinstance(env, textarena.Env)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        if "num_players" in kwargs:
            self.env.reset(seed=seed, **kwargs)
        else:
            self._reset_with_fewest(seed, kwargs)
        self._logged, self._innermost = 0, _layers(self.env)[-1]
        _, observation = self._observe()
        return observation, 0.0, False, False, {"player_id": self.player}

    def step(self, action: object) -> Transition:
        mover = self.player
        done, step_info = self.env.step(action)
        player, observation = self._observe()
        if not done:
            return observation, 0.0, False, False, {**(step_info or {}), "player_id": player}
        rewards, game_info = self.env.close()
        info = {**(step_info or {}), "player_id": player, "rewards": rewards, "game_info": game_info}
        return observation, (rewards or {}).get(mover, 0.0), True, False, info

    def services(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "close": self.env.close,
            "observe": self._observe,
            "state": self._plain_state,
            "snapshot": self._snapshot,
            "attributes": lambda: _plain(self._attributes()),
            "_pickled_attributes": self._pickled_attributes,
            "registered": lambda: repr(ENV_REGISTRY.get(getattr(self.env, "env_id", None))),
            "taken": lambda: list(self._taken),
            "wrappers": lambda: [list(map(short_name, type(layer).__mro__)) for layer in _layers(self.env)[:-1]],
        }

    def suggest(self, observation: Any, rng: random.Random) -> str:
        """Play one of the moves that the game's own text gives as examples."""
        if not isinstance(observation, str):
            observation = " ".join(str(message[1]) for message in observation)
        known = " ".join(text for sender, text in self.env.state.logs if sender == textarena.GAME_ID)
        text = f"{known} {observation}"
        moves: list[str] = _EXAMPLE.findall(text) or [f"[{word}]" for word in _LISTED.findall(text)]
        return rng.choice(sorted(set(moves)) or [f"[{number}]" for number in range(4)])

    def _reset_with_fewest(self, seed: int | None, kwargs: dict[str, Any]) -> None:
        """Games don't declare how many can play, so each number is tried, and what a refusal changed is put back."""
        key = getattr(self.env, "env_id", None)
        if key in _fewest:  # found by an earlier copy of this very environment
            self.env.reset(num_players=_fewest[key], seed=seed, **kwargs)
            return
        refusals: list[Exception] = []
        states = (random.getstate(), np.random.get_state())
        attributes = [(vars(layer), vars(layer).copy()) for layer in _layers(self.env)]
        for players in range(1, _MOST_PLAYERS + 1):
            try:
                self.env.reset(num_players=players, seed=seed, **kwargs)
                if not kwargs and all("player" in str(error).lower() for error in refusals):
                    _fewest[key] = players
                return
            except (AssertionError, ValueError) as error:
                refusals.append(error)
                random.setstate(states[0])
                np.random.set_state(states[1])
                for now, before in attributes:
                    now.clear()
                    now.update(before)
        raise next((error for error in refusals if "player" not in str(error).lower()), refusals[0])

    def _observe(self) -> tuple[int, Any]:
        """Look at the game: after each move, and again after the caller has changed it."""
        state = self._innermost.state
        try:  # noqa: SIM105 (contextlib.suppress costs a twentieth of a step)
            self._taken = state.observations[state.current_player_id]
        except (AttributeError, LookupError):
            pass  # a user's own game may keep no such thing
        self.player, _ = seen = self.env.get_observation()
        return seen  # type: ignore[no-any-return]

    def _plain_state(self) -> dict[str, Any]:
        return _plain(vars(self.env.state))

    def _attributes(self) -> dict[str, Any]:
        """Return what may be read of the game once it is closed, by path. A word list is read from a new game."""
        found: dict[str, Any] = {}
        for layer in reversed(_layers(self.env)):
            found |= vars(layer)
        for name, value in list(found.items()):
            if name in ("env", "state") or (hasattr(value, "__len__") and len(value) >= TABLE):
                del found[name]
        for name, value in vars(self.env.state).items():
            found[f"state.{name}"] = value
        if hasattr(self.env.state, "lang"):  # the main branch keeps it on the class
            found["state.lang"] = self.env.state.lang
        found["@taken"] = list(self._taken)
        return found

    def _pickled_attributes(self) -> tuple[bytes, dict[str, Any]]:
        """Return the plain ones in two parts. Most are built-in values, of which a pickle takes a tenth of the time."""
        built_in: dict[str, Any] = {}
        others: dict[str, Any] = {}
        for path, value in self._attributes().items():
            (built_in if type(value) in _BUILT_IN else others)[path] = value
        try:
            _PlainPickler(buffer := io.BytesIO()).dump(built_in)
        except (TypeError, RecursionError, pickle.PicklingError):
            return pickle.dumps({}), _plain(built_in | others)
        return buffer.getvalue(), _plain(others)

    def _snapshot(self) -> bytes:
        """What OpenEnv's format shows of the state, as JSON would have it, with the log lines since the last."""
        state = self.env.state
        try:
            game_state = _loosely(state.game_state)
        except (TypeError, ValueError, OverflowError, RecursionError):
            game_state = _loosely({})
        names = (
            "turn",
            "num_players",
            "current_player_id",
            "rewards",
            "done",
            "role_mapping",
            "game_info",
            "step_info",
        )
        logs = [(sender, as_unicode(str(text))) for sender, text in state.logs[self._logged :]]
        self._logged = len(state.logs)
        return _loosely({**{name: getattr(state, name) for name in names}, "logs": logs, "game_state": game_state})


class _PlainPickler(pickle.Pickler):
    """Refuses all but built-in values and the members of TextArena's own enums."""

    def reducer_override(self, part: object) -> Any:
        kind = part if isinstance(part, type) else type(part)
        if part is getattr or (issubclass(kind, enum.Enum) and kind.__module__.startswith("textarena.")):
            return NotImplemented
        raise TypeError


def _layers(env: Any) -> list[Any]:
    layers = [env]
    while textarena.Wrapper in type(layers[-1]).__mro__:  # `isinstance` of an abstract class costs several times more
        layers.append(layers[-1].env)
    return layers


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out what no TCP client could get. The rest is encoded already."""
    plain = {}
    for name, value in values.items():
        try:
            plain[name] = _CODEC.encode(value)
        except EncodeError:
            continue
    return plain
