"""Environments for TRL's `GRPOTrainer`, where a hang or a crash costs one rollout."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, ClassVar

from isolate._client.lowlevel import BaseClient, Session, client_of, driver_of
from isolate._objects import Forward, isolated, methods_of, named_after, reset, session_of, spec_with, stand_in
from isolate._spec import Spec
from isolate._values.delta import new_text
from isolate.errors import EncodeError, EpisodeOver, IsolateError, ReplayDiverged, SpecError, StepTimeout, WorkerDied

__all__ = ["environment"]

log = logging.getLogger("isolate")

# What the model sees. It is the same in every rollout, so it has no id and no path.
CALL_FAILED = "This call failed and was undone. The environment is as it was before it."
ENVIRONMENT_FAILED = "The environment has failed, and can't be used any more."

Start = tuple[dict[str, Any], int | None]  # a reset's row and seed

_FAULTS = (WorkerDied, StepTimeout, ReplayDiverged, EpisodeOver, EncodeError, MemoryError)
_LONGEST_TAG, _MOST_TAGGED = 1024, 32 << 10  # characters of one column, and bytes of them all as JSON


def environment(
    env: type | str | Spec, *, fault_reward: float = 0.0, runtime: BaseClient | None = None, **spec_fields: Any
) -> type:
    """Return a value for `environment_factory`. `env` is a TRL environment class, or a `textarena:` target.

    `spec_fields` are those of `Spec`. One instance is built here, so that a broken one fails before training.
    """
    build: Callable[[], Any]
    if isinstance(env, type):
        cls, build = env, isolated(env, runtime=runtime, **spec_fields)
    elif str(getattr(env, "target", env)).startswith("textarena:"):
        cls, build = TextArenaGame, functools.partial(TextArenaGame, runtime, spec_with(env, spec_fields))
    else:
        raise SpecError(f"environment() takes a class or a 'textarena:' target, not {env!r}.")
    methods = dict(methods_of(cls))
    if "reset" not in methods:
        raise SpecError(f"{cls.__name__} has no reset method, which GRPOTrainer needs.")
    members: dict[str, Any] = {"_build": staticmethod(build), "_fault_reward": float(fault_reward)}
    for name, method in methods.items():
        forward = {"reset": _Rollout._reset, "get_reward": _Rollout._reward}.get(name, functools.partial(_tool, name))
        is_tool = name not in ("reset", "get_reward")  # the trainer runs async tools side by side
        awaited = is_tool or (name == "get_reward" and inspect.iscoroutinefunction(method))
        members[name] = stand_in(
            method, functools.partial(_for_a_loop, forward) if awaited else forward, awaited=awaited
        )
    if "get_reward" not in methods and fault_reward:
        members["get_reward"] = lambda self: fault_reward if self._failed else 0.0
    if "ISOLATE_WORKER" not in os.environ:  # a worker that imports the trainer's module comes through here too
        _close(build())
    return named_after(cls, _Rollout, members)  # type: ignore[no-any-return]


class TextArenaGame:
    """A TextArena game with one tool. In a game of several players, the model makes everyone's moves."""

    def __init__(self, runtime: BaseClient | None = None, spec: Spec | None = None) -> None:
        assert spec is not None
        self._session = client_of(runtime).open(spec)
        self._seen: dict[int, str] = {}
        self.reward, self.done = 0.0, False

    def reset(self, **row: Any) -> str:
        players = {} if row.get("num_players") is None else {"num_players": row["num_players"]}
        self._seen = {}
        return self._show(self._session.reset(row.get("seed"), **players))

    def move(self, action: str) -> str:
        """Make a move in the game.

        Args:
            action: The move, in the form that the game's rules give.

        Returns:
            What the game says next.
        """
        return "The game is over." if self.done else self._show(self._session.step(str(action)))

    def get_reward(self) -> float:
        return self.reward

    def _show(self, step: Any) -> str:
        """Return what is new to the player, since the conversation holds the rest."""
        self.reward, self.done, player = float(step.reward), step.done, step.info["player_id"]
        if not isinstance(text := step.observation, str):
            return "\n".join(str(message[1]) for message in text)
        earlier, self._seen[player] = self._seen.get(player, ""), text
        return new_text(earlier, text)


class _Rollout:
    """Its own names are private, since the trainer takes every public method for a tool."""

    _build: ClassVar[Callable[[], Any]]
    _fault_reward: ClassVar[float]
    _any_start: ClassVar[Start | None] = None  # the latest that worked, in any rollout

    def __init__(self) -> None:
        vars(self).update(_env=type(self)._build(), _failed=False, _start=None, _understudy=None)

    def __getattr__(self, name: str) -> Any:
        """Reward functions read attributes. Those of a failed rollout are as they were after its reset."""
        if name.startswith("__") or name == "_env":
            raise AttributeError(name)
        if not self._failed:
            with contextlib.suppress(*_FAULTS):
                return getattr(self._env, name)
            vars(self)["_failed"] = True
        start = self._start or self._any_start
        if self._understudy is None:
            vars(self)["_understudy"] = self._as_after(start)
        if start is None and not name.startswith("_"):  # no reset has worked yet, so it may well be missing
            return getattr(self._understudy, name, self._fault_reward if name == "reward" else 0.0)
        return getattr(self._understudy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def _reset(self, args: tuple[Any, ...], row: dict[str, Any]) -> Any:
        vars(self).update(_failed=False, _start=None, _understudy=None)
        try:
            first = _blocking(self._env.reset)(*args, **row)
            _session(self._env).tag(**_tags_of(row))
        except _FAULTS as fault:
            self._note(fault, can_go_on=False)
            return ENVIRONMENT_FAILED
        type(self)._any_start = vars(self)["_start"] = row, driver_of(_session(self._env)).seed
        return first

    def _reward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._fault_reward if self._failed else _blocking(self._env.get_reward)(*args, **kwargs)
        except _FAULTS as fault:
            self._note(fault, can_go_on=False)
            return self._fault_reward

    def _note(self, fault: BaseException, *, can_go_on: bool) -> None:
        log.warning("A rollout %s: %s", "goes on after a fault" if can_go_on else "is lost", fault)
        vars(self)["_failed"] = not can_go_on

    def _as_after(self, start: Start | None) -> Any:
        if start is not None and not isinstance(self._env, TextArenaGame):  # whose attributes every reset leaves alike
            with contextlib.suppress(*_FAULTS):
                env = type(self)._build()
                reset(inspect.signature(type(env).reset), env, (), *start)
                session_of(env).tag(stand_in=True)
                return env
        return type(self)._build()


def _tool(name: str, rollout: _Rollout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not rollout._failed:
        try:
            return _blocking(getattr(rollout._env, name))(*args, **kwargs)
        except (IsolateError, MemoryError) as fault:
            if isinstance(rollout._env, TextArenaGame) and (reason := getattr(fault, "reason", "")):
                raise RuntimeError(reason) from fault
            undone = isinstance(fault, WorkerDied | StepTimeout) and driver_of(_session(rollout._env)).running
            rollout._note(fault, can_go_on=undone)
    return ENVIRONMENT_FAILED if rollout._failed else CALL_FAILED


def _for_a_loop(forward: Forward, rollout: _Rollout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raise as a plain error what would stop the trainer's event loop, or what asyncio can't pass on."""
    try:
        return forward(rollout, args, kwargs)
    except BaseException as error:  # this isn't the main thread, so it is the environment's and not a Ctrl-C
        if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
            raise
        raise RuntimeError(str(error) or type(error).__name__) from error


def _blocking(method: Any) -> Any:
    """An isolated method is async only on its surface, and we are on a thread already."""
    return (
        functools.partial(method.__func__._isolate_blocking, method.__self__)
        if inspect.iscoroutinefunction(method)
        else method
    )


def _session(env: Any) -> Session:
    return env._session if isinstance(env, TextArenaGame) else session_of(env)


def _close(env: Any) -> None:
    (env._session if isinstance(env, TextArenaGame) else env._isolate_session).close()


def _tags_of(row: dict[str, Any]) -> dict[str, Any]:
    """Return the plain columns, less the longest of them if together they are too long."""
    tags = {name: value for name, value in row.items() if _is_plain(value)}
    while len(json.dumps(tags)) > _MOST_TAGGED:
        del tags[max(tags, key=lambda name: len(f"{name}{tags[name]}"))]
    return tags


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TAG
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)
