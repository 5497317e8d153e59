"""What a client may open and reach. A local client may do anything that its user can."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from isolate._broker.seats import Peer
from isolate._files.settings import NamedSpec, Settings
from isolate._spec import RESET_TIMEOUT, STEP_TIMEOUT
from isolate._wire import places
from isolate._wire.codec import Codec, is_plain
from isolate._wire.protocol import AnyCall, Get, Invoke, Locate, Recipe, Reset, Rollover, Set, Traits
from isolate.errors import NotAllowed

# What our own faces need. An adapter's services, whose names start with @, are made to be called.
_FACES_GET = ("@*", "state.*", "env_id", "observation_space", "action_space", "metadata", "render_mode")
_FACES_SET = ("state.error_allowance",)
_FACES_CALL = ("@*", "render")


class Access:
    def __init__(self, settings: Settings, path: list[str], run_folder: str) -> None:
        self._settings = settings
        self._path = path
        self._cwd = os.getcwd()
        self._callables = Path(run_folder, "callables")
        self.named = {name: self._named(name, spec) for name, spec in settings.specs.items()}
        self._reach = {
            Get: ("get", (*_FACES_GET, *settings.allow_get)),
            Set: ("set", (*_FACES_SET, *settings.allow_set)),
            Invoke: ("call", (*_FACES_CALL, *settings.allow_call)),
        }

    def admit(self, recipe: Recipe, peer: Peer) -> Recipe:
        """Return the recipe as it will be run, or refuse it."""
        if recipe.target in self.named and recipe.factory is None:
            if replace(recipe, path=None, cwd=None) != Recipe(recipe.target):
                raise NotAllowed(f"The operator has fixed the spec {recipe.target!r}: open it by name alone.")
            return self.named[recipe.target]
        if not peer.local and not all(is_plain(value) for value in recipe.kwargs.values()):
            raise NotAllowed("Constructor arguments that come over TCP must be plain data.")
        if peer.guest:
            return self._placed(self._limited(recipe))
        if not peer.local and recipe.factory is not None:
            recipe = replace(recipe, factory=self._deposited(recipe.factory))
        if not peer.local and recipe.path is not None:  # a driver on another node: ours come after its own
            ours = places.module_path(self._path, foreign=recipe.python is not None)
            recipe = replace(recipe, path=tuple(dict.fromkeys([*recipe.path, *ours])))
        return self._placed(replace(recipe, alias=None))

    def readmit(self, recipe: Recipe, context: Recipe | None, peer: Peer) -> Recipe:
        """Return a journal's recipe as it will be run, or refuse it."""
        if peer.guest and recipe.alias not in self.named:
            self._check_target(recipe.target)
        if context is None or context.path is None or peer.guest:
            return places.relocated(recipe, self._path, self._cwd)
        return places.relocated(recipe, context.path, context.cwd or self._cwd)

    def shown(self, recipe: Recipe, peer: Peer) -> Recipe:
        """Return what a client that attaches is to send when it resets."""
        if recipe.alias is not None:
            return Recipe(recipe.alias)
        return replace(recipe, path=None, cwd=None) if peer.guest else recipe

    def check_call(self, call: AnyCall, traits: Traits, episode_id: str | None) -> None:
        """Refuse a guest's call if it reaches too far, or would run for longer than the operator allows."""
        if isinstance(call, Reset | Rollover):
            limit = max(traits.reset_timeout or 0, self._settings.reset_timeout)
        else:
            limit = max(traits.step_timeout or 0, self._settings.step_timeout)
        if not isinstance(call, Locate) and (call.timeout is None or call.timeout > limit):
            raise NotAllowed(f"The operator's limit for this call is {limit:g} s. Ask for no more than that.")
        if isinstance(call, Reset) and call.episode_id != episode_id:
            raise NotAllowed("A reset must name the episode that the session has begun.")
        if isinstance(call, Get | Set | Invoke):
            verb, patterns = self._reach[type(call)]
            if any(name.lstrip("@").startswith("_") for name in call.path.split(".")):
                raise NotAllowed(f"A TCP client can't {verb} {call.path!r}: a name starts with an underscore.")
            if not _matches(call.path, patterns):
                raise NotAllowed(f"A TCP client can't {verb} {call.path!r}. The operator may add it to allow_{verb}.")

    def _limited(self, recipe: Recipe) -> Recipe:
        """Hold a guest's recipe to the operator's rules."""
        settings = self._settings
        for field in ("factory", "python", "environ", "path", "cwd", "alias", "control"):
            if getattr(recipe, field) not in (None, {}):
                what = "a callable" if field == "factory" else f"`{field}`"
                raise NotAllowed(f"A TCP client can't send {what}. The operator may name a spec that has it.")
        self._check_target(recipe.target)
        for name in recipe.kwargs:
            if name.startswith("_") or not _matches(name, settings.allow_kwargs):
                raise NotAllowed(f"A TCP client can't pass {name!r}. The operator may add it to allow_kwargs.")
        if recipe.prebuild and settings.memory_limit is not None:
            raise NotAllowed("prebuild=True would build outside the operator's memory_limit. Ask for a named spec.")
        limits = {}
        for field, default in (
            ("step_timeout", STEP_TIMEOUT),
            ("reset_timeout", RESET_TIMEOUT),
            ("memory_limit", None),
        ):
            asked, limit = getattr(recipe, field), getattr(settings, field)
            if limit is not None and (asked is None or asked > limit):
                if asked != default:
                    raise NotAllowed(f"The operator's {field} is {limit:g}. Ask for no more than that.")
                limits[field] = limit
        return replace(recipe, **limits)

    def _check_target(self, target: str) -> None:
        patterns = self._settings.allow
        if target.startswith("gym:") and target.count(":") > 1:
            # This form imports the module that it names, so `gym:*` mustn't stand for it.
            patterns = [pattern for pattern in patterns if pattern == "*" or pattern.count(":") > 1]
        if target.startswith(("python:", "openenv:")) and re.search(r"\.|^_", target.split(":", 2)[-1]):
            # A wildcard stands for a module's own public names, not for all that they lead to.
            patterns = [pattern for pattern in patterns if pattern in ("*", target)]
        if not _matches(target, patterns):
            offered = ", ".join([*self._settings.allow, *self.named]) or "nothing yet"
            raise NotAllowed(f"This broker doesn't offer {target!r} over TCP (see its --allow). It offers {offered}.")

    def _placed(self, recipe: Recipe) -> Recipe:
        if recipe.path is not None:
            return recipe
        return replace(recipe, path=places.module_path(self._path, foreign=recipe.python is not None), cwd=self._cwd)

    def _named(self, name: str, spec: NamedSpec) -> Recipe:
        encode, settings = Codec(local=True).encode, self._settings
        recipe = Recipe(
            spec.target,
            {key: bytes(encode(value, key)) for key, value in spec.kwargs.items()},
            environ=spec.environ,
            python=spec.python,
            step_timeout=spec.step_timeout or settings.step_timeout,
            reset_timeout=spec.reset_timeout or settings.reset_timeout,
            memory_limit=spec.memory_limit or settings.memory_limit,
            prebuild=spec.prebuild,
            reuse_worker=spec.reuse_worker,
            replayable=spec.replayable,
            alias=name,
        )
        return self._placed(recipe)

    def _deposited(self, name: bytes) -> bytes:
        """On a Ray node a callable comes by way of Ray, and the message has only its digest."""
        if not re.fullmatch(b"[0-9a-f]{64}", name) or not (self._callables / name.decode()).exists():
            raise NotAllowed("A callable can't be sent over TCP. Name it as python:module:factory.")
        return (self._callables / name.decode()).read_bytes()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
