"""Gymnasium's own interfaces, with each environment in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from isolate._client.lowlevel import BaseClient, Client, client_of, open_many, shares_modules
from isolate._spec import EnvLike, Spec, family_spec
from isolate.errors import ConfigError, SpecError
from isolate.gym._batch import OnFault, check_on_fault
from isolate.gym._env import Env
from isolate.gym._vector import VectorEnv

__all__ = ["Env", "VectorEnv", "make", "make_vec"]

Wrappers = Sequence[Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]]

_VECTOR_ARGUMENTS = ("observation_mode", "shared_memory", "copy", "context", "daemon", "max_concurrency")
_OF_MAKE_VEC = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
_SELF_REGISTERING = ("gymnasium.", "minihack.", "nle.")

_in_workers: dict[str, bool] = {}  # by the text of a registry's entry


def make(id: EnvLike | EnvSpec, *, runtime: BaseClient | None = None, **kwargs: Any) -> Env:
    """Like `gymnasium.make`. `id` may also be a callable, or a `Spec` with timeouts or a memory limit."""
    client = client_of(runtime)
    return Env(client, _spec_for(client, id, kwargs, ()))


def make_vec(
    id: EnvLike | EnvSpec | Sequence[EnvLike],
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    wrappers: Wrappers | None = None,
    vectorization_mode: object = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    runtime: BaseClient | None = None,
    on_fault: OnFault = "raise",
    **kwargs: Any,
) -> VectorEnv:
    """Return `num_envs` such environments that step in parallel, with the results of a `SyncVectorEnv`.

    `id` may also be a list of functions, one for each environment, with the other arguments of `AsyncVectorEnv`.
    Of those and of `vector_kwargs`, only `autoreset_mode` and `observation_mode` have an effect.
    """
    if isinstance(id, EnvSpec) and "num_envs" in id.kwargs:  # a vector's spec has the arguments that made it
        given = {name: value for name, value in id.kwargs.items() if name in _OF_MAKE_VEC}
        id = dataclasses.replace(id, kwargs={name: value for name, value in id.kwargs.items() if name not in given})
        num_envs = given["num_envs"] if num_envs == 1 else num_envs
        wrappers, vector_kwargs = wrappers or given.get("wrappers"), vector_kwargs or given.get("vector_kwargs")
    if isinstance(id, EnvSpec) and id.entry_point is None:  # a worker has described it
        kwargs = {**id.kwargs, **kwargs}
        id = id.id
    if not isinstance(num_envs, int | Integral) or num_envs < 1:
        raise ConfigError(f"num_envs must be a positive integer, not {num_envs!r}.")
    check_on_fault(on_fault)
    client, chosen = client_of(runtime), {"autoreset_mode": autoreset_mode, **(vector_kwargs or {})}
    if isinstance(id, list | tuple):
        if not id or num_envs not in (1, len(id)):
            raise ConfigError(f"There are {len(id)} functions for {num_envs} environments.")
        chosen |= {name: kwargs.pop(name) for name in _VECTOR_ARGUMENTS if name in kwargs}
        specs = [_spec_for(client, each, kwargs, wrappers or ()) for each in id]
    else:
        specs = [_spec_for(client, cast("EnvLike | EnvSpec", id), kwargs, wrappers or ())] * num_envs
    mode = AutoresetMode(chosen["autoreset_mode"])
    return VectorEnv(open_many(client, specs), mode, on_fault, chosen.get("observation_mode", "same"))


def _spec_for(client: Client, id: EnvLike | EnvSpec, kwargs: dict[str, Any], wrappers: Wrappers) -> Spec:
    """Keep its name if a worker takes that to mean the same, and else send what this process has registered."""
    spec = family_spec("gym", functools.partial(gymnasium.make, id) if isinstance(id, EnvSpec) else id, kwargs)
    target = spec.target
    if isinstance(target, str):
        name = target.removeprefix("gym:")
        registered = _registered(name.rpartition(":")[2]) if shares_modules(client) and name != target else None
        if not wrappers and (registered is None or _workers_have(client, spec, registered)):
            return spec
        if registered is None and (name == target or ":" not in name):
            raise SpecError(f"With wrappers=, this process must know the Gymnasium id {name!r}. Import its package.")
        target = functools.partial(gymnasium.make, registered or name)
    if wrappers:
        target = _wrapped(target, wrappers)
    return dataclasses.replace(spec, target=target)


def _workers_have(client: Client, spec: Spec, registered: EnvSpec) -> bool:
    """Is this entry the one that its library registers, and not one that this process has added or edited?"""
    names_its_package = str(spec.target).count(":") > 1
    if not (names_its_package or str(registered.entry_point).startswith(_SELF_REGISTERING)):
        return False
    if (entry := repr(registered)) not in _in_workers or spec.python is not None:
        try:
            with client.open(spec) as session:
                if spec.python is not None:  # another virtualenv has its own versions, and so its own entries
                    return True
                _in_workers[entry] = session.get("@registered") == entry
        except SpecError as error:
            if not error._is_unknown_id:
                raise
            return False
    return _in_workers[entry]


def _registered(name: str) -> EnvSpec | None:
    versions = (spec for spec in gymnasium.registry.values() if spec.id == f"{name}-v{spec.version}")
    return gymnasium.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)


def _wrapped(make: Callable[..., Any], wrappers: Wrappers) -> Callable[..., Any]:
    return lambda **kwargs: functools.reduce(lambda env, wrap: wrap(env), wrappers, make(**kwargs))
