"""Environments for TRL's `GRPOTrainer`, where a hang or a crash costs one rollout."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, ClassVar

from isolate._client.lowlevel import BaseClient, client_of
from isolate._objects import classes, faults, games, walking
from isolate._objects.faults import CALL_FAILED, ENVIRONMENT_FAILED, FAULTS, Fate
from isolate._objects.link import Link
from isolate._objects.remote import Remote, link_of, stand_in
from isolate._spec import Spec, for_a_model
from isolate.errors import SpecError

__all__ = ["CALL_FAILED", "ENVIRONMENT_FAILED", "environment"]

Start = tuple[int, dict[str, Any]]  # a reset's seed and row


def environment(
    env: type | str | Spec, *, fault_reward: float = 0.0, runtime: BaseClient | None = None, **spec_fields: Any
) -> type:
    """Return a value for `environment_factory`. `env` is a TRL environment class, or a `textarena:` target.

    `spec_fields` are those of `Spec`. One instance is built here, so that a broken one fails before training.
    """
    factory: Any = _factory(env, runtime, fault_reward, spec_fields)
    if "ISOLATE_WORKER" not in os.environ:  # a worker that imports the trainer's module comes through here too
        link_of(factory()).session.close()
    return factory  # type: ignore[no-any-return]


class TextArenaGame(games.TextArenaGame):
    __doc__ = games.TextArenaGame.__doc__

    def __init__(self, runtime: BaseClient | None = None, spec: Spec | None = None) -> None:
        super().__init__()
        assert spec is not None
        self._isolate_link = Link(client_of(runtime).open(spec))

    def reset(self, **row: Any) -> str:
        return self._show(self._isolate_link.session.reset(row.get("seed"), **games.reset_options(row)))

    @functools.wraps(games.TextArenaGame.move)
    def move(self, action: str) -> str:
        link = self._isolate_link
        return games.GAME_OVER if self.done else self._show(link.run(link.driver.step, str(action)))

    def get_reward(self) -> float:
        return self.reward


def _factory(env: Any, runtime: BaseClient | None, fault_reward: float, spec_fields: dict[str, Any]) -> Any:
    if isinstance(env, type):
        cls, build = (
            env,
            classes.isolated_class(
                env, runtime, spec_fields | {"sandbox": for_a_model(classes.spec_with(env, spec_fields)).sandbox}, False
            ),
        )
    elif games.is_game(env):
        cls, build = TextArenaGame, functools.partial(TextArenaGame, runtime, classes.spec_with(env, spec_fields))
    else:
        raise SpecError(f"environment() takes a class or a 'textarena:' target, not {env!r}.")
    functions = {name: each for name, each in inspect.getmembers(cls, inspect.isfunction) if not name.startswith("_")}
    if "reset" not in functions:
        raise SpecError(f"{cls.__name__} has no reset method, which GRPOTrainer needs.")
    if "reuse_worker" not in spec_fields and (walked := walking.advanced_by_reset(cls)):
        raise SpecError(
            f"The reset of {cls.__name__} moves `{walked}` on, but each rollout gets a new instance, so all would "
            "start at the same place. Take the task from the row, or pass reuse_worker=True to keep each instance. "
            "If a new instance for each rollout is what you want, pass reuse_worker=False."
        )
    members: dict[str, Any] = {
        "_build": staticmethod(build),
        "_fault_reward": faults.as_reward(fault_reward),
        "_blocking": {},
    }
    members["_isolate_origin"] = classes.Origin(_factory, env, runtime, (fault_reward, spec_fields))
    for name, function in functions.items():
        forward = {"reset": _Rollout._reset, "get_reward": _Rollout._reward}.get(name, functools.partial(_use, name))
        is_tool, is_async = name not in ("reset", "get_reward"), inspect.iscoroutinefunction(function)
        if is_tool and not is_async:
            members["_blocking"][name] = classes.member_for(
                cls, name, functools.partial(_in_turn, name), is_async=False
            )
        if is_async := is_tool or (is_async and name != "reset"):
            forward = functools.partial(_for_a_loop, forward)
        members[name] = classes.member_for(cls, name, forward, is_async=is_async)
    if "get_reward" not in functions and fault_reward:
        members["get_reward"] = stand_in(lambda self, *_: fault_reward if self._fate.lost else 0.0, False)
    return classes.named_after(cls, _Rollout, members)


class _Rollout:
    """Its own names are private, since the trainer takes every public function for a tool."""

    _build: ClassVar[Callable[[], Any]]
    _blocking: ClassVar[dict[str, Any]]  # the tools that aren't async, in their own form
    _fault_reward: ClassVar[float]
    _isolate_original: ClassVar[Any]
    _any_start: ClassVar[Start | None] = None  # the latest that worked, in any rollout

    def __init__(self) -> None:
        env = type(self)._build()
        vars(self).update(_env=env, _isolate_link=link_of(env), _fate=Fate(), _start=None, _replacement=None)
        vars(self)["_begun"] = collections.deque()  # the calls that were started before the trainer got to them

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that a reward function's `isinstance` holds. The trainer itself compares `type`."""
        return type(self)._isolate_original

    def __getattribute__(self, name: str) -> Any:
        """Every tool can be awaited. But the trainer orders results by their kind, so it gets each as it was."""
        blocking = type(self)._blocking.get(name)
        if blocking is not None and _is_for_the_trainer(sys._getframe(1)):
            return blocking.__get__(self, type(self))
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        """Reward functions read attributes. Those of a failed rollout are as they were after its reset."""
        if name.startswith("__") or name == "_env":
            raise AttributeError(name)
        if not self._fate.lost:
            try:
                return getattr(self._env, name)
            except FAULTS as fault:
                self._fate.after(fault)
        start = self._start or self._any_start
        if self._replacement is None:
            vars(self)["_replacement"] = self._as_after(start)
        if start is None and not name.startswith("_"):  # no reset has worked yet, so it may well be missing
            return getattr(self._replacement, name, self._fault_reward if name == "reward" else 0.0)
        return getattr(self._replacement, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def _reset(self, args: tuple[Any, ...], row: dict[str, Any]) -> Any:
        vars(self).update(_fate=Fate(), _start=None, _replacement=None)
        self._begun.clear()
        # The trainer has seeded `random`, from which the environment itself would have drawn.
        seed = random.getrandbits(31) if row.get("seed") is None else faults.seed_from(row["seed"])
        try:
            first = self._begin(self._env, seed, args, row)
            self._isolate_link.session.tag(**faults.tags_of(row))
        except faults.CRASHES as fault:
            return self._fate.after(fault)
        type(self)._any_start = vars(self)["_start"] = seed, row
        return first

    def _begin(self, env: Any, seed: int, args: tuple[Any, ...], row: dict[str, Any]) -> Any:
        if isinstance(env, TextArenaGame):
            return env.reset(**{**row, "seed": seed})
        given, envelope = classes.reset_arguments(self._isolate_original.reset, args, row)
        seed = seed if given is None else faults.seed_from(given)
        return link_of(env).reset(env, seed, {**envelope, "fault_reward": self._fault_reward})

    def _reward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._fault_reward if self._fate.lost else _call(self._env, "get_reward", args, kwargs)
        except FAULTS as fault:
            self._fate.after(fault)
            return self._fault_reward

    def _as_after(self, start: Start | None) -> Any:
        if start is not None and not isinstance(self._env, TextArenaGame):  # whose attributes every reset leaves alike
            with contextlib.suppress(*FAULTS):
                self._begin(env := type(self)._build(), start[0], (), start[1])
                link_of(env).session.tag(stand_in=True)
                return env
        return type(self)._build()


def _in_turn(name: str, rollout: _Rollout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not rollout._begun:
        _begin_turn(sys._getframe(2))
    return rollout._begun.popleft().result() if rollout._begun else _use(name, rollout, args, kwargs)


def _use(name: str, rollout: _Rollout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if rollout._fate.lost:
        return ENVIRONMENT_FAILED
    try:
        result = _call(rollout._env, name, args, kwargs)
        return str(result) if isinstance(result, Remote) else result
    except FAULTS as fault:
        return rollout._fate.after(fault, rollout._isolate_link.driver)


def _call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (
        getattr(env, name)(*args, **kwargs)
        if isinstance(env, TextArenaGame)
        else link_of(env).call(env, name, args, kwargs)
    )


def _begin_turn(caller: types.FrameType) -> None:
    """The trainer calls ordinary tools one after another. So at the first, start those that it is about to call.

    Its own variables say which they are. If a later TRL has others, the calls are simply made as they come.
    """
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        if caller.f_code.co_name == "_tool_call_loop":
            names = caller.f_locals
            turns = zip(names["idxs_with_tool"], names["tool_calls"], strict=True)
            for index, calls in itertools.islice(turns, names["idx"] + 1, None):
                planned = list(_leading_calls(names["self"]._sync_tool_dicts[index], calls))
                if planned and not planned[0][0]._begun:
                    for rollout, work in planned:
                        rollout._begun.append(rollout._isolate_link.start_in_thread(work))


def _leading_calls(tools: dict[str, Any], calls: list[Any]) -> Iterator[tuple[_Rollout, Callable[[], Any]]]:
    """Yield a rollout's calls, up to the first of a function that isn't its own and might depend on their order."""
    for function in (each["function"] for each in calls if each["type"] == "function"):
        if (tool := tools.get(name := function["name"])) is not None:
            rollout = getattr(tool, "__self__", None)
            if not (issubclass(type(rollout), _Rollout) and isinstance(function["arguments"], dict)):
                return
            yield rollout, functools.partial(_use, name, rollout, (), function["arguments"])  # type: ignore[arg-type, misc]


def _is_for_the_trainer(frame: types.FrameType) -> bool:
    """Is this the trainer's own code, or a function that it has called and that has no way to await?"""
    if frame.f_code.co_flags & inspect.CO_COROUTINE:
        return _is_trls(frame)
    caller: types.FrameType | None = frame
    while caller is not None and not _is_trls(caller):
        caller = caller.f_back
    return caller is not None


def _is_trls(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trl.")


def _for_a_loop(forward: Callable[..., Any], rollout: _Rollout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raise as a plain error what would stop the trainer's event loop, or what asyncio can't pass on."""
    try:
        return forward(rollout, args, kwargs)
    except BaseException as error:  # this isn't the main thread, so it is the environment's and not a Ctrl-C
        if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
            raise
        raise RuntimeError(str(error) or type(error).__name__) from error
