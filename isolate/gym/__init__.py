"""Gymnasium's own interfaces, with each environment in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from isolate._client.hub import Hub
from isolate._client.shared import hub_of
from isolate._client.shell import ClientView
from isolate._client.sync import open_many
from isolate._spec import EnvLike, Spec, face_spec
from isolate.errors import ConfigError
from isolate.gym._env import Env
from isolate.gym._vector import VectorEnv

__all__ = ["Env", "VectorEnv", "make", "make_vec"]

_SELF_REGISTERING = ("gymnasium.", "minihack.", "nle.")


def make(id: EnvLike | EnvSpec, *, runtime: ClientView | None = None, **kwargs: Any) -> Env:
    """Like `gymnasium.make`. `id` may also be a callable, or a `Spec` with timeouts or a memory limit."""
    hub = hub_of(runtime)
    return Env(hub, _spec(hub, id, kwargs))


def make_vec(
    id: EnvLike | EnvSpec,
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    runtime: ClientView | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Return `num_envs` such environments that step in parallel, with the results of a `SyncVectorEnv`."""
    if not isinstance(num_envs, int) or num_envs < 1:
        raise ConfigError(f"num_envs must be a positive integer, not {num_envs!r}.")
    mode, hub = AutoresetMode(autoreset_mode), hub_of(runtime)
    return VectorEnv(open_many(hub, _spec(hub, id, kwargs), num_envs), mode)


def _spec(hub: Hub, id: EnvLike | EnvSpec, kwargs: dict[str, Any]) -> Spec:
    registered = gymnasium.registry.get(id) if isinstance(id, str) and hub.shares_modules else None
    if registered is not None and not str(registered.entry_point).startswith(_SELF_REGISTERING):
        id = registered  # this process registered it, so a worker wouldn't know the id
    spec = face_spec("gym", functools.partial(gymnasium.make, id) if isinstance(id, EnvSpec) else id, kwargs)
    if spec.replayable is None and not isinstance(spec.target, str):
        return dataclasses.replace(spec, replayable=True)  # as for a gym: target
    return spec
