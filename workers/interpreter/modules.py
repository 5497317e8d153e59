"""Looks through the modules that are imported, and at what they and an environment hold."""

from __future__ import annotations

import contextlib
import gc
import os
import pathlib
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from isolate._system.worker_environ import stamp_of

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = sysconfig.get_path("stdlib")
_OURS = __name__.partition(".")[0]
_MOST_LOOKED_AT = 5_000_000
_NUMBERS = frozenset({int, float, bool, type(None)})

_sources: dict[str, tuple[int, int]] = {}


def users_own() -> list[types.ModuleType]:
    """Return the modules that someone may be editing: neither Python's, nor installed, nor ours."""
    return [module for name, module in list(sys.modules.items()) if name != "__main__" and is_users_own(name)]


def is_users_own(name: str) -> bool:
    if type(module := sys.modules.get(name)) is not types.ModuleType or name.partition(".")[0] in ("isolate", _OURS):
        return False
    path = vars(module).get("__file__")
    return name == "__main__" or (isinstance(path, str) and _may_be_edited(path))


def distrust_old_bytecode() -> None:
    """Python checks bytecode by its source's size and whole seconds, so it misses a quick edit of one digit."""
    read = SourceFileLoader.get_data

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        cached = str(path).endswith(".pyc") and _may_be_edited(loader.path)
        if cached and os.stat(path).st_mtime_ns <= os.stat(loader.path).st_mtime_ns:
            raise FileNotFoundError(path)  # so the source is compiled again
        return read(loader, path)

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign, assignment]


def stamps(also: str | None) -> dict[str, tuple[int, int]]:
    """Return the time and size of each such module's file, and of the module named `also`."""
    found = {}
    for module in (*users_own(), sys.modules.get(also or "")):
        with contextlib.suppress(AttributeError, TypeError):
            if stamp := stamp_of(path := str(module.__file__)):  # type: ignore[union-attr]
                found[path] = stamp
    return found


def note_sources(also: str | None) -> dict[str, tuple[int, int]]:
    """Return the `stamps`, and keep them for this template's workers."""
    found = stamps(also)
    for path, stamp in found.items():
        _sources.setdefault(path, stamp)
    return found


def sources_changed() -> bool:
    """Has a file been edited since this process, or its template, imported it?"""
    return any(stamp_of(path) != stamp for path, stamp in _sources.items())


def remembers(folder: str, env: object) -> str | None:
    """Say so, as a verb, if what a template has made, a module of the user's or a variable has a path in its folder."""
    inside = re.compile(f"{re.escape(folder)}(?![\\w.])")
    modules = users_own()
    names = {"__main__", *(module.__name__ for module in modules)}
    pending: list[Any] = [
        env,
        sys.path,
        *(value for module in modules for name, value in vars(module).items() if name[:2] != "__"),
    ]
    if any(inside.search(os.fsdecode(text)) for name, text in os.environb.items() if name not in (b"PWD", b"TMPDIR")):
        return "remembers"
    seen: set[int] = set()
    while pending:
        if (kind := type(item := pending.pop())) in _NUMBERS or id(item) in seen:
            continue
        if len(seen) == _MOST_LOOKED_AT:
            return "is too large to be searched for"
        seen.add(id(item))
        if issubclass(kind, str | bytes | pathlib.PurePath):
            if inside.search(os.fsdecode(item)):
                return "remembers"
        elif kind is dict:  # whose keys the collector leaves out if all are text
            pending += *item, *item.values()
        elif kind is types.FunctionType:
            pending += item.__closure__, item.__defaults__
        elif not issubclass(kind, type | types.ModuleType | types.FrameType) or (
            issubclass(kind, type) and item.__module__ in names
        ):
            pending += gc.get_referents(item)
    return None


def replace_everywhere(stand_ins: Mapping[Any, Any]) -> None:
    """Replace functions in every module that holds one, as `from os import urandom` does. Ours keep the real ones."""
    by_id = {id(original): stand_in for original, stand_in in stand_ins.items()}
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{_OURS}."):
            namespace = getattr(module, "__dict__", {})
            for key, value in list(namespace.items()):
                if id(value) in by_id:
                    namespace[key] = by_id[id(value)]


def keep_our_own(*shared: types.ModuleType) -> None:
    """Give our modules copies of these. A code grader sets `os.fork` and its like to None before it runs a solution."""
    copies = {id(module): types.ModuleType(module.__name__) for module in shared}
    for module in shared:
        vars(copies[id(module)]).update(vars(module))
    spaces = {id(vars(module)): vars(copies[id(module)]) for module in shared}
    for space in spaces.values():
        for name, value in space.items():
            if type(value) is types.FunctionType and id(value.__globals__) in spaces:
                space[name] = copy_of(value, spaces[id(value.__globals__)])
    ours = [module for name, module in sys.modules.items() if name.startswith(("isolate.", f"{_OURS}."))]
    for space in map(vars, (*ours, *copies.values())):
        space.update({name: copies[id(value)] for name, value in space.items() if id(value) in copies})
        space.setdefault("open", open)


def copy_of(function: types.FunctionType, space: dict[str, Any]) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, space, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _may_be_edited(path: str) -> bool:
    return not (_INSTALLED.search(path) or path.startswith(_STANDARD))
