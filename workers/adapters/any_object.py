"""Any object, for `isolate.isolated`: it needs no `reset` and no `step`, and its methods may be async."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import selectors
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from isolate._protocol.messages import Form, Instance
from isolate._values import classes, results
from isolate._values.signatures import accepted, signature_of, takes
from isolate.plugins import Adapter, Transition

from ..seeding import generators
from .plain import import_factory

_NEVER_AWAITED = frozenset({str, int, float, bool, dict, list, tuple, type(None)})


class ObjectAdapter(Adapter):
    queries = ("class", "itself", "variables", "parameters", "tools", "has_reward")

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self._task = OneTask()
        self._latest: Any = None  # of the functions that have been called

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        return import_factory(name)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        """`kwargs` has the arguments of the object's own `reset`, or of another `method`, if one is to be called."""
        result = None
        if "args" in kwargs:
            result = self.call(getattr(self.env, kwargs.get("method", "reset")), kwargs["args"], kwargs["kwargs"])
        elif "offered" in kwargs and callable(reset := getattr(self.env, "reset", None)):  # a rollout's seed
            result = self.call(reset, (), kwargs["task"] | accepted(reset, kwargs["offered"]))
        if "form" in kwargs:
            result = results.in_form(result, Form(*kwargs["form"]))
        return result, 0.0, False, False, {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._latest = function
        result = self._task.context.run(function, *args, **kwargs)
        if type(result) not in _NEVER_AWAITED and inspect.isawaitable(result):
            self.loop = self._task.loop
            result = self._task.run(result)
        return Instance.ITSELF if result is self.env else result

    def close(self) -> None:
        """Like any other method, the object's own `close` is for the caller to call."""

    def close_replaced(self) -> None:
        """But the caller knows of only one object, and so will never close this one."""
        close = getattr(self.env, "close", None) if hasattr(type(self.env), "close") else None
        try:
            if callable(close) and close != self._latest and takes(close):
                self.call(close, (), {})
        finally:
            self._task.close()

    def services(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "class": self._class,
            "itself": lambda: self.env,
            "variables": lambda: list(getattr(self.env, "__dict__", ())),
            "parameters": lambda: _parameters_of(self.env.__class__),
            "tools": lambda: _tools_of(self.env.__class__).schemas,
            "has_reward": self._has_reward,
            "tool": self._use_tool,
        }

    def _has_reward(self) -> bool:
        with contextlib.suppress(KeyError):  # of a `__getattr__` that looks in a table
            return hasattr(self.env, "get_reward")
        return False

    def _use_tool(self, name: str, given: object) -> Any:
        """For a client that doesn't have the class, and so can't check a model's arguments itself."""
        args, kwargs = _tools_of(self.env.__class__).arguments(name, given)
        return getattr(self.env, name)(*args, **kwargs)

    def _class(self) -> type | str:
        """Over TCP the class is sent by its name, which the client may know."""
        cls: type = type(self.env)
        return classes.name_of(cls) or cls


@functools.cache
def _tools_of(cls: type) -> Any:
    from isolate._values.tools import Tools  # pydantic takes a while to import

    return Tools(cls)


@functools.cache
def _parameters_of(cls: type) -> dict[str, list[str]]:
    """Name what each public method takes by position. A tool call in a chat has only named arguments."""
    found = {}
    for name, member in inspect.getmembers_static(cls):
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if inspect.isfunction(function) and not name.startswith("_"):
            names = [
                each.name for each in signature_of(function).parameters.values() if each.kind < each.VAR_POSITIONAL
            ]
            found[name] = names if isinstance(member, staticmethod) else names[1:]
    return found


class CallsAdapter(ObjectAdapter):
    """Any object as an environment whose steps are calls of its methods, so that `isolate check` can audit it."""

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        reset = getattr(self.env, "reset", None)
        first = self.call(reset, (), accepted(reset, {"seed": seed}) | kwargs) if callable(reset) else None
        return first, 0.0, False, False, {}

    def step(self, action: Any) -> Transition:
        """What a tool raises is for its model to see, and the episode goes on."""
        method = getattr(self.env, action["method"])
        try:
            result = self.call(method, action["args"], action["kwargs"])
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        return result, 0.0, False, False, {}

    def close(self) -> None:
        self.close_replaced()


# Awaits an environment's calls one after another in one task, as a program that used it directly would.


class OneTask:
    """Context variables and cancel scopes then last from call to call."""

    def __init__(self) -> None:
        #: The task's, for calls that aren't awaited.
        self.context = contextvars.copy_context()
        self._calls: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Any]]]
        self._task: asyncio.Task[None] | None = None

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(selectors.PollSelector())

    def run(self, awaitable: Awaitable[Any]) -> Any:
        if not generators.rules.awaits_in_one_task:
            return self.context.run(self.loop.run_until_complete, awaitable)
        if self._task is None:
            self._calls = asyncio.Queue()
            # With `create_task`, it would have one lane for `external`, where each call is to begin its own.
            self._task = asyncio.Task(self._serve(), loop=self.loop, context=self.context)
        self._calls.put_nowait((awaitable, outcome := self.loop.create_future()))
        result, error = self.loop.run_until_complete(outcome)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._task is not None:
            self._task._log_destroy_pending = False  # type: ignore[attr-defined]
            self.loop.close()

    async def _serve(self) -> None:
        while True:
            with contextlib.suppress(asyncio.CancelledError):  # between calls. A cancel scope asks again in the next
                awaitable, outcome = await self._calls.get()
                try:
                    outcome.set_result((await awaitable, None))
                except BaseException as error:
                    outcome.set_result((None, error))
                del awaitable, outcome
