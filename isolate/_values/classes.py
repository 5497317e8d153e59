"""How objects cross: by class name and state (enums, records, models, spaces). Any other crosses as a pickle."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import importlib
import sys
from typing import Any

import numpy as np

# A TCP peer may name a class from these packages, or from a module that is already imported. Importing
# any other module on its word would run code of its choice.
_LIBRARIES = frozenset({"fastmcp", "gymnasium", "mcp", "minihack", "nle", "numpy", "openenv", "textarena"})
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}


def dotted(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def short_name(cls: type) -> str:
    """A class that was pickled by value has lost the start of its qualified name, and still has this one."""
    return f"{cls.__module__}:{cls.__name__}"


def is_library(name: str) -> bool:
    module = name.partition(":")[0]
    return module.partition(".")[0] in _LIBRARIES and "__main__" not in module


@functools.lru_cache(maxsize=1024)
def name_of(cls: type, *, from_script: bool = False) -> str | None:
    """Return the name under which the other side will find `cls`. One in `__main__` needs `from_script`."""
    if "<" in cls.__qualname__:
        return None
    if cls.__module__ in ("__main__", "__mp_main__"):
        return dotted(cls) if from_script else None
    try:
        return dotted(cls) if find(dotted(cls), may_import=False) is cls else None
    except (ImportError, AttributeError):
        return None


def find(name: str, may_import: bool) -> Any:
    module, _, qualname = name.partition(":")
    if module not in sys.modules and not may_import:
        raise ImportError(f"import {module} first: no module is imported on the word of a TCP peer")
    if module == "__main__" and not hasattr(sys.modules[module], qualname.partition(".")[0]):
        raise ImportError(f"{qualname} is a class of another process's script. Define it in a module")
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    found = functools.reduce(getattr, qualname.split("."), found)
    if isinstance(found, type) and found.__module__.startswith("isolate._protocol") and dotted(found) != name:
        raise TypeError(f"{name} is another name for {dotted(found)}")  # a broker knows a reference by its name
    return found


def enum_member(name: str, label: str | None, value: object, may_import: bool) -> Any:
    """Return the member, or one of a look-alike enum where the class isn't installed."""
    try:
        cls = find(name, may_import)
    except (ImportError, AttributeError):
        base: Any = enum.IntEnum if type(value) is int else enum.Enum
        return next(iter(base(name.rpartition(":")[2], {label or "FLAGS": value})))
    if not isinstance(cls, enum.EnumType):
        raise TypeError(f"{name} is not an enum")
    members: Any = cls.__members__
    return members[label] if label in members else cls(value)


def take_apart(value: Any) -> Any:
    """Return the state of `value` as simpler values, or None if it isn't of a kind that we know."""
    cls = value.__class__
    if derives(cls, "pydantic", "BaseModel"):
        return value.__getstate__()
    if cls in (collections.OrderedDict, collections.Counter):
        return dict(value)
    if cls is collections.defaultdict:
        factory = value.default_factory
        return [factory.__name__, dict(value)] if factory in _DEFAULT_FACTORIES.values() else None
    if cls is collections.deque:
        return [list(value), value.maxlen]
    if cls is np.random.Generator:
        seeds = value.bit_generator.seed_seq  # which `spawn` draws on
        return [value.bit_generator.state, seeds.state if isinstance(seeds, np.random.SeedSequence) else {"entropy": 0}]
    if _is_named_tuple(cls):
        return list(value)
    return vars(value) if _is_record(cls) else None


def put_together(cls: Any, state: Any) -> Any:
    if not isinstance(cls, type):
        raise TypeError(f"{cls!r} is not a class")
    kind: Any = cls
    if derives(kind, "pydantic", "BaseModel"):
        model = kind.__new__(kind)
        model.__setstate__(state)
        return model
    if cls in (collections.OrderedDict, collections.Counter):
        return kind(state)
    if cls is collections.defaultdict:
        return kind(_DEFAULT_FACTORIES[state[0]], state[1])
    if cls is collections.deque:
        return kind(*state)
    if cls is np.random.Generator:
        bits = {bits.__name__: bits for bits in np.random.BitGenerator.__subclasses__()}
        stream, seeds = state
        generator = kind(bits[stream["bit_generator"]](np.random.SeedSequence(**seeds)))
        generator.bit_generator.state = stream
        return generator
    if _is_named_tuple(cls):
        return tuple.__new__(kind, state)
    if _is_record(kind):
        record = object.__new__(kind)
        vars(record).update(state)
        return record
    raise TypeError(f"a {dotted(cls)} doesn't cross by name")


def derives(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in cls.__mro__


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


@functools.lru_cache(maxsize=1024)
def _is_record(cls: type) -> bool:
    """Is all of an instance's state in its `__dict__`, with no code run as it comes and goes?"""
    if derives(cls, "gymnasium", "Space"):
        return True
    if not dataclasses.is_dataclass(cls) or hasattr(cls, "__del__") or hasattr(cls, "__setstate__"):
        return False
    return cls.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in cls.__mro__)
