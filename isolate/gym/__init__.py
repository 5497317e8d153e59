"""Gymnasium's own interfaces, with each environment in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from isolate._client.hub import Hub
from isolate._client.shared import hub_of
from isolate._client.shell import ClientView
from isolate._client.sync import open_many
from isolate._spec import EnvLike, Spec, face_spec
from isolate.errors import ConfigError, SpecError
from isolate.gym._env import Env
from isolate.gym._vector import VectorEnv

__all__ = ["Env", "VectorEnv", "make", "make_vec"]

T = TypeVar("T")
Wrappers = Sequence[Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]]

_SELF_REGISTERING = ("gymnasium.", "minihack.", "nle.")


def make(id: EnvLike | EnvSpec, *, runtime: ClientView | None = None, **kwargs: Any) -> Env:
    """Like `gymnasium.make`. `id` may also be a callable, or a `Spec` with timeouts or a memory limit."""
    hub = hub_of(runtime)
    return _opened(hub, id, kwargs, (), lambda spec: Env(hub, spec))


def make_vec(
    id: EnvLike | EnvSpec,
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    wrappers: Wrappers | None = None,
    vectorization_mode: object = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    runtime: ClientView | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Return `num_envs` such environments that step in parallel, with the results of a `SyncVectorEnv`.

    Gymnasium's `vectorization_mode` has no effect, and nor has any of `vector_kwargs` but `autoreset_mode`.
    """
    if not isinstance(num_envs, int | Integral) or num_envs < 1:
        raise ConfigError(f"num_envs must be a positive integer, not {num_envs!r}.")
    mode, hub = AutoresetMode((vector_kwargs or {}).get("autoreset_mode", autoreset_mode)), hub_of(runtime)
    return VectorEnv(_opened(hub, id, kwargs, wrappers or (), lambda spec: open_many(hub, spec, num_envs)), mode)


def _opened(
    hub: Hub, id: EnvLike | EnvSpec, kwargs: dict[str, Any], wrappers: Wrappers, start: Callable[[Spec], T]
) -> T:
    """Open it by its name if a worker knows that, and else by what this process has registered under it."""
    spec = face_spec("gym", functools.partial(gymnasium.make, id) if isinstance(id, EnvSpec) else id, kwargs)
    target = spec.target
    if isinstance(target, str):
        name = target.removeprefix("gym:")
        registered = _registered(name) if hub.shares_modules and name != target else None
        if not wrappers and (registered is None or str(registered.entry_point).startswith(_SELF_REGISTERING)):
            try:
                return start(spec)
            except SpecError as error:
                if registered is None or "has no environment" not in str(error):
                    raise
        if registered is None and (name == target or ":" not in name):
            raise SpecError(f"With wrappers=, this process must know the Gymnasium id {name!r}. Import its package.")
        target = functools.partial(gymnasium.make, registered or name)
    if wrappers:
        target = _wrapped(target, wrappers)
    return start(dataclasses.replace(spec, target=target, replayable=spec.replayable is not False))


def _registered(name: str) -> EnvSpec | None:
    versions = (spec for spec in gymnasium.registry.values() if spec.id == f"{name}-v{spec.version}")
    return gymnasium.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)


def _wrapped(make: Callable[..., Any], wrappers: Wrappers) -> Callable[..., Any]:
    return lambda **kwargs: functools.reduce(lambda env, wrap: wrap(env), wrappers, make(**kwargs))
