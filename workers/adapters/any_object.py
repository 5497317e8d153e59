"""Any object, for `isolate.isolated`: it needs no `reset` and no `step`, and its methods may be async."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from isolate._protocol.messages import Form, Instance
from isolate._values import classes, results
from isolate._values.signatures import accepted, signature_of, takes
from isolate.plugins import Adapter, Transition

from ..running.one_task import OneTask
from .plain import import_factory

_NEVER_AWAITED = frozenset({str, int, float, bool, dict, list, tuple, type(None)})


class ObjectAdapter(Adapter):
    queries = ("class", "itself", "variables", "parameters", "tools")

    def __init__(self, env: Any) -> None:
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
            "tools": lambda: {
                "tools": _tools_of(self.env.__class__).schemas,
                "has_reward": hasattr(self.env, "get_reward"),
            },
            "tool": self._use_tool,
        }

    def _use_tool(self, name: str, given: Any) -> Any:
        """For a client that doesn't have the class, and so can't check a model's arguments itself."""
        args, kwargs = _tools_of(self.env.__class__).arguments(name, given)
        return getattr(self.env, name)(*args, **kwargs)

    def _class(self) -> type | str:
        """Its name also crosses TCP, where the client may know it."""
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
