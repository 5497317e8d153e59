"""Environments for TRL's `GRPOTrainer`, where a hang or a crash costs one rollout."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import json
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from isolate._client.lowlevel import BaseClient, client_of, open_object
from isolate._objects import classes, rollout, walking
from isolate._objects.link import Link
from isolate._objects.remote import Proxy, Remote, link_of, stand_in
from isolate._objects.rollout import FAULTS, Rollout, as_reward, seed_from
from isolate._spec import Spec, for_a_model
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED
from isolate.errors import EncodeError, EpisodeOver, IsolateError, SpecError

__all__ = ["CALL_FAILED", "ENVIRONMENT_FAILED", "environment"]


def environment(
    env: type | str | Spec, *, fault_reward: float | None = None, runtime: BaseClient | None = None, **spec_fields: Any
) -> type:
    """Return a value for `environment_factory`. `env` is a TRL environment class, or a `textarena:` target.

    `spec_fields` are those of `Spec`. One instance is built here, so that a broken one fails before training.
    """
    factory: Any = _factory(env, runtime, fault_reward, spec_fields)
    if "ISOLATE_WORKER" not in os.environ:  # a worker that imports the trainer's module comes through here too
        link_of(factory()).session.close()
    return factory  # type: ignore[no-any-return]


class TextArenaGame(rollout.TextArenaGame):
    __doc__ = rollout.TextArenaGame.__doc__

    def reset(self, **row: Any) -> str:
        raise NotImplementedError("it is a reset of the game's session")

    def get_reward(self) -> float:
        return self.reward


def _factory(env: Any, runtime: BaseClient | None, fault_reward: float | None, spec_fields: dict[str, Any]) -> Any:
    if not (isinstance(env, type) or rollout.is_game(env)):
        raise SpecError(f"environment() takes a class or a 'textarena:' target, not {env!r}.")
    cls = env if isinstance(env, type) else TextArenaGame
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
        "_isolate_spec": for_a_model(classes.spec_with(env, spec_fields)),
        "_isolate_fault_reward": as_reward(fault_reward),
        "_isolate_origin": classes.Origin(_factory, env, runtime, (fault_reward, spec_fields)),
        "_isolate_forms": {},
    }
    for name, function in functions.items():
        is_async = inspect.iscoroutinefunction(function) and name != "reset"
        if name in ("reset", "get_reward"):
            members[name] = _member(cls, name, _reset if name == "reset" else _reward, is_async)
            continue
        members[name] = _member(cls, name, functools.partial(_use, name), True)
        for_the_model = functools.partial(_use_for_the_model if is_async else _in_turn, name)
        forms = for_the_model, functools.partial(_use, name)
        members["_isolate_forms"][name] = [_member(cls, name, each, is_async) for each in forms]
    if "get_reward" not in functions and fault_reward is not None:
        members["get_reward"] = stand_in(lambda self, *_: fault_reward if self._isolate_rollout.lost else 0.0, False)
    return classes.named_after(cls, _Environment, members)


def _member(cls: type, name: str, forward: Callable[..., Any], is_async: bool) -> Any:
    return classes.member_for(
        cls, name, functools.partial(_for_a_loop, forward) if is_async else forward, is_async=is_async
    )


class _Lost(EpisodeOver, AttributeError):
    pass


class _Begun(NamedTuple):
    """A call that was started before the trainer got to it."""

    name: str
    arguments: dict[str, Any]
    result: concurrent.futures.Future[Any]


class _Environment(Proxy):
    """An environment for TRL. Our own names are private, since the trainer takes every public function for a tool."""

    _isolate_spec: ClassVar[Spec]
    _isolate_fault_reward: ClassVar[float | None]
    _isolate_origin: ClassVar[classes.Origin]
    _isolate_original: ClassVar[Any]
    _isolate_forms: ClassVar[dict[str, list[Any]]]  # each tool as the trainer gets it, and as a function of its does

    def __init__(self) -> None:
        client, spec = client_of(self._isolate_origin.runtime), classes.spec_for(self._isolate_spec, (), {})
        self._isolate_link = link = Link(open_object(client, spec))
        is_game = self._isolate_original is TextArenaGame
        self._isolate_rollout = Rollout(link, self._isolate_fault_reward, is_game=is_game)
        self._isolate_begun: collections.deque[_Begun] = collections.deque()
        self._isolate_problem: IsolateError | None = None  # which the trainer has shown to its model, and must hear of

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Make a reward function's `isinstance` hold. The trainer itself compares `type`."""
        return type(self)._isolate_original

    def __getattribute__(self, name: str) -> Any:
        """Every tool can be awaited. But the trainer orders results by their kind, so it gets each as it was."""
        forms = type(self)._isolate_forms.get(name)
        if forms is not None and (depth := _depth_below_the_trainer(sys._getframe(1))) is not None:
            return forms[min(depth, 1)].__get__(self, type(self))
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if self._isolate_keeps(name):
            raise AttributeError(name)
        rollout = self._isolate_rollout
        try:
            if not rollout.lost:
                return super().__getattr__(name) if rollout.game is None else getattr(rollout.game, name)
        except FAULTS as fault:
            rollout.after(fault)
        raise _Lost(f"This rollout was lost to a fault, so it has no `{name}`. Give it None for its reward.")


def _reset(env: _Environment, args: tuple[Any, ...], row: dict[str, Any]) -> Any:
    _raise_problem(env)
    _spare_reward_functions(sys._getframe())
    concurrent.futures.wait([begun.result for begun in env._isolate_begun])
    env._isolate_begun.clear()
    given, envelope = classes.reset_arguments(env._isolate_original.reset, args, row)
    given = row.get("seed") if given is None else given
    # The trainer has seeded `random`, from which the environment itself would have drawn.
    seed = random.getrandbits(31) if given is None else seed_from(given)
    link, rollout = env._isolate_link, env._isolate_rollout
    return link.run(rollout.begin, seed, row, envelope | {"tools": _schemas_of(env._isolate_original)})


@functools.lru_cache(maxsize=64)
def _schemas_of(cls: type) -> str:
    """As the trainer shows them to its model, for the run to have."""
    found = []
    for name, function in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and name not in ("reset", "get_reward"):
            with contextlib.suppress(Exception):  # the trainer itself refuses such a tool
                found.append(sys.modules["transformers.utils"].get_json_schema(function)["function"])
    return json.dumps(found)


def _reward(env: _Environment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _raise_problem(env)
    return env._isolate_link.run(functools.partial(env._isolate_rollout.reward, *args, **kwargs))


def _use(name: str, env: _Environment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, _ = env._isolate_link.run(env._isolate_rollout.use, name, args, kwargs, None)
    return str(result) if isinstance(result, Remote) else result


def _use_for_the_model(name: str, env: _Environment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The trainer shows its model the text of what a tool raises, whatever that is."""
    try:
        result, failed = env._isolate_link.run(env._isolate_rollout.use, name, args, kwargs, "python")
    except IsolateError as error:
        env._isolate_problem = None if isinstance(error, EncodeError) else error
        raise
    if failed and result not in (CALL_FAILED, ENVIRONMENT_FAILED):
        raise RuntimeError(result)
    return result


def _raise_problem(env: _Environment) -> None:
    problem, env._isolate_problem = env._isolate_problem, None
    if problem is not None:
        raise problem


def _in_turn(name: str, env: _Environment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    begun, caller = env._isolate_begun, sys._getframe(2)
    if not begun:
        _begin_turn(caller)
    elif _is_trls(caller) and (name, args, kwargs) == (begun[0].name, (), begun[0].arguments):
        return begun.popleft().result.result()
    concurrent.futures.wait([each.result for each in begun])
    return _use_for_the_model(name, env, args, kwargs)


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
                for env, name, arguments in planned if planned and not planned[0][0]._isolate_begun else ():
                    work = functools.partial(_use_for_the_model, name, env, (), arguments)
                    env._isolate_begun.append(_Begun(name, arguments, env._isolate_link.start_in_thread(work)))


def _leading_calls(tools: dict[str, Any], calls: list[Any]) -> Iterator[tuple[Any, str, dict[str, Any]]]:
    """Yield a rollout's calls, up to the first of a function that isn't its own and might depend on their order."""
    for function in (each["function"] for each in calls if each["type"] == "function"):
        if (tool := tools.get(name := function["name"])) is not None:
            env = getattr(tool, "__self__", None)
            if not (issubclass(type(env), _Environment) and isinstance(function["arguments"], dict)):
                return
            yield env, name, function["arguments"]


def _spare_reward_functions(frame: types.FrameType | None) -> None:
    """The trainer leaves a rollout out of its group only if every reward function gives it None. So see to that."""
    while frame is not None and not (_is_trls(frame) and hasattr(frame.f_locals.get("self"), "reward_funcs")):
        frame = frame.f_back
    functions = [] if frame is None else frame.f_locals["self"].reward_funcs
    for index, function in enumerate(functions):
        is_the_trainers = getattr(function, "__name__", "") == "get_reward" and "trl." in f"{function.__module__}"
        if not (is_the_trainers or hasattr(function, "_isolate_spared") or hasattr(function, "parameters")):
            functions[index] = _sparing(function)


def _sparing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reward function that asks this one only about the rollouts that aren't lost."""

    def for_the_rest(batch: dict[str, Any]) -> tuple[dict[str, Any] | None, Callable[[Any], Any]]:
        ours = [env if issubclass(type(env), _Environment) else None for env in batch.get("environments") or ()]
        for env in filter(None, ours):
            _raise_problem(env)
        if all(kept := [env is None or not env._isolate_rollout.lost for env in ours]):
            return batch, lambda rewards: rewards

        def widened(values: Any) -> list[Any]:
            each = iter(values)
            return [next(each) if is_kept else None for is_kept in kept]

        rest = {
            name: list(itertools.compress(value, kept))
            if isinstance(value, list) and len(value) == len(kept)
            else value
            for name, value in batch.items()
        }
        if "log_extra" in batch:
            rest["log_extra"] = lambda column, values: batch["log_extra"](column, widened(values))
        return rest if any(kept) else None, widened

    def blocking(**batch: Any) -> Any:
        rest, widened = for_the_rest(batch)
        return widened([] if rest is None else function(**rest))

    async def awaitable(**batch: Any) -> Any:
        rest, widened = for_the_rest(batch)
        return widened([] if rest is None else await function(**rest))

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    spared: Any = awaitable if is_async else blocking
    spared._isolate_spared = True
    return spared  # type: ignore[no-any-return]


def _depth_below_the_trainer(frame: types.FrameType) -> int | None:
    """Return 0 for the trainer's own code, and more for a function that it has called and that has no way to await."""
    if frame.f_code.co_flags & inspect.CO_COROUTINE:
        return 0 if _is_trls(frame) else None
    caller: types.FrameType | None = frame
    depth = 0
    while caller is not None and not _is_trls(caller):
        depth += caller.f_globals.get("__name__") != "inspect"
        caller = caller.f_back
    return None if caller is None else depth


def _is_trls(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trl.")


def _for_a_loop(forward: Callable[..., Any], env: _Environment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raise as a plain error what would stop the trainer's event loop, or what asyncio can't pass on."""
    try:
        return forward(env, args, kwargs)
    except BaseException as error:  # this isn't the main thread, so it is the environment's and not a Ctrl-C
        if isinstance(error, Exception) and not isinstance(error, StopIteration | concurrent.futures.CancelledError):
            raise
        raise RuntimeError(str(error) or type(error).__name__) from error
