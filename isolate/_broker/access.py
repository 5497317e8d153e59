"""What a client may open. A local client may do anything that its user can."""

from __future__ import annotations

import os
import re
from pathlib import Path

from msgspec.structs import asdict, replace

from isolate._broker.reach import Reach, matches
from isolate._broker.session_table import Peer, SessionEntry
from isolate._broker.store import Store
from isolate._files.settings import NamedSandbox, NamedSpec, Settings
from isolate._protocol.messages import SEEDING, Confinement, EncodedSpec
from isolate._spec import CLOSE_TIMEOUT, RESET_TIMEOUT, STEP_TIMEOUT, Sandbox, Spec
from isolate._system import worker_environ
from isolate._values.codec import is_plain
from isolate._values.specs import encode_spec, without_large
from isolate.errors import ConfigError, NotAllowed, SpecError

_BY_IMPORT = ("python:", "openenv:", "object:", "pettingzoo:", "calls:")  # these name a module and what is in it


class Access:
    def __init__(self, settings: Settings, path: list[str], run_folder: str, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.reach = Reach(settings)
        self._plain: set[str] = set()  # stored arguments that have been found to be plain data
        self._path = path
        self._cwd = os.getcwd()
        self._callables = Path(run_folder, "callables")
        self.named = {name: self._named(name, spec) for name, spec in settings.specs.items()}

    def admit(self, spec: EncodedSpec, peer: Peer, owner: str) -> EncodedSpec | None:
        """Return the spec as it will be run, or refuse it. None if its large arguments aren't here."""
        if spec.target in self.named and spec.factory is None:
            implied_only = None if spec.sandbox is None or spec.sandbox.implied else spec.sandbox
            if replace(spec, path=None, cwd=None, host_environ={}, sandbox=implied_only) != EncodedSpec(spec.target):
                raise NotAllowed(f"The operator has fixed the spec {spec.target!r}: open it by name alone.")
            named = self.named[spec.target]
            is_open = self._settings.specs[spec.target].sandbox is None and named.sandbox is None
            return replace(named, sandbox=Confinement(implied=True)) if is_open and spec.sandbox else named
        if peer.guest:
            spec = self._limited(spec)
        folder = spec.stored_in if peer.local and spec.stored_in else self._store.arguments(owner)
        stored = [f"{folder}/{name}" for name in spec.stored.values()]
        try:
            for path in stored:
                os.utime(path)  # retention leaves what has just been asked for
        except FileNotFoundError:
            return None
        except OSError:
            pass  # a folder that is only being read
        if not peer.local:
            small = (data for name, data in spec.kwargs.items() if name not in spec.stored)
            if "" in spec.stored or not all(map(is_plain, small)) or not all(map(self._is_plain, stored)):
                raise NotAllowed("Constructor arguments that come over TCP must be plain data.")
        if not peer.local and spec.factory is not None:
            spec = replace(spec, factory=self._deposited(spec.factory))
        if not peer.local and spec.path is not None:  # a driver on another node: ours come after its own
            ours = worker_environ.module_path(self._path, foreign=spec.python is not None)
            spec = replace(spec, path=tuple(dict.fromkeys([*spec.path, *ours])))
        return self._placed(replace(spec, alias=None, stored_in=folder), owner)

    def readmit(self, spec: EncodedSpec, context: EncodedSpec | None, entry: SessionEntry) -> EncodedSpec:
        """Return a journal's spec as it will be run, or refuse it."""
        arguments = self._store.arguments("" if spec.alias else entry.owner)
        if entry.peer.guest and spec.alias not in self.named:
            self._check_target(spec.target)
            spec = self._confined(spec)
        if context is None or context.path is None or entry.peer.guest:
            return worker_environ.relocated(spec, self._path, self._cwd, arguments)
        spec = worker_environ.relocated(spec, context.path, context.cwd or self._cwd, arguments)
        return replace(spec, host_environ=context.host_environ)

    def shown(self, spec: EncodedSpec, peer: Peer) -> EncodedSpec:
        """Return what a client that attaches is to send when it resets."""
        if spec.alias is not None:
            return EncodedSpec(spec.alias)
        spec = replace(spec, seeding=SEEDING, stored_in=None)
        return replace(spec, path=None, cwd=None) if peer.guest else spec

    def _limited(self, spec: EncodedSpec) -> EncodedSpec:
        """Hold a guest's spec to the operator's rules."""
        settings = self._settings
        if isinstance(spec.private_cwd, str):
            raise NotAllowed(
                "A TCP client can't name a folder as `private_cwd`. The operator may name a spec that does."
            )
        for field in ("factory", "python", "environ", "host_environ", "path", "cwd", "alias", "baseline"):
            if getattr(spec, field) not in (None, {}):
                what = "a callable" if field == "factory" else f"`{field}`"
                raise NotAllowed(f"A TCP client can't send {what}. The operator may name a spec that has it.")
        self._check_target(spec.target)
        spec = self._confined(spec)
        for name in spec.kwargs:
            if name.startswith("_") or not matches(name, settings.allow_kwargs):
                raise NotAllowed(f"A TCP client can't pass {name!r}. The operator may add it to allow_kwargs.")
        for name in spec.external:
            if not matches(name, settings.allow_external):
                raise NotAllowed(
                    f"A TCP client can't name {name!r} as external. The operator may add it to allow_external."
                )
        if spec.prebuild and settings.memory_limit is not None:
            raise NotAllowed("prebuild=True would build outside the operator's memory_limit. Ask for a named spec.")
        if spec.close_timeout > max(settings.reset_timeout, CLOSE_TIMEOUT):
            raise NotAllowed(
                f"The operator's limit for close_timeout is {settings.reset_timeout:g} s. Ask for no more."
            )
        limits = {}
        for field, default in (
            ("step_timeout", STEP_TIMEOUT),
            ("reset_timeout", RESET_TIMEOUT),
            ("memory_limit", None),
        ):
            asked, limit = getattr(spec, field), getattr(settings, field)
            if limit is not None and (asked is None or asked > limit):
                if asked != default:
                    raise NotAllowed(f"The operator's {field} is {limit:g}. Ask for no more than that.")
                limits[field] = limit
        return replace(spec, **limits)

    def _confined(self, spec: EncodedSpec) -> EncodedSpec:
        """A guest may only make its sandbox tighter."""
        sandbox, is_required = spec.sandbox or Confinement(), self._settings.sandbox
        for field in ("private", "shared", "keep", *["network"] * (is_required and sandbox.network == "host")):
            if getattr(sandbox, field):
                raise NotAllowed(
                    f"A TCP client can't set its sandbox's `{field}`. The operator may name a spec that does."
                )
        return replace(spec, sandbox=replace(sandbox, implied=False)) if is_required else spec

    def _check_target(self, target: str) -> None:
        patterns = [*self._settings.allow, *(f"object:{name}" for name in self._settings.tools if ":" in name)]
        if target.startswith("gym:") and target.count(":") > 1:
            # This form imports the module that it names, so `gym:*` mustn't stand for it.
            patterns = [pattern for pattern in patterns if pattern == "*" or pattern.count(":") > 1]
        if target.startswith(_BY_IMPORT) and re.search(r"\.|^_", target.split(":", 2)[-1]):
            # A wildcard stands for a module's own public names, not for all that they lead to.
            patterns = [pattern for pattern in patterns if pattern in ("*", target)]
        if not matches(target, patterns):
            offered = ", ".join([*self._settings.allow, *self.named]) or "nothing yet"
            raise NotAllowed(f"This broker doesn't offer {target!r} over TCP (see its --allow). It offers {offered}.")

    def _is_plain(self, path: str) -> bool:
        if path not in self._plain and is_plain(Path(path).read_bytes()):
            self._plain.add(path)
        return path in self._plain

    def _placed(self, spec: EncodedSpec, owner: str) -> EncodedSpec:
        spec, large = without_large(spec)
        for data in large:
            self._store.deposit(owner, data)
        folder = self._store.arguments(owner) if large else spec.stored_in
        spec = replace(spec, stored_in=folder if spec.stored else None)
        if spec.path is not None:
            return spec
        return replace(
            spec, path=worker_environ.module_path(self._path, foreign=spec.python is not None), cwd=self._cwd
        )

    def _named(self, name: str, spec: NamedSpec) -> EncodedSpec:
        fields = asdict(spec)
        for limit in ("step_timeout", "reset_timeout", "memory_limit"):
            fields[limit] = fields[limit] or getattr(self._settings, limit)
        try:
            if spec.sandbox is None and self._settings.sandbox:
                fields["sandbox"] = True
            elif isinstance(spec.sandbox, NamedSandbox):
                fields["sandbox"] = Sandbox(**asdict(spec.sandbox))
            return self._placed(replace(encode_spec(Spec(**fields)), alias=name), "")
        except SpecError as error:
            raise ConfigError(f"Setting `specs.{name}`: {error}") from None

    def _deposited(self, name: bytes) -> bytes:
        """On a Ray node a callable comes by way of Ray, and the message has only its digest."""
        if not re.fullmatch(b"[0-9a-f]{64}", name) or not (self._callables / name.decode()).exists():
            raise NotAllowed("A callable can't be sent over TCP. Name it as python:module:factory.")
        return (self._callables / name.decode()).read_bytes()
