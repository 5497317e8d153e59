"""Finds the adapter for a target or an object, and the seed channels of imported simulators."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from isolate._protocol.failures import describe
from isolate._protocol.messages import EncodedSpec
from isolate._values import pickles
from isolate.errors import SpecError
from isolate.plugins import Adapter, Resource, SeedChannel, Transition

from ..seeding import generators
from ..simulators import nltk_data

# Ours are listed here too, for an interpreter in which isolate isn't installed.
_OWN: dict[str, dict[str, str]] = {
    "isolate.adapters": {
        "python": "workers.adapters.plain:PlainAdapter",
        "object": "workers.adapters.any_object:ObjectAdapter",
        "textarena": "workers.adapters.textarena:TextArenaAdapter",
        "gym": "workers.adapters.gym:GymAdapter",
        "openenv": "workers.adapters.openenv:OpenEnvAdapter",
        "pettingzoo": "workers.adapters.pettingzoo:PettingZooAdapter",
        "calls": "workers.adapters.any_object:CallsAdapter",
    },
    "isolate.seed_channels": {
        "nle": "workers.simulators.nethack:NetHackChannel",
        "mlagents_envs": "workers.simulators.unity:UnityChannel",
    },
    "isolate.resources": {},
}
_LIBRARY = {"gym": "gymnasium"}

_channels: list[SeedChannel] = []  # of the simulators that have been imported


def enter(spec: EncodedSpec) -> None:
    """Make this interpreter find modules as the spec's host does, and watch what it imports."""
    if spec.cwd is not None and os.path.isdir(spec.cwd):
        os.chdir(spec.cwd)
    sys.path[:] = dict.fromkeys([*(spec.path or ()), *sys.path])
    generators.adopt(spec.seeding)
    pickles.keeps_own_classes = generators.rules.keeps_own_classes
    if key := os.environ.pop("ISOLATE_AUTHKEY", None):  # of the host, whose `Manager` the arguments lead to
        importlib.import_module("multiprocessing").current_process().authkey = bytes.fromhex(key)
    hooks: dict[str, Callable[[], None]] = {"nltk": nltk_data.download_only_if_missing, "torch": generators.seed_torch}
    hooks["tqdm.std"] = _do_without_tqdms_lock
    for name, point in _points("isolate.seed_channels").items():
        hooks[name] = functools.partial(_open_channel, point)
    sys.meta_path.insert(0, _AfterImport(hooks))
    _points("isolate.adapters")
    _points("isolate.resources")


def name_of(spec: EncodedSpec) -> str:
    family = spec.target.partition(":")[0]
    return "python" if spec.factory is not None and family == "callable" else family


def of_target(spec: EncodedSpec) -> type[Adapter]:
    family = name_of(spec)
    points = _points("isolate.adapters")
    if family not in points or (spec.factory is None and ":" not in spec.target):
        known = ", ".join(f"{name}:" for name in sorted(points))
        raise SpecError(
            f"{spec.target!r} is not a target: it must start with one of {known} as in "
            f"'textarena:Wordle-v0'.{near(family, points)}"
        )
    try:
        adapter: type[Adapter] = _load(points[family])
    except Exception as error:
        extra = f" Install isolate's `{family}` extra." if family in ("gym", "openenv", "pettingzoo") else ""
        raise SpecError(f"{family}: targets can't run in {sys.executable}: {describe(error)}.{extra}") from error
    return adapter


def candidates() -> list[type[Adapter]]:
    """Return the adapters whose library is imported, and so may own an object that a callable built."""
    found = []
    for name, point in _points("isolate.adapters").items():
        package = point.module.partition(".")[0]
        if _LIBRARY.get(name, name) in sys.modules or (package != "workers" and package in sys.modules):
            found.append(_load(point))
    return found


def channels_of(env: object) -> list[SeedChannel]:
    return [channel for channel in _channels if channel.applies(env)]


def forkable(env: object) -> bool:
    return all(channel.forkable for channel in channels_of(env))


def resources() -> list[type[Resource]]:
    return list(map(_load, _points("isolate.resources").values()))


def reset(
    adapter: Adapter, seed: int | None, native_seed: int | None, episode_id: str, kwargs: dict[str, Any]
) -> Transition:
    """Reset an environment, with `native_seed` for its simulator's own channel, if it has one."""
    if native_seed is None or not (channels := channels_of(adapter.env)):
        return adapter.reset(seed, episode_id, kwargs)
    for channel in channels:
        channel.seed(adapter.env, native_seed)
    first = adapter.reset(seed, episode_id, kwargs)
    for channel in channels:
        channel.after_reset(adapter.env, native_seed)
    return first


def near(name: str, known: Iterable[str]) -> str:
    by_case = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name.lower(), by_case, n=3)
    return f" Did you mean {' or '.join(repr(by_case[match]) for match in matches)}?" if matches else ""


@functools.cache
def _points(group: str) -> dict[str, EntryPoint]:
    """Other packages' entry points come first, so that their subclasses are asked before ours."""
    points = {point.name: point for point in entry_points(group=group)}
    for name, value in _OWN[group].items():
        points.setdefault(name, EntryPoint(name, value, group))
    return points


@functools.cache
def _load(point: EntryPoint) -> Any:
    if point.value in _OWN[point.group].values():
        return getattr(importlib.import_module("." + point.module.removeprefix("workers"), __package__), point.attr)
    return point.load()


def _open_channel(point: EntryPoint) -> None:
    channel = _load(point)()
    channel.prepare()
    _channels.append(channel)


def _do_without_tqdms_lock() -> None:
    """Forks would share tqdm's lock between processes, and on Python 3.14 that lock also starts a helper process."""
    sys.modules["tqdm.std"].TqdmDefaultWriteLock.mp_lock = None


class _AfterImport(importlib.abc.MetaPathFinder):
    """Runs a hook when a module has been imported, even by a callable halfway through building."""

    def __init__(self, hooks: dict[str, Callable[[], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        hook = self._hooks.pop(name, None)
        if hook is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hook  # the caller may only be asking whether the module exists
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and name in self._hooks:
                    del self._hooks[name]
                    hook()

            loader.exec_module = execute_then_hook
        return spec
