"""The values that users hand in and get back: `Spec`, `Step` and `Episode`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime
from numbers import Integral, Real
from typing import Any, Literal

import msgspec

from isolate.errors import SpecError

STEP_TIMEOUT = 60.0
RESET_TIMEOUT = 300.0
CLOSE_TIMEOUT = 60.0


@dataclass(frozen=True)
class Sandbox:
    """What a sandboxed session may reach besides its own files. `docs/sandbox.md` explains each field."""

    private: Sequence[str | os.PathLike[str]] = ()
    shared: Sequence[str | os.PathLike[str]] = ()
    hidden: Sequence[str | os.PathLike[str]] = ()
    network: Literal["own", "none", "host"] = "own"
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("private", "shared", "hidden", "keep"):
            given = getattr(self, name)
            items = tuple(given) if isinstance(given, list | tuple | set) else (given,)
            if not all(isinstance(each, str | os.PathLike) and each and "\0" not in str(each) for each in items):
                raise SpecError(
                    f"A Sandbox's {name} must list {'names' if name == 'keep' else 'paths'}, not {given!r}."
                )
            if name != "keep":
                items = tuple(os.path.abspath(os.path.expanduser(each)) for each in items)
            object.__setattr__(self, name, items)
        if self.network not in ("own", "none", "host"):
            raise SpecError(f"A Sandbox's network is 'own', 'none' or 'host', not {self.network!r}.")


class Implied(Sandbox):
    """The sandbox of a spec that says nothing of one, where a model drives it. It is as much as the system can give."""


@dataclass(frozen=True)
class Spec:
    """An environment, and how to run it. `docs/api.md` explains each field."""

    target: str | Callable[[], Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    _: KW_ONLY
    environ: Mapping[str, str] = field(default_factory=dict, hash=False)
    python: str | os.PathLike[str] | None = None
    step_timeout: float | None = STEP_TIMEOUT
    reset_timeout: float | None = RESET_TIMEOUT
    memory_limit: int | None = None
    prebuild: bool | None = None
    reuse_worker: bool = False
    replayable: bool | None = None
    renew: bool | None = None
    private_cwd: bool | str | os.PathLike[str] = False
    seed_entropy: bool = False
    clock: datetime | None = None
    checkpoint: int | None = None
    stable_paths: bool = False
    external: Sequence[str] = ()
    close_timeout: float = CLOSE_TIMEOUT
    sandbox: bool | Sandbox | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) and not callable(self.target):
            raise SpecError(
                f"An environment is a target such as 'textarena:Wordle-v0', a Spec, or a callable that "
                f"builds one, not {type(self.target).__name__}."
            )
        for name in ("kwargs", "environ"):
            mapping = getattr(self, name)
            if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
                raise SpecError(f"{name} must be a mapping with text keys, not {mapping!r}.")
            object.__setattr__(self, name, dict(mapping))
        for key, text in self.environ.items():
            if not isinstance(text, str) or not key or "=" in key or "\0" in key + text:
                raise SpecError(f"environ[{key!r}] = {text!r} can't be an environment variable: pass text.")
        for name, kind in (("step_timeout", Real), ("reset_timeout", Real), ("memory_limit", Integral)):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not float(value) > 0):
                wanted = "a positive number of seconds" if kind is Real else "a positive integer of bytes"
                raise SpecError(f"{name} must be {wanted} or None, not {value!r}.")
        if self.memory_limit is not None and self.memory_limit >= 2**63:
            raise SpecError("memory_limit must be below 2**63. Pass None for no limit.")
        for name in ("prebuild", "reuse_worker", "replayable", "renew", "seed_entropy", "stable_paths"):
            if not isinstance(getattr(self, name), bool | None):
                raise SpecError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.sandbox, bool | Sandbox | None):
            raise SpecError(f"sandbox must be True, False, None or an isolate.Sandbox, not {self.sandbox!r}.")
        if not isinstance(self.private_cwd, bool | str | os.PathLike) or self.private_cwd == "":
            raise SpecError(f"private_cwd must be True, False or a folder, not {self.private_cwd!r}.")
        if self.clock is not None and not (isinstance(self.clock, datetime) and 1970 < self.clock.year < 2262):
            raise SpecError(f"clock must be a datetime from 1971 to 2261, or None, not {self.clock!r}.")
        every = self.checkpoint
        if every is not None and (isinstance(every, bool) or not isinstance(every, Integral) or not 0 <= every < 2**63):
            raise SpecError(f"checkpoint must be a number of calls, 0 for never, or None, not {every!r}.")
        patience: Any = self.close_timeout
        if isinstance(patience, bool) or not isinstance(patience, Real) or not 0 < float(patience) <= 86_400:
            raise SpecError(f"close_timeout must be a positive number of seconds, up to a day, not {patience!r}.")
        names = [self.external] if isinstance(self.external, str) else self.external
        if not isinstance(names, Sequence) or not all(map(_is_dotted, names)):
            raise SpecError(f"external must list dotted names such as 'litellm.completion', not {self.external!r}.")
        object.__setattr__(self, "external", tuple(dict.fromkeys(names)))


def _is_dotted(name: object) -> bool:
    return isinstance(name, str) and "." in name and all(part.isidentifier() for part in name.split("."))


EnvLike = str | Spec | Callable[[], Any]


def as_spec(env: EnvLike) -> Spec:
    if isinstance(env, Spec):
        return env
    return _by_name(env) if type(env) is str else Spec(env)


@functools.lru_cache(maxsize=256)
def _by_name(target: str) -> Spec:
    """A loop may open the same target for each episode, and checking a spec takes as long as a step."""
    return Spec(target)


def for_a_model(spec: Spec) -> Spec:
    """A model is to drive it. So it has a sandbox unless it says otherwise, or is one of a library's games."""
    is_a_game = isinstance(spec.target, str) and spec.target.startswith(("textarena:", "gym:"))
    return spec if spec.sandbox is not None or is_a_game else replace(spec, sandbox=Implied())


def family_spec(family: str, env: EnvLike, kwargs: Mapping[str, Any]) -> Spec:
    """Return the spec for an integration's `make`, where text is an id of that family."""
    spec = as_spec(f"{family}:{env.removeprefix(f'{family}:')}" if isinstance(env, str) else env)
    return replace(spec, kwargs={**spec.kwargs, **kwargs}) if kwargs else spec


class Step(msgspec.Struct, frozen=True):
    """What a reset or a step gave. Its values are the caller's own: no later call changes them."""

    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any
    episode_id: str
    seed: int | None
    index: int

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Episode(msgspec.Struct, frozen=True):
    """One row of `episodes()`. `age` is in seconds; `memory` (PSS bytes) is there when asked for."""

    episode_id: str
    target: str
    state: str
    pid: int | None
    steps: int
    seed: int | None
    node: str
    age: float
    memory: int | None = None
    client: str | None = None  # the name of its holder's key, at a broker that has keys
