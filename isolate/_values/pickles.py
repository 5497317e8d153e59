"""Pickles: of a callable that builds an environment, and of a value that can cross in no other way.

A class or function of the host's script can't be imported, so cloudpickle sends its code and the globals that it uses.
"""

from __future__ import annotations

import contextvars
import functools
import io
import pickle
import pkgutil
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import PCG64, PCG64DXSM, BitGenerator, Generator, Philox, RandomState

from isolate._values.classes import derives, dotted

#: Off under seeding rules 1, by which each value that came replaced the members of its class.
keeps_own_classes = True

NOTHING = object()
#: No pickle may hold this. It is the environment, while a result is being encoded that may stay behind instead.
stays: object = NOTHING

#: `dump` sets this when it meets an object of a `multiprocessing` manager.
met_a_manager = contextvars.ContextVar("met_a_manager", default=False)

_SCRIPTS = ("__main__", "__mp_main__")
_CACHED = type(functools.cache(int))
_from_values: weakref.WeakSet[type] = weakref.WeakSet()  # classes that first came here with one of their instances

#: The generators that a worker seeds by name. `from random import randint` gives a method of one of them.
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_WORDS = 624  # of a Mersenne Twister


def load_factory(data: bytes) -> Any:
    """Unpickle a host's callable, and give the classes that came with it the names that they have in its script."""
    factory = pickle.loads(data)
    for cls in _sent_by_value():
        if cls.__module__ in _SCRIPTS:
            vars(sys.modules["__main__"]).setdefault(cls.__name__, cls)
    return factory


def load(data: memoryview) -> Any:
    return _Unpickler(data).load()


class _Unpickler(pickle.Unpickler):
    """Leaves alone a class of the script's or the factory's, when that comes again with an instance.

    cloudpickle would give it the sender's attributes, and methods that use a copy of the sender's globals.
    """

    def __init__(self, data: memoryview) -> None:
        super().__init__(io.BytesIO(data))
        self._own = {cls for cls in _sent_by_value() if keeps_own_classes and cls not in _from_values}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_fill, self._own, found) if name == "_class_setstate" else found


def _fill(own: set[type], set_state: Callable[[type, Any], None], cls: type, state: object) -> None:
    if cls not in own:
        _from_values.add(cls)
        set_state(cls, state)


def dump(value: object, in_worker: bool = False, *, is_factory: bool = False) -> bytes:
    """The last resort. Unlike dill, cloudpickle can send a pydantic model that a script defines.

    What a factory holds stands for what a worker would get by importing it, and any other value is data.
    """
    import cloudpickle  # not at the top: an interpreter given as `Spec.python` may do without it

    if (script := sys.modules["__main__"]).__name__ == "__mp_main__":  # as a spawned process calls it
        cloudpickle.register_pickle_by_value(script)
    ids = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if part is stays:
                raise TypeError("it holds the environment")
            if not in_worker and (how := by_name(part) or (is_factory and made_again(part))):
                return how
            if derives(type(part), "multiprocessing.connection", "Connection"):  # pickle would send its number
                raise TypeError("a Pipe's end can only be inherited; use a Manager's queue")
            if derives(type(part), "multiprocessing.managers", "BaseProxy"):
                met_a_manager.set(True)
            if derives(type(part), "multiprocessing.shared_memory", "SharedMemory"):
                return _borrow_memory, (part.name,)
            if type(part) is functools.cached_property:  # before Python 3.12 it holds a lock
                return functools.cached_property, (part.func,), {"attrname": part.attrname}
            if type(part) is _CACHED and (part.__module__ in _SCRIPTS or "<" in part.__qualname__):
                return _cached, (part.__wrapped__, part.cache_parameters())  # pickle would send only its name
            # A class made inside a function would get a random id, and a replay's digest would differ.
            if in_worker and isinstance(part, type) and "<locals>" in part.__qualname__ and part not in ids:
                ids[part] = f"{dotted(part)}/{len(ids)}"
                cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[ids[part]] = part
            return super().reducer_override(part)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _sent_by_value() -> list[type]:
    """Return the classes that have come or gone with their code."""
    if (cloudpickle := sys.modules.get("cloudpickle.cloudpickle")) is None:
        return []
    with cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
        return list(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _borrow_memory(name: str) -> Any:
    """Attach to shared memory with no resource tracker, which would remove it when this process ends."""
    from multiprocessing import resource_tracker, shared_memory

    register, resource_tracker.register = resource_tracker.register, lambda name, rtype: None
    try:
        return shared_memory.SharedMemory(name)
    finally:
        resource_tracker.register = register


# How random generators leave the host, so that a worker's seed still reaches them.
#
# A pickle would copy each with its state. A class from a script would then draw the same numbers under every seed.


def by_name(value: object) -> Any:
    """Return a pickle's recipe for the other side's own global generator, if this is ours."""
    for module, name in _GLOBAL:
        if value is getattr(sys.modules.get(module), name, None):
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def made_again(value: object) -> Any:
    """Return a pickle's recipe for a new `Random`, if this is one with no seed. Nothing tells that of numpy's."""
    return (random.Random, ()) if type(value) is random.Random and _has_a_full_key(value) else None


def bits_of(generator: Generator | RandomState) -> BitGenerator:
    return generator.bit_generator if isinstance(generator, Generator) else generator._bit_generator


def keeps_its_stream(bits: BitGenerator) -> bool:
    """Has it not been given a state, as far as that can be told after draws?"""
    return not (names := _stream_of(bits)) or _is_as_seeded(bits, names)


def _stream_of(bits: BitGenerator) -> tuple[str, ...]:
    """Name the part of its state that drawing leaves alone, if it has one."""
    return ("inc",) if isinstance(bits, PCG64 | PCG64DXSM) else ("key",) if isinstance(bits, Philox) else ()


def _is_as_seeded(bits: Any, names: tuple[str, ...]) -> bool:
    now, first = bits.state["state"], type(bits)(bits.seed_seq).state["state"]
    return all(np.array_equal(now.get(name), first.get(name)) for name in names)


def _has_a_full_key(generator: random.Random) -> bool:
    """A seed's few words are mixed into the state again and again, where the system gives 624 different ones.

    Until the first draw, the two rounds of that mixing can be undone.
    """
    *words, position = generator.getstate()[1]
    if position != _WORDS or words[0] != 1 << 31:
        return False

    def mixed(earlier: Any, factor: int) -> Any:
        return (earlier ^ earlier >> 30) * np.uint32(factor)

    start: Any = RandomState(19650218).get_state()
    second = np.array(words, np.uint32)
    first = (second[3:] + np.arange(3, _WORDS, dtype=np.uint32)) ^ mixed(second[2:-1], 1566083941)
    key = first[1:] - (start[1][4:] ^ mixed(first[:-1], 1664525))
    return len(set(key.tolist())) > _WORDS - 24
