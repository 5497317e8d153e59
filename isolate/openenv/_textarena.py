"""TextArena games in the wire format of OpenEnv's `textarena_env`, so that its clients work unchanged."""

from __future__ import annotations

import collections
import itertools
import re
import reprlib
from typing import Any, ClassVar

import msgspec
from openenv.core.env_server.types import Action, EnvironmentMetadata, Observation, State
from pydantic import BaseModel, Field

from isolate._client.lowlevel import Driver, Session, driver_of, wait
from isolate._files.settings import integer_variable
from isolate._protocol.failures import as_unicode
from isolate._spec import Step
from isolate.errors import ConfigError
from isolate.openenv._proxy import Proxy

_GUESS = re.compile(r"\[([a-zA-Z]{5})\]")


class TextArenaAction(Action):  # type: ignore[misc]
    message: str


class TextArenaMessage(BaseModel):
    sender_id: int
    content: str
    category: str


class TextArenaObservation(Observation):  # type: ignore[misc]
    prompt: str
    messages: list[TextArenaMessage] = Field(default_factory=list)
    current_player_id: int = 0
    legal_players: list[int] = Field(default_factory=list)
    info: dict[str, Any] = Field(default_factory=dict)


class TextArenaProxy(Proxy):
    action_cls = TextArenaAction
    observation_cls = TextArenaObservation
    _name = "textarena_env"
    _extra_query = "snapshot"
    _env_id: ClassVar[str]
    _players: ClassVar[int | None]
    _max_turns: ClassVar[int | None]

    def __init__(self) -> None:
        super().__init__()
        self._start_afresh()

    @property
    def state(self) -> Any:
        game, raw_state = self._game, {}
        if game:
            names = ("rewards", "done", "role_mapping", "game_info", "step_info")
            raw_state = {"turn": game["turn"], "game_state": msgspec.msgpack.decode(game["game_state"])}
            raw_state |= {"logs": self._logs, **{name: game[name] for name in names}, **self._signals}
        return State(
            episode_id=self._label,
            step_count=self._steps,
            env_id=self._env_id,
            num_players=game.get("num_players", self._players or 1),
            max_turns=self._max_turns,
            turn=game.get("turn", 0),
            last_reward=self._reward,
            last_info={**self._info, **self._signals},
            raw_state=raw_state,
        )

    def get_metadata(self) -> Any:
        name = "TextArenaEnvironment"
        return EnvironmentMetadata(name=name, description=f"{name} environment", version="1.0.0")

    @classmethod
    def _learn(cls, session: Session) -> None:
        kind, env_id = wait(session, Driver.probe, "env_id")
        cls._env_id = env_id if kind == "value" else driver_of(session).target  # only `textarena.make` sets it
        cls._players = integer_variable("TEXTARENA_NUM_PLAYERS")
        cls._max_turns = integer_variable("TEXTARENA_MAX_TURNS")
        session.reset(0, **cls()._reset_arguments("", {}))  # a wrong number of players is to fail now

    def _start_afresh(self) -> None:
        self._game: dict[str, Any] = {}
        self._logs: list[Any] = []
        self._info: dict[str, Any] = {}
        self._signals: dict[str, dict[str, float]] = {}
        self._guesses: collections.Counter[str] = collections.Counter()
        self._steps = 0
        self._reward = 0.0

    def _reset_arguments(self, label: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A game's reset takes nothing else, and `textarena_env` ignores what it doesn't know."""
        players = kwargs.get("num_players", self._players)
        if not isinstance(players, int | None):
            raise ConfigError(f"num_players must be a number, not {reprlib.repr(players)}.")
        return {} if players is None else {"num_players": players}

    def _started(self, driver: Driver, step: Step) -> Any:
        self._start_afresh()
        return self._observe(driver, step)

    async def _step(self, action: Any, kwargs: dict[str, Any]) -> Any:
        driver = await self._episode()
        step = await driver.step(action.message)
        observation = self._observe(driver, step)
        self._steps = step.index
        self._info = {
            name: value for name, value in step.info.items() if name not in ("player_id", "rewards", "game_info")
        }
        if self._env_id == "Wordle-v0":
            self._signals = {"reward_signals": self._wordle_signals(action.message, observation.messages)}
            observation.info.update(self._signals)
            observation.metadata.update(self._signals)
        return observation

    def _observe(self, driver: Driver, step: Step) -> Any:
        self._game = game = msgspec.msgpack.decode(driver.extra_result)
        self._logs += game["logs"]
        rewards = game["rewards"] or {}
        self._reward = float(rewards.get(game["current_player_id"], rewards.get(0, 0.0)))
        messages = _messages(step.observation)
        prompts = [message["content"] for message in messages if message["category"] == "PROMPT"]
        if not prompts:
            prompts = [messages[0]["content"] if messages and game["turn"] == 0 else self._env_id]
        return TextArenaObservation(
            prompt="\n".join(prompts).strip(),
            messages=messages,
            current_player_id=step.info["player_id"],
            legal_players=sorted(player for player in game["role_mapping"] if isinstance(player, int) and player >= 0),
            info=game["step_info"],
            done=step.done,
            reward=self._reward,
            metadata={"env_id": self._env_id, "turn": game["turn"], "raw_messages": messages},
        )

    def _wordle_signals(self, action: str, messages: list[TextArenaMessage]) -> dict[str, float]:
        bracketed = _GUESS.search(action)
        guess = (bracketed[1] if bracketed else re.sub("[^a-z]", "", action.lower())[:5]).lower()
        repeats = self._guesses[guess]
        self._guesses[guess] += len(guess) == 5 and guess != "dunno"  # the format's word for no guess
        feedback = "".join(message.content.partition("Feedback:")[2] for message in messages)
        lines = (line for line in reversed(feedback.splitlines()) if line.strip() and not line.strip("GYX "))
        marks = next(lines, "")
        return {
            "wordle.greens": marks.count("G") / 5,
            "wordle.yellows": marks.count("Y") / 5,
            "wordle.repetitions": 1.0 - repeats,
            "wordle.correct": self._reward,
        }


def _messages(observation: Any) -> list[dict[str, Any]]:
    """A wrapped game's text is one message. A raw game's runs of one sender and kind are each joined."""
    if isinstance(observation, str):
        observation = [(-1, observation, "MESSAGE")] if observation else []
    runs = itertools.groupby(observation, lambda message: (message[0], getattr(message[2], "name", message[2])))
    return [
        {"sender_id": sender, "content": as_unicode("".join(str(message[1]) for message in run)), "category": category}
        for (sender, category), run in runs
    ]
