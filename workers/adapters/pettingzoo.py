"""PettingZoo's games. A step's `info` has all that a caller reads between steps, so that a turn is one round trip."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pettingzoo

from isolate.errors import SpecError
from isolate.plugins import Adapter, Transition

from .plain import import_factory

_OF_TURNS = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")


class PettingZooAdapter(Adapter):
    queries = ("describe", "standing")

    def __init__(self, env: object) -> None:
        if not isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
            raise SpecError(f"A {type(env).__name__} is neither an AECEnv nor a ParallelEnv of PettingZoo.")
        super().__init__(env)
        self._is_parallel = isinstance(env, pettingzoo.ParallelEnv)

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        return import_factory(name)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        return self._transition(self.env.reset(seed=seed, **kwargs), stepped=False)

    def step(self, action: object) -> Transition:
        return self._transition(self.env.step(action), stepped=True)

    def attribute(self, name: str) -> Any:
        """The caller's `unwrapped` is its game itself, so that has the attributes of both."""
        return getattr(self.env if hasattr(self.env, name) else self.env.unwrapped, name)

    def set_attribute(self, name: str, value: object) -> None:
        """PettingZoo's wrappers pass a read inwards, but not a write."""
        layers = [self.env]
        while (inner := vars(layers[-1]).get("env", vars(layers[-1]).get("aec_env"))) is not None:
            layers.append(inner)
        setattr(next((layer for layer in layers if name in vars(layer)), self.env.unwrapped), name, value)

    def services(self) -> Mapping[str, Callable[..., Any]]:
        return {"describe": self._describe, "standing": self._standing}

    def suggest(self, observation: Any, rng: random.Random) -> Any:
        env = self.env
        if self._is_parallel:
            return {agent: self._sample(agent, observation.get(agent), rng) for agent in env.agents}
        if env.terminations[agent := env.agent_selection] or env.truncations[agent]:
            return None
        return self._sample(agent, observation.get(agent), rng)

    def _sample(self, agent: object, seen: object, rng: random.Random) -> Any:
        (space := copy.deepcopy(self.env.action_space(agent))).seed(rng.getrandbits(31))
        action = space.sample(seen.get("action_mask") if isinstance(seen, dict) else None)
        return action.item() if isinstance(action, np.generic) else action

    def _transition(self, result: Any, *, stepped: bool) -> Transition:
        """The observation is by agent, and the reward is the sum of the agents' rewards."""
        env, info = self.env, {"standing": self._standing()}
        if self._is_parallel:
            observations, *info["results"] = result
            rewards = result[1] if stepped else {}
        else:
            observations, rewards = {}, env.rewards
            with contextlib.suppress(Exception):  # the caller gets that if it does ask
                observations = {env.agent_selection: env.observe(env.agent_selection)} if env.agents else {}
        return observations, sum(rewards.values()), not env.agents, False, info

    def _standing(self) -> dict[str, Any]:
        return {name: getattr(self.env, name) for name in _OF_TURNS[: 1 if self._is_parallel else None]}

    def _describe(self) -> dict[str, Any]:
        env = self.env
        known = {
            name: getattr(env, name) for name in ("metadata", "possible_agents", "render_mode") if hasattr(env, name)
        }
        spaces = {
            kind: {agent: getattr(env, kind)(agent) for agent in known.get("possible_agents", ())}
            for kind in ("observation_space", "action_space")
        }
        return {**known, "_spaces": spaces, "is_parallel": self._is_parallel}
