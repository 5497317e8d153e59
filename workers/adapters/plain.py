"""`python:module:factory` targets, and any object that no other adapter claims."""

from __future__ import annotations

import functools
import importlib
import reprlib
from collections.abc import Callable
from typing import Any

from isolate.errors import SpecError
from isolate.plugins import Adapter, Transition

from ..running.families import near


class PlainAdapter(Adapter):
    def __init__(self, env: object) -> None:
        if any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__):
            raise SpecError(
                f"{type(env).__name__} is a PettingZoo environment, whose reset and step speak for several agents. "
                "Give its factory to isolate.pettingzoo.env or parallel_env."
            )
        if missing := [name for name in ("reset", "step") if not callable(getattr(env, name, None))]:
            raise SpecError(
                f"The factory returned a {type(env).__name__}, which has no {' or '.join(missing)} method. An "
                "environment needs reset(seed=...) -> (obs, info) and step(action) -> (obs, reward, "
                "terminated, truncated, info). For a class of tools, use isolate.isolated."
            )
        super().__init__(env)

    def step(self, action: object) -> Transition:
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5 or isinstance(result[2], dict):
            raise TypeError(
                "step() must return (observation, reward, terminated, truncated, info), where the flags are "
                f"booleans, not {reprlib.repr(result)}"
            )
        return tuple(result)

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        return import_factory(name)


def import_factory(name: str) -> Callable[..., Any]:
    module_name, _, attribute = name.partition(":")
    if not module_name or not attribute or module_name.startswith(".") or "/" in module_name:
        raise SpecError(f"{name!r} doesn't name a factory: write it as package.module:name.")
    module: Any = importlib.import_module(module_name)
    try:
        factory: Callable[..., Any] = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise SpecError(f"{module_name} has no {attribute!r}.{near(attribute, vars(module))}") from None
    return factory
