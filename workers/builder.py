"""Turns a recipe into an environment, as the promise says: imports under seed 0, builds under the seed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import isolate
from isolate._wire.classes import load_factory
from isolate._wire.codec import Codec
from isolate._wire.failures import describe
from isolate._wire.protocol import Recipe
from isolate.errors import SpecError
from isolate.plugins import Adapter

from . import families, seeding


class Builder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.name = recipe.target.partition(":")[2]
        self.versions: dict[str, str] = {}
        self.import_drew = False
        self._factory: Callable[..., Any] | None = None
        self._prebuilt: Adapter | None = None

    @functools.cached_property
    def family(self) -> type[Adapter]:
        return families.of_target(self.recipe)

    def load(self) -> Callable[..., Any]:
        """Import what the environment needs, once, and return the function that builds it."""
        if self._factory is None:
            importlib.invalidate_caches()
            family = self.family
            seeding.seed_all(self.recipe.control or 0)
            before = seeding.states()
            with self._explained("imported"):
                pickled = self.recipe.factory
                self._factory = family.load(self.name) if pickled is None else load_factory(pickled)
                families.candidates()
            self.import_drew = seeding.states() != before
        return self._factory

    def wants_prebuild(self) -> bool:
        if self.recipe.control is not None:
            return False
        return self.family.prebuild if self.recipe.prebuild is None else self.recipe.prebuild

    def prebuild(self) -> str | None:
        """Build the instance that every fork will use, or say why there can't be one."""
        seeding.seed_all(0)
        before = seeding.states()
        adapter = self.construct()
        if seeding.states() != before and not self.recipe.prebuild:
            return "draws random numbers in its constructor"
        if not forkable(adapter.env):
            return "has a simulator that forks can't share"
        self._prebuilt = adapter
        return None

    def build(self, seed: int) -> Adapter:
        if self._prebuilt is not None:
            return self._prebuilt
        self.load()
        seeding.seed_all(seed)
        return self.construct()

    @property
    def prebuilt(self) -> bool:
        return self._prebuilt is not None

    def construct(self) -> Adapter:
        """Build an instance with the generators as they are."""
        factory = self.load()
        with self._explained("built"):
            decode = Codec(local=True).decode
            env = factory(**{name: decode(value) for name, value in self.recipe.kwargs.items()})
            if self.recipe.factory is None and not self.recipe.target.startswith("python:"):
                return self.family(env)
            for family in families.candidates():
                if family.accepts(env):
                    return family(env)
            return self.family(env)

    def note_versions(self) -> None:
        """Record the versions of the imported packages. Folder names tell, and are quick to read."""
        self.versions = {"python": platform.python_version(), "isolate-rl": isolate.__version__}
        for folder in filter(os.path.isdir, sys.path):
            with contextlib.suppress(OSError):
                for entry in os.listdir(folder):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    if entry.endswith(".dist-info") and _imported(name, os.path.join(folder, entry)):
                        self.versions.setdefault(name.lower().replace("_", "-"), version)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (SpecError, MemoryError):
            raise
        except Exception as error:
            advice = ""
            if isinstance(error, ModuleNotFoundError):
                advice = f". Check the name, or install it for {sys.executable}."
            raise SpecError(f"{self.recipe.target} can't be {verb}: {describe(error)}{advice}") from error


def forkable(env: Any) -> bool:
    return all(channel.forkable for channel in families.channels_of(env))


def _imported(distribution: str, metadata: str) -> bool:
    if distribution.lower() in sys.modules:
        return True
    try:
        with open(os.path.join(metadata, "top_level.txt")) as file:
            return any(name in sys.modules for name in file.read().split())
    except OSError:
        return False
