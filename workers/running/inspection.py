"""Questions about an environment: has a call changed it, would a read run its code, has it its own generators?"""

from __future__ import annotations

import dis
import gc
import io
import itertools
import logging
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any

from numpy.random import Generator, RandomState

from isolate._journal import digest
from isolate._values.pickles import bits_of, by_name

from ..interpreter import modules
from ..seeding import entropy

_GENERATORS = Generator, RandomState, random.Random
_SEEDERS = "seed", "setstate", "set_state"
_MOST_ITEMS = 256  # of a container that is searched for generators
_ONLY_PASS_ON = ("gymnasium.core", "gymnasium.wrappers", "pettingzoo.utils", "textarena.core", "builtins", "numpy")
_NOT_COMPUTED = (
    *(types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.ClassMethodDescriptorType),
)
_DATA = (dict, list, set, tuple, str, bytes, int, float, type(None))


def state_of(env: object) -> int | None:
    """Return a digest of the object, and of the data in its classes and their modules. None if it can't be read."""

    class Reader(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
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
                return tuple, ((kind,),), object.__getstate__(value)  # the class's own method may leave things out
            return NotImplemented

    try:
        Reader(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(env)
    except Exception:
        return None
    return digest(buffer.getbuffer())


def computes(owner: object, name: str) -> bool:
    """Would reading this attribute run code, other than what a library's wrappers use to pass a read on?"""
    for kind in type(owner).__mro__:
        if name in vars(kind):
            member = vars(kind)[name]
            is_computed = hasattr(type(member), "__get__") and not isinstance(member, _NOT_COMPUTED)
            return is_computed and not kind.__module__.startswith(_ONLY_PASS_ON)
    if name in getattr(owner, "__dict__", ()):
        return False
    return any(
        "__getattr__" in vars(kind) and not kind.__module__.startswith(_ONLY_PASS_ON) for kind in type(owner).__mro__
    )


def layers_of(env: object) -> list[Any]:
    """Return its wrappers, outermost first, and what is inside them."""
    layers = [env]
    while len(layers) < 64 and (inner := getattr(layers[-1], "__dict__", {}).get("env")) is not None:
        layers.append(inner)
    return layers


class OwnGenerators:
    """The generators that a new environment has seeded itself, and that no episode's seed has reached so far."""

    def __init__(self, env: object) -> None:
        self._env = env
        self._found = {name: (value, state) for name, value, state in _own_generators(env)}
        for name in _seeded_by_methods(type(layers_of(env)[-1])) if self._found else ():
            self._found.pop(name, None)

    def __bool__(self) -> bool:
        return bool(self._found)

    def drawn_from(self) -> tuple[str, int] | None:
        """Return the name of one that is still in use and has moved, with a digest of where it has moved to."""
        for name, (generator, first) in list(self._found.items()):
            if (state := _state_of(generator)) != first:
                if any(value is generator for _, value in _attributes(self._env)):
                    return name, digest(state)
                del self._found[name]
        return None


def _seeded_by_methods(kind: type) -> Iterator[str]:
    """Yield each NAME of a `NAME.seed(...)` outside the constructor. Such a generator owes nothing to being rebuilt."""
    for base in kind.__mro__:
        for method, member in vars(base).items():
            if type(member) is types.FunctionType and method != "__init__":
                for first, second in itertools.pairwise(dis.get_instructions(member)):
                    if second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _SEEDERS:
                        yield first.argval


def _own_generators(env: object) -> Iterator[tuple[str, Any, bytes]]:
    for name, value in _attributes(env):
        if not isinstance(value, _GENERATORS) or isinstance(value, random.SystemRandom) or by_name(value):
            continue  # every seed reaches the global ones
        if not entropy.is_ours(value if isinstance(value, random.Random) else bits_of(value)):
            yield name, value, _state_of(value)


def _state_of(generator: Any) -> bytes:
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else bits_of(generator).state)


def _attributes(env: object) -> Iterator[tuple[str, Any]]:
    """Yield those of the innermost layer, its parts, its class and that one's module, and the generators in them."""
    env = layers_of(env)[-1]
    held = getattr(env, "__dict__", {}).items()
    parts = [value for name, value in held if not (name.endswith("_space") or isinstance(value, types.ModuleType))]
    spaces = [getattr(owner, "__dict__", {}) for owner in (env, *parts, type(env))]
    for space in spaces + _globals_of(spaces[-1:]):
        for name, value in list(space.items()):
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS and not name.startswith("__"):
                items = value.items() if type(value) is dict else enumerate(value)
                yield from ((f"{name}[{key!r}]", item) for key, item in list(items) if isinstance(item, _GENERATORS))


def _globals_of(classes: list[Any]) -> list[dict[str, Any]]:
    """Return the globals of the first method, if there is one. A script's class brings its own, and has no module."""
    return [each.__globals__ for space in classes for each in space.values() if type(each) is types.FunctionType][:1]


def _is_data(name: str, value: object) -> bool:
    return isinstance(value, _DATA) and not name.startswith("__")
