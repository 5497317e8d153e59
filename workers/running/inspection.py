"""Two questions about an environment's own state: has a call changed it, and does it seed a generator itself?"""

from __future__ import annotations

import gc
import io
import logging
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any

from numpy.random import Generator, RandomState

from isolate._journal import digest
from isolate._values.generators import bits_of

from ..seeding import entropy
from . import modules

_DATA = (dict, list, set, tuple, str, bytes, int, float, type(None))


def state_of(env: Any) -> int | None:
    """Return a digest of the object, and of the data in its classes and their modules. None if it can't be read."""

    class Reader(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if value is tuple:
                return NotImplemented
            if isinstance(value, type):
                spaces: list[Any] = [vars(kind) for kind in value.__mro__ if modules.is_users_own(kind.__module__)]
                spaces += _globals_of(spaces)
                data = [(name, item) for space in spaces for name, item in space.items() if _is_data(name, item)]
                return tuple, ((id(value),),), data
            if isinstance(value, types.ModuleType | logging.Logger):
                return tuple, ((id(value),),)
            if isinstance(value, types.FunctionType):
                held = gc.get_referents(*value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
                return tuple, ((id(value.__code__),),), held
            if isinstance(value, types.BuiltinFunctionType):
                return tuple, ((value.__qualname__,),), value.__self__
            kind: Any = type(value)
            if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):  # so C keeps none of its state
                return tuple, ((kind,),), object.__getstate__(value)  # its own may leave things out
            return NotImplemented

    try:
        Reader(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(env)
    except Exception:
        return None
    return digest(buffer.getbuffer())


def own_generators(env: Any) -> tuple[str, bytes] | None:
    """Return the name of a generator that the environment has seeded itself, and the states of all that it has."""
    found: dict[str, tuple[Any, bytes]] = {}
    for name, value in _attributes(env):
        if isinstance(value, Generator | RandomState):
            found[name] = (bits := bits_of(value)), pickle.dumps(bits.state)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            found[name] = value, pickle.dumps(value.getstate())
    name = next((name for name, (generator, _) in found.items() if not entropy.is_ours(generator)), "")
    return (name, b"".join(state for _, state in found.values())) if name else None


def _attributes(env: Any) -> Iterator[tuple[str, Any]]:
    """Yield those of the innermost layer, of its parts, of its class and of that one's module."""
    for _ in range(64):
        if (inner := getattr(env, "__dict__", {}).get("env")) is None:
            break
        env = inner
    held = getattr(env, "__dict__", {}).items()
    parts = [value for name, value in held if not (name.endswith("_space") or isinstance(value, types.ModuleType))]
    spaces = [getattr(owner, "__dict__", {}) for owner in (env, *parts, type(env))]
    for space in spaces + _globals_of(spaces[-1:]):
        yield from list(space.items())


def _globals_of(classes: list[Any]) -> list[dict[str, Any]]:
    """Return the globals of the first method, if there is one. A script's class brings its own, and has no module."""
    return [each.__globals__ for space in classes for each in space.values() if type(each) is types.FunctionType][:1]


def _is_data(name: str, value: Any) -> bool:
    return isinstance(value, _DATA) and not name.startswith("__")
