"""Isolated environments as a `gymnasium.vector.VectorEnv`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Coroutine, Sequence
from numbers import Integral
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from isolate._client.sync import Session, succeeded, together
from isolate._client.transport.waiting import drive_all
from isolate._spec import Step
from isolate.errors import ConfigError, EpisodeOver, WorkerDied
from isolate.gym._env import Series

T = TypeVar("T")


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    def __init__(self, sessions: list[Session], autoreset_mode: AutoresetMode) -> None:
        #: The sessions underneath, one for each environment.
        self.sessions = sessions
        self._series = [Series(session) for session in sessions]
        description = self._series[0].describe()
        self.spec = description["spec"] and EnvSpec(**description["spec"])
        self.metadata, self.render_mode = description["metadata"], description["render_mode"]
        self.num_envs = len(sessions)
        self.autoreset_mode = self.metadata["autoreset_mode"] = autoreset_mode
        self.single_observation_space = description["observation_space"]
        self.single_action_space = description["action_space"]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        space = self.single_observation_space
        parts = space.spaces.values() if type(space) is gymnasium.spaces.Dict else [space]
        for series in self._series:  # stacking copies each array, so it needn't be copied as it arrives too
            series.core.borrow = all(type(part) is gymnasium.spaces.Box for part in parts)
        self._observations: list[Any] = [None] * self.num_envs
        self._finished = [False] * self.num_envs

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        seeds: list[Any] = [None] * self.num_envs
        if seed is not None:
            seeds = [int(seed) + at for at in range(self.num_envs)] if isinstance(seed, int | Integral) else list(seed)
        self._check_length(seeds, "seeds")
        chosen = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != np.bool_ or not mask.any():
                raise ConfigError(f"reset_mask must be {self.num_envs} booleans, one or more of them true.")
            if not all(mask[at] or session.last for at, session in enumerate(self.sessions)):
                raise EpisodeOver("reset_mask leaves out an environment that has never been reset.")
            chosen, options = np.flatnonzero(mask).tolist(), options or None
        infos: dict[str, Any] = {}
        steps = self._together(lambda: [self._series[at].reset(seeds[at], options) for at in chosen])
        for at, step in zip(chosen, steps, strict=True):
            self._observations[at], self._finished[at] = step.observation, False
            infos = self._add_info(infos, step.info, at)
        if None not in seeds:
            self.action_space.seed(int(seeds[0]))
        return _stack(self.single_observation_space, self._observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        each = list(iterate(self.action_space, actions))
        self._check_length(each, "actions")
        if self.autoreset_mode is AutoresetMode.DISABLED and any(self._finished):
            raise EpisodeOver(f"Environment {self._finished.index(True)} has ended. Reset it with a reset_mask.")
        results = self._together(lambda: [self._advance(at, action) for at, action in enumerate(each)])
        infos: dict[str, Any] = {}
        for at, (step, shown) in enumerate(results):
            if shown is not step:
                infos = self._add_info(
                    infos, {"final_obs": copy.deepcopy(step.observation), "final_info": step.info}, at
                )
            if shown.info:
                infos = self._add_info(infos, shown.info, at)
        return (
            _stack(self.single_observation_space, self._observations),
            np.array([step.reward for step, _ in results], dtype=np.float64).reshape(self.num_envs),
            np.array([step.terminated for step, _ in results]),
            np.array([step.truncated for step, _ in results]),
            infos,
        )

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute that isn't one."""
        return tuple(self._together(lambda: [series.call(name, *args, **kwargs) for series in self._series]))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute to one value, or to each of a list or tuple."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._check_length(each, "values")
        self._together(lambda: [series.set(name, value) for series, value in zip(self._series, each, strict=True)])

    def close_extras(self, **kwargs: Any) -> None:
        drive_all([series.core.close() for series in self._series])

    def __del__(self) -> None:
        """Dropped sessions free their own workers, and unlike `close` they don't wait inside the collector."""

    async def _advance(self, at: int, action: Any) -> tuple[Step, Step]:
        """Return an environment's step, and the one whose observation is shown: its reset, in SAME_STEP mode."""
        series = self._series[at]
        if self._finished[at]:
            step = await series.reset(None, None)
        else:
            try:
                step = await series.core.step(action)
            except EpisodeOver:
                if not series.core.running or self.autoreset_mode is AutoresetMode.DISABLED:
                    raise
                step = await series.reset(None, None)  # it ended in a step that was interrupted
            except WorkerDied:
                if not series.core.running:
                    raise
                step = await series.core.step(action)  # it stands at its last good step, so try once more
        shown, done = step, step.terminated or step.truncated
        if done and self.autoreset_mode is AutoresetMode.SAME_STEP:
            shown, done = await series.reset(None, None), False
        self._observations[at], self._finished[at] = shown.observation, done
        return step, shown

    def _together(self, calls: Callable[[], Sequence[Coroutine[Any, Any, T]]]) -> list[T]:
        return succeeded(together(self.sessions, calls))

    def _check_length(self, items: Sequence[Any], what: str) -> None:
        if len(items) != self.num_envs:
            raise ConfigError(f"There are {len(items)} {what} for {self.num_envs} environments.")


def _stack(space: gymnasium.Space[Any], items: list[Any]) -> Any:
    """Gymnasium's `concatenate` into new arrays, with a shorter way for the two commonest spaces."""
    if type(space) is gymnasium.spaces.Box:
        batch = np.array(items, dtype=space.dtype)
        if batch.shape[1:] != space.shape:
            raise ValueError(f"An observation of shape {batch.shape[1:]} doesn't fit its space, {space}.")
        return batch
    if type(space) is gymnasium.spaces.Dict:
        return {key: _stack(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    return concatenate(space, items, create_empty_array(space, len(items), np.empty))
