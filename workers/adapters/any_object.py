"""Any object, for `isolate.isolated`: it needs no `reset` and no `step`, and its methods may be async."""

from __future__ import annotations

import asyncio
import functools
import inspect
import selectors
import types
from collections.abc import Callable
from typing import Any

from isolate._protocol.messages import Instance
from isolate.plugins import Adapter, Transition

from .plain import import_factory


class ObjectAdapter(Adapter):
    needs_close = False  # a method of that name may be a tool, which is the caller's to call

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        return import_factory(name)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        """`kwargs` has the arguments of the object's own `reset`, if that is to be called."""
        result = self.attribute("reset")(*kwargs["args"], **kwargs["kwargs"]) if "args" in kwargs else None
        return result, 0.0, False, False, {}

    def attribute(self, name: str) -> Any:
        value = getattr(self.env, name)
        is_method = type(value) is types.MethodType or inspect.isroutine(value)
        return functools.partial(self._call, name, value) if is_method else value

    def own_files(self) -> list[int]:
        loop: Any = self.loop
        return [] if loop is None else [loop._ssock.fileno(), loop._csock.fileno()]

    def after_fork(self) -> None:
        """The loop wakes itself through a pair of sockets, which it mustn't share with its parent's."""
        loop: Any = self.loop
        if loop is not None:
            loop._close_self_pipe()
            loop._make_self_pipe()

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.isawaitable(result := method(*args, **kwargs)):
            self.loop = self.loop or asyncio.SelectorEventLoop(selectors.PollSelector())  # forks would share an epoll
            result = self.loop.run_until_complete(result)
        if result is self.env:
            return Instance.ITSELF
        return list(result) if name == "__iter__" else result
