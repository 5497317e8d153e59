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
from isolate._protocol.failures import describe
from isolate._protocol.messages import Recipe
from isolate._values.codec import Codec, is_plain
from isolate._values.pickles import load_factory
from isolate.errors import SpecError
from isolate.plugins import Adapter

from . import entropy, families, own_forks, seeding
from .clock import Clock
from .renewal import ModuleState, Snapshot


class Builder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.name = recipe.target.partition(":")[2]
        self.versions: dict[str, str] = {}
        self.import_drew = False
        self.slow_because: str | None = None  # the reason why no template has imported it
        self.clock = None if recipe.clock is None else Clock(recipe.clock)
        #: An instance that will do for any seed.
        self.prebuilt: Adapter | None = None
        self._factory: Callable[..., Any] | None = None
        self._snapshot: Snapshot | None = None
        self._modules: ModuleState | None = None
        if recipe.seed_entropy:
            entropy.take_over_urandom()

    def adopt(self, recipe: Recipe) -> None:
        """Go on with a recipe of the same target. Its arguments, and the numbers in its callable, may differ."""
        if recipe.factory != self.recipe.factory:
            self._factory = None
        self.recipe = recipe

    @functools.cached_property
    def family(self) -> type[Adapter]:
        return families.of_target(self.recipe)

    @property
    def vouched_for(self) -> bool:
        """Is renewal on the user's word alone?"""
        return self._modules is None

    @property
    def renewable(self) -> bool:
        wanted = self._may_renew() and (self.recipe.renew or not self.vouched_for)
        return wanted and (self._snapshot is not None or self.prebuilt is None)

    def load(self) -> Callable[..., Any]:
        """Import what the environment needs, once, and return the function that builds it."""
        if self._factory is None:
            importlib.invalidate_caches()
            family = self.family
            seeding.seed_all(self.recipe.baseline or 0, "import")
            before = seeding.states()[:2]
            with self._explained("imported"):
                pickled = self.recipe.factory
                self._factory = family.load(self.name) if pickled is None else load_factory(self._argument("", pickled))
                families.candidates()
            self.import_drew = seeding.states()[:2] != before
        return self._factory

    def prebuild(self) -> str | None:
        """Build the instance that every fork will use, or say why there can't be one."""
        adapter, drew = self._construct_under(0)
        if drew and not self.recipe.prebuild:
            return "draws random numbers in its constructor"
        if not forkable(adapter.env):
            return "has a simulator that forks can't share"
        self._keep(adapter, self._renewal_modules())
        if self._modules is not None:
            self._modules.gather_words()
        return None

    def build(self, seed: int) -> Adapter:
        """Return the worker's first instance."""
        if self.prebuilt is not None:
            if seeding.rules > 1:
                seeding.seed_all(seed, "build")
            return self.prebuilt
        self.load()
        if not (modules := self._renewal_modules()):
            seeding.seed_all(seed, "build")
            return self.construct()
        self._modules = ModuleState(modules)
        adapter, drew = self._construct_under(seed)
        if not drew and self.recipe.prebuild is None:
            self._keep(adapter, modules)
        return adapter

    def build_again(self, seed: int, *, reseeded: bool) -> Adapter | None:
        """Return an instance as a new process would have it, unless an episode has changed what can't be put back."""
        if self._modules is not None and not self._modules.restore():
            return None
        if self.clock is not None:
            self.clock.set(0)
        if not (reseeded and self._snapshot):  # or else the reset is about to do it
            seeding.seed_all(seed, "build")
        return self.construct() if self._snapshot is None else self.family(self._snapshot.copy())

    def construct(self) -> Adapter:
        """Build an instance with the generators as they are."""
        factory = self.load()
        with self._explained("built"):
            decode = Codec(local=True).decode
            kwargs = {name: decode(self._argument(name, data)) for name, data in self.recipe.kwargs.items()}
            args = [kwargs.pop(name) for name in list(kwargs) if name.startswith("*")]
            env = factory(*args, **kwargs)
            if families.name_of(self.recipe) == "python":
                return next((family for family in families.candidates() if family.accepts(env)), self.family)(env)
            return self.family(env)

    def _construct_under(self, seed: int) -> tuple[Adapter, bool]:
        """Also return whether it drew from any generator."""
        self.load()
        seeding.seed_all(seed, "build")
        before = seeding.states()
        return self.construct(), seeding.states() != before

    def _keep(self, adapter: Adapter, modules: dict[str, bool]) -> None:
        self.prebuilt = adapter
        if modules:  # a copy of any other object may differ from it
            self._modules = ModuleState(modules)
            with contextlib.suppress(TypeError):
                self._snapshot = Snapshot(adapter.env, self._modules)

    def _may_renew(self) -> bool:
        recipe = self.recipe
        return recipe.renew is not False and not recipe.private_cwd and recipe.baseline is None and seeding.rules > 1

    def _renewal_modules(self) -> dict[str, bool]:
        """Return the modules whose state an episode may change, if renewal is known to equal a new process.

        This walks `sys.modules`, which has a worker copy megabytes of its template, so a prebuilt one never asks.
        """
        known = getattr(self.family, "_renewal_modules", None)
        modules = known(self.name) if known and self.recipe.factory is None and self._may_renew() else {}
        plain = modules and all(is_plain(self._argument(*each)) for each in self.recipe.kwargs.items())
        return modules if plain else {}

    def _argument(self, name: str, data: bytes) -> bytes:
        if name not in self.recipe.stored:
            return data
        try:
            return self.recipe.file_of(name).read_bytes()
        except OSError as error:
            raise SpecError(f"A large argument of {self.recipe.target} can't be read: {error}.") from None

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
            own_forks.end_here(error)
            advice = ""
            if isinstance(error, ModuleNotFoundError):
                advice = f". Check the name, or install it for {sys.executable}."
            raise SpecError(f"{self.recipe.target} can't be {verb}: {describe(error)}{advice}") from error
        own_forks.end_here()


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
