"""One rollout's life, which `Rollouts`, TRL, SkyRL and MCP share: what its model sees, and what a fault costs it."""

from __future__ import annotations

import contextlib
import copy
import json
import logging
import math
from numbers import Integral, Real
from typing import Any

from isolate._journal import ASKED, GIVEN_REWARD, SHOWN, digest
from isolate._objects.link import Link
from isolate._protocol import messages as p
from isolate._protocol.failures import error_of, printable
from isolate._spec import Spec, Step
from isolate._values.delta import new_text
from isolate._values.plain import as_json, as_text
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED, MOST_CHARS, as_shown, cleaned
from isolate.errors import (
    ConfigError,
    EncodeError,
    EnvError,
    EpisodeOver,
    EpisodeTaken,
    IsolateError,
    NotReplayable,
    ReplayDiverged,
    SpecError,
    StepTimeout,
    WorkerDied,
)

log = logging.getLogger("isolate")

#: What can befall one rollout and spare the next. Any other error would hit them all alike, so its trainer gets it.
FAULTS = (WorkerDied, StepTimeout, MemoryError, EpisodeOver, EpisodeTaken, NotReplayable, ReplayDiverged)

_LONGEST_TAG, _MOST_TAGGED = 1024, 32 << 10  # characters of one column, and bytes of them all as JSON
_LONGEST_REFUSAL, _LONGEST_ASKED = 3000, 2000  # with room in one tag's 64 KiB for any characters

GAME_OVER = "The game is over."


class Rollout:
    """One rollout's life. Pass its coroutines to its link's `run`, but for `close`."""

    def __init__(self, link: Link, fault_reward: float | None, *, is_game: bool, most_chars: int = MOST_CHARS) -> None:
        self.link, self.fault_reward, self._most_chars = link, fault_reward, most_chars
        self.game = TextArenaGame() if is_game else None
        self.lost = False

    def copied_to(self, link: Link) -> Rollout:
        twin = copy.copy(self)
        twin.link, twin.game = link, copy.deepcopy(self.game)
        return twin

    async def begin(
        self, seed: int, row: dict[str, Any], envelope: dict[str, Any], style: p.Style = "value", **tags: Any
    ) -> Any:
        """Return what its reset gave. `envelope` says how an object is reset. What that raises is raised."""
        self.lost, tags = False, tags_of(row) | tags
        try:
            if self.game is None:  # the run has its tags even if the reset crashes
                about = {"fault_reward": self.fault_reward, "form": [style, self._most_chars], "tags": tags}
                return await self.link.begin(None, seed, envelope | about)
            first = self._text(self.game._show(await self.link.driver.reset(seed, None, reset_options(row))))
        except (WorkerDied, StepTimeout, EnvError) as fault:
            if not _is_a_fault(fault):
                raise
            return self.after(fault)
        await self.tag(tags)
        return first

    async def tag(self, tags: dict[str, Any]) -> None:
        if tags and not self.lost:
            try:
                await self.link.driver.tag(tags)
            except FAULTS as fault:
                self.after(fault)

    async def use(
        self, name: str, args: Any, kwargs: dict[str, Any], style: p.Style | None, asked: str | None = None
    ) -> tuple[Any, bool]:
        """Return a tool's result in this style, and whether the call failed. With none, what it raises is raised."""
        if self.lost:
            return ENVIRONMENT_FAILED, True
        driver = self.link.driver
        try:
            if self.game is not None and self.game.done:
                return await self.refuse(GAME_OVER), False
            if self.game is not None:
                return self._text(self.game._show(await driver.step(str(*args, *kwargs.values())))), False
            if style is None:
                return await self.link.invoke(None, name, args, kwargs), False
            return await driver.invoke(name, args, kwargs, form=p.Form(style, self._most_chars, asked)), False
        except FAULTS as fault:
            return await self.refuse(self.after(fault, may_go_on=True)), True
        except (EnvError, EncodeError) as error:
            if style is None:
                raise
            return self._text_of(error, style), True

    async def refuse(self, text: str, *asked: Any) -> str:
        """Answer a call that the environment doesn't get, or that was undone. The run has to have it all the same."""
        text = cleaned(text, min(self._most_chars, _LONGEST_REFUSAL))
        about = {ASKED: [cleaned(as_text(each), _LONGEST_ASKED) for each in asked]} if asked else {}
        await self.tag({SHOWN: text, **about})
        return ENVIRONMENT_FAILED if self.lost else text

    async def has_get_reward(self) -> bool:
        """The object may have one that its class lacks, as a wrapper does."""
        try:
            return self.game is None and not self.lost and await self.link.driver.get("@has_reward")
        except FAULTS as fault:
            self.after(fault)
            return False

    async def reward(self, *args: Any, **kwargs: Any) -> Any:
        """Return what its `get_reward` gives, or the fault reward if it is lost."""
        try:
            if self.game is not None and not self.lost:
                return self.game.reward
            return self.fault_reward if self.lost else await self.link.invoke(None, "get_reward", args, kwargs)
        except (*FAULTS, EnvError) as fault:
            if not _is_a_fault(fault):
                raise
            self.after(fault)
            return self.fault_reward

    async def recall(self) -> list[Any]:
        """After a `resume`: return what the model has seen."""
        driver, seen = self.link.driver, []
        for answer in map(p.decode_answer, await driver.get("@recalled")):
            if isinstance(answer, p.Failed):
                seen.append(self._text_of(error_of(answer.failure), "text"))
            elif isinstance(answer, p.Stepped) and self.game is not None:
                seen.append(self._text(self.game._show(driver.step_of(answer))))
            elif isinstance(answer, p.Stepped | p.Returned):
                seen.append(driver.codec.decode(answer.observation if isinstance(answer, p.Stepped) else answer.value))
        return seen

    async def close(self, *, finished: bool = False, reward: float | None = None) -> None:
        """If it is `finished` with no call of `get_reward`, the run has to be told, and of any `reward`."""
        driver = self.link.driver
        try:
            await driver.close(replaced=True)
        except FAULTS as fault:  # a bad close costs this rollout no reward, and the trainer no step
            log.warning("A rollout wasn't closed well: %s", printable(str(fault)))
        if finished and driver.episode_id is not None:
            with contextlib.suppress(IsolateError):  # a reset that crashed has left no journal
                await driver.tag({GIVEN_REWARD: reward})

    def after(self, fault: BaseException, *, may_go_on: bool = False) -> str:
        """Return what the model is to see. Only a call that can be undone lets the rollout go on."""
        self.lost = not (may_go_on and isinstance(fault, WorkerDied | StepTimeout) and self.link.driver.running)
        log.warning("A rollout %s: %s", "is lost" if self.lost else "goes on after a fault", printable(str(fault)))
        return ENVIRONMENT_FAILED if self.lost else CALL_FAILED

    def _text(self, text: str) -> str:
        return cleaned(text, self._most_chars)

    def _text_of(self, error: IsolateError, style: p.Style) -> str:
        return self._text(as_shown(error, style))


def lose_unbuilt(error: SpecError) -> None:
    """A constructor's crash or hang costs its rollout. Any other reason why it wasn't built is raised."""
    if not error._is_a_fault:
        raise error
    log.warning("A rollout is lost: %s", printable(str(error)))


def _is_a_fault(error: BaseException) -> bool:
    return not isinstance(error, EnvError) or "MemoryError" in error.raised


def as_reward(fault_reward: object) -> float | None:
    if fault_reward is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (isinstance(fault_reward, Real) or hasattr(fault_reward, "__float__")) and math.isfinite(fault_reward):
            return float(fault_reward)
    raise ConfigError(f"fault_reward must be a finite number or None, not {fault_reward!r}.")


def seed_from(value: object) -> int:
    """Return the seed that any plain value stands for, such as a task's name or a pair of numbers."""
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**64:
        return int(value)
    return digest(json.dumps(as_json(value), sort_keys=True).encode()) % 2**31


def tags_of(row: dict[str, Any]) -> dict[str, Any]:
    """Return the plain columns, less the longest of them if together they are too long."""
    tags = {name: value for name, value in row.items() if _is_plain(value)}
    while len(json.dumps(tags)) > _MOST_TAGGED:
        del tags[max(tags, key=lambda name: len(f"{name}{tags[name]}"))]
    return tags


def _is_plain(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TAG
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)


# A TextArena game as an object with one tool, for the trainers that take tool classes.


def is_game(target: object) -> bool:
    return isinstance(name := target.target if isinstance(target, Spec) else target, str) and name.startswith(
        "textarena:"
    )


def reset_options(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in ("num_players", "lang_mapping") if row.get(name) is not None}


class TextArenaGame:
    """A TextArena game with one tool. In a game of several players, the model makes everyone's moves."""

    def __init__(self) -> None:
        self._seen: dict[int, str] = {}
        self.reward, self.done = 0.0, False

    def move(self, action: str) -> str:
        """Make a move in the game.

        Args:
            action: The move, in the form that the game's rules give.

        Returns:
            What the game says next.
        """
        raise NotImplementedError("it is a step of the game's session")

    def _show(self, step: Step) -> str:
        """Return what is new to the player, since the conversation holds the rest."""
        if not step.index:
            self._seen = {}
        self.reward, self.done, player = float(step.reward), step.done, step.info["player_id"]
        if not isinstance(text := step.observation, str):
            return "\n".join(str(message[1]) for message in text)
        earlier, self._seen[player] = self._seen.get(player, ""), text
        return new_text(earlier, text)
