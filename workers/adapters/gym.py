"""Gymnasium environments."""

from __future__ import annotations

import functools
import importlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from isolate._protocol.failures import unknown_id
from isolate._values.classes import short_name
from isolate._values.codec import Codec
from isolate._values.signatures import signature_of
from isolate.errors import EncodeError
from isolate.plugins import Adapter, Transition

from ..running.families import near

# Ids that exist only once their package is imported.
_REGISTERED_BY = {"NetHack": "nle", "MiniHack": "minihack"}


class GymAdapter(Adapter):
    queries = ("describe", "registered", "wrappers")

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        module, _, env_id = name.rpartition(":")
        module = module or next((found for start, found in _REGISTERED_BY.items() if env_id.startswith(start)), "")
        if module:
            importlib.import_module(module)
        registry = gymnasium.registry
        spec = registry.get(env_id) or next((spec for spec in registry.values() if spec.name == env_id), None)
        if spec is None:
            raise unknown_id(
                f"Gymnasium has no environment {env_id!r}.{near(env_id, registry)} If a package registers it, "
                f"name that too: gym:package:{env_id}."
            )
        if isinstance(spec.entry_point, str):
            importlib.import_module(spec.entry_point.partition(":")[0])
        return functools.partial(gymnasium.make, env_id)

    @classmethod
    def names(cls) -> list[str]:
        return list(gymnasium.registry)

    @classmethod
    def replayable(cls, name: str) -> bool:
        return True

    @classmethod
    def accepts(cls, env: object) -> bool:
        return isinstance(env, gymnasium.Env)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        if seed is not None and hasattr(self.env, "action_space"):
            self.env.action_space.seed(seed)
        kwargs = {"options": None, **kwargs} if self._takes_options else dict(kwargs)
        if not kwargs.pop("unwrapped", False):
            return super().reset(seed, episode_id, kwargs)
        if seed is not None:  # the wrappers are new too, and would refuse a step
            super().reset(seed, episode_id, kwargs)
        observation, info = self.env.unwrapped.reset(seed=seed, **kwargs)
        return observation, None, False, False, info

    @functools.cached_property
    def _takes_options(self) -> bool:
        """Gymnasium's vectors always pass them, so an environment may have no default for them."""
        return "options" in signature_of(self.env.reset).parameters

    def attribute(self, name: str) -> Any:
        return self.env if name == "outermost" else self.env.get_wrapper_attr(name)

    def set_attribute(self, name: str, value: object) -> None:
        self.env.set_wrapper_attr(name, value)

    def services(self) -> Mapping[str, Callable[..., Any]]:
        return {"describe": self._describe, "registered": self._registered, "wrappers": self._wrappers}

    def suggest(self, observation: Any, rng: Any) -> Any:
        action = super().suggest(observation, rng)
        return action.item() if isinstance(action, np.generic) else action

    def _registered(self) -> str:
        """Describe its entry in this process's registry, for the host to compare with its own."""
        return repr(gymnasium.registry.get(getattr(self.env.unwrapped.spec, "id", "")))

    def _wrappers(self) -> list[str]:
        """Return the classes of its wrappers, with their bases."""
        return [short_name(base) for layer in self._layers() for base in type(layer).__mro__]

    def _layers(self) -> Iterator[Any]:
        layer = self.env
        while isinstance(layer, gymnasium.Wrapper):
            yield layer
            layer = layer.env

    def _describe(self) -> dict[str, Any]:
        env, spaces = self.env, ("observation_space", "action_space")
        inner = {
            name: space for name in spaces if (space := getattr(env.unwrapped, name, None)) is not getattr(env, name)
        }
        return {
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "metadata": dict(env.metadata),
            "render_mode": env.render_mode,
            "spec": env.spec and {name: getattr(env.spec, name) for name in _SPEC_FIELDS},
            "kwargs": {name: _if_plain(value) for name, value in (env.spec.kwargs if env.spec else {}).items()},
            "inner": None if env.unwrapped is env else {name: _if_plain(space) for name, space in inner.items()},
            "recorder": any(_records(layer) or _learns(layer) for layer in self._layers()),
            "maybe_recorder": next((type(layer).__name__ for layer in self._layers() if _has_files(layer)), None),
        }


_SPEC_FIELDS = ("id", "reward_threshold", "nondeterministic", "max_episode_steps")


def _if_plain(value: object) -> Any:
    """Return it if it can go to any client, and else its text."""
    try:
        Codec(local=False).encode(value)
    except EncodeError:
        return repr(value)
    return value


def _records(wrapper: object) -> bool:
    """Is this Gymnasium's `RecordVideo`, or a `Monitor` of Stable-Baselines3 that has a file?"""
    return isinstance(wrapper, gymnasium.wrappers.RecordVideo) or vars(wrapper).get("results_writer") is not None


def _learns(wrapper: object) -> bool:
    """Does it keep running statistics, as `NormalizeObservation` and `NormalizeReward` do?"""
    return any(type(value).__name__ == "RunningMeanStd" for value in vars(wrapper).values())


def _has_files(wrapper: object) -> bool:
    return any(
        isinstance(value, io.IOBase) or (isinstance(value, str | os.PathLike) and os.path.isdir(value))
        for value in vars(wrapper).values()
    )
