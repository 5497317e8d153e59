"""Turns a spec into an environment, as the promise says: imports under seed 0, builds under the seed."""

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
from isolate._protocol.messages import SEEDING, EncodedSpec
from isolate._system import errands
from isolate._values import class_data
from isolate._values.codec import Codec, is_plain
from isolate._values.pickles import load_factory
from isolate.errors import SpecError
from isolate.plugins import Adapter

from ..confining import sandbox
from ..interpreter import own_forks
from ..seeding import entropy, external, generators, sqlite
from ..seeding.clock import Clock
from . import families
from .blueprint import Blueprint, ModuleState


class Builder:
    def __init__(self, spec: EncodedSpec) -> None:
        self.spec = spec
        self.name = spec.target.partition(":")[2]
        self.versions: dict[str, str] = {}
        self.import_drew = False
        #: Did the constructor of this worker's first instance draw random numbers?
        self.drew = False
        self.slow_because: str | None = None  # the reason why no template has imported it
        self.clock = None if spec.clock is None else Clock(spec.clock)
        #: An instance that will do for any seed.
        self.prebuilt: Adapter | None = None
        self._factory: Callable[..., Any] | None = None
        self._blueprint: Blueprint | None = None
        self._modules: ModuleState | None = None
        if spec.seed_entropy:
            entropy.take_over_urandom()
        if generators.rules.pins_real_tools and (spec.seed_entropy or spec.clock):
            sqlite.take_over(random=spec.seed_entropy, clock=spec.clock is not None)

    def adopt(self, spec: EncodedSpec) -> None:
        """Go on with a spec of the same target. Its arguments, and the values in its callable, may differ."""
        if spec.factory != self.spec.factory:
            self._factory = None
        self.spec = spec

    @functools.cached_property
    def family(self) -> type[Adapter]:
        return families.of_target(self.spec)

    @property
    def renewal_unverified(self) -> bool:
        """Is renewal on the user's word alone?"""
        return self._modules is None

    @property
    def is_known_to_renew(self) -> bool:
        """Then it is one of a library's games, which keep to their memory."""
        return self.prebuilt is not None and self._modules is not None

    @property
    def renewable(self) -> bool:
        wanted = self._may_renew() and (self.spec.renew or not self.renewal_unverified)
        return wanted and (self._blueprint is not None or self.prebuilt is None)

    def load(self) -> Callable[..., Any]:
        """Import what the environment needs, once, and return the function that builds it."""
        if self._factory is None:
            importlib.invalidate_caches()
            family = self.family
            generators.seed_all(self.spec.baseline or 0, "import")
            before = generators.states()[:2]
            with self._explained("imported"):
                pickled = self.spec.factory
                self._factory = family.load(self.name) if pickled is None else load_factory(self._argument("", pickled))
                families.candidates()
                external.take_over(self.spec.external)
            self.import_drew = generators.states()[:2] != before
        return self._factory

    def prebuild(self) -> str | None:
        """Build the instance that every fork will use, or say why there can't be one."""
        adapter, drew = self._construct_under(0)
        if drew and not self.spec.prebuild:
            return "draws random numbers in its constructor"
        if not families.forkable(adapter.env):
            return "has a simulator that forks can't share"
        self._keep(adapter, self._renewal_modules())
        if self._modules is not None:
            self._modules.gather_words()
        return None

    def build(self, seed: int) -> Adapter:
        """Return the worker's first instance."""
        if self.clock is not None:
            self.clock.set(0)
        if self.prebuilt is not None:
            if generators.rules.seeds_prebuilt_again:
                generators.seed_all(seed, "build")
            return self.prebuilt
        self.load()
        if modules := self._renewal_modules():
            self._modules = ModuleState(modules)
        adapter, self.drew = self._construct_under(seed)
        if modules and not self.drew and self.spec.prebuild is None:
            self._keep(adapter, modules)
        return adapter

    def build_again(self, seed: int, *, reseeded: bool) -> Adapter | None:
        """Return an instance as a new process would have it, unless an episode has changed what can't be put back."""
        if self._modules is not None and not self._modules.restore():
            return None
        if self.clock is not None:
            self.clock.set(0)
        if self.spec.factory is not None:  # or each episode would get the arguments that the last has changed
            self._factory = None
            self.load()
        if not (reseeded and self._blueprint):  # or else the reset is about to do it
            generators.seed_all(seed, "build")
        return self.construct() if self._blueprint is None else self.family(self._blueprint.copy())

    def construct(self) -> Adapter:
        """Build an instance with the generators as they are."""
        factory = self.load()
        with external.call("built"), self._explained("built"):
            decode = Codec(local=True).decode
            kwargs = {name: decode(self._argument(name, data)) for name, data in self.spec.kwargs.items()}
            args = [kwargs.pop(name) for name in list(kwargs) if name.startswith("*")]
            if data := kwargs.pop(class_data.ARGUMENT, None):
                class_data.adopt(factory, data, may_differ=self.import_drew or bool(self.spec.environ))
            env = factory(*args, **kwargs)
            if families.name_of(self.spec) == "python":
                return next((family for family in families.candidates() if family.accepts(env)), self.family)(env)
            return self.family(env)

    def _construct_under(self, seed: int) -> tuple[Adapter, bool]:
        """Also return whether it drew from any generator."""
        self.load()
        generators.seed_all(seed, "build")
        before = generators.states()
        return self.construct(), generators.states() != before

    def _keep(self, adapter: Adapter, modules: dict[str, bool]) -> None:
        self.prebuilt = adapter
        if modules:  # a copy of any other object may differ from it
            self._modules = ModuleState(modules)
            with contextlib.suppress(TypeError):
                self._blueprint = Blueprint(adapter.env, self._modules)

    def _may_renew(self) -> bool:
        spec = self.spec
        has_own_files = spec.private_cwd or spec.sandbox
        return spec.renew is not False and not has_own_files and spec.baseline is None and spec.seeding == SEEDING

    def _renewal_modules(self) -> dict[str, bool]:
        """Return the modules whose state an episode may change, if renewal is known to equal a new process.

        This walks `sys.modules`, which has a worker copy megabytes of its template, so a prebuilt one never asks.
        """
        modules = self.family.renewal_modules(self.name) if self.spec.factory is None and self._may_renew() else {}
        plain = modules and all(is_plain(self._argument(*each)) for each in self.spec.kwargs.items())
        return modules if plain else {}

    def _argument(self, name: str, data: bytes) -> bytes:
        if name not in self.spec.stored:
            return data
        try:
            with open(errands.run("open", str(self.spec.file_of(name)), os.O_RDONLY), "rb") as file:
                return file.read()
        except OSError as error:
            raise SpecError(f"A large argument of {self.spec.target} can't be read: {error}.") from None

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
            advice = sandbox.cure_for(error)
            if isinstance(error, ModuleNotFoundError):
                advice = f". Check the name, or install it for {sys.executable}."
            raise SpecError(f"{self.spec.target} can't be {verb}: {describe(error)}{advice}") from error
        own_forks.end_here()


def _imported(distribution: str, metadata: str) -> bool:
    if distribution.lower() in sys.modules:
        return True
    try:
        with open(os.path.join(metadata, "top_level.txt")) as file:
            return any(name in sys.modules for name in file.read().split())
    except OSError:
        return False
