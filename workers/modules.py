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
from collections.abc import Iterable
from typing import Any

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = sysconfig.get_path("stdlib")
_MOST_LOOKED_AT = 500_000


def users_own() -> list[types.ModuleType]:
    """Return the modules that someone may be editing: neither Python's, nor installed, nor ours."""
    return [module for name, module in list(sys.modules.items()) if name != "__main__" and is_users_own(name)]


def is_users_own(name: str) -> bool:
    if type(module := sys.modules.get(name)) is not types.ModuleType or name.partition(".")[0] in (
        "isolate",
        __package__,
    ):
        return False
    path = vars(module).get("__file__")
    return name == "__main__" or (isinstance(path, str) and not (_INSTALLED.search(path) or path.startswith(_STANDARD)))


def stamps(also: str | None) -> dict[str, tuple[int, int]]:
    """Return the time and size of each such module's file, and of the module named `also`."""
    found = {}
    for module in (*users_own(), sys.modules.get(also or "")):
        with contextlib.suppress(OSError, AttributeError, TypeError):
            status = os.stat(path := str(module.__file__))  # type: ignore[union-attr]
            found[path] = status.st_mtime_ns, status.st_size
    return found


def remembers(folders: Iterable[str], env: Any) -> bool:
    """Does the environment, or a module of the user's, hold a path in one of these folders?"""
    inside = re.compile("|".join(f"{re.escape(folder)}(?![\\w.])" for folder in folders))
    modules = users_own()
    names = {"__main__", *(module.__name__ for module in modules)}
    pending: list[Any] = [
        env,
        *(value for module in modules for name, value in vars(module).items() if name[:2] != "__"),
    ]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_LOOKED_AT:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if issubclass(kind := type(item), str | pathlib.PurePath):
            if inside.search(str(item)):
                return True
        elif kind is types.FunctionType:
            pending += item.__closure__, item.__defaults__
        elif not issubclass(kind, type | types.ModuleType | types.FrameType) or (
            issubclass(kind, type) and item.__module__ in names
        ):
            pending += gc.get_referents(item)
    return False


def replace_everywhere(original: Any, stand_in: Any) -> None:
    """Replace a function in every module that holds it, as `from os import urandom` does. Ours keep the real one."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{__package__}."):
            namespace = getattr(module, "__dict__", {})
            for key in [key for key, value in namespace.items() if value is original]:
                namespace[key] = stand_in
