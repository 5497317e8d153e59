"""Stable-Baselines3's `VecEnv`, with each environment in a process of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from isolate._client.lowlevel import BaseClient, Driver, client_of, open_many
from isolate._spec import EnvLike, as_spec
from isolate._values.classes import short_name
from isolate.errors import ConfigError, SpecError
from isolate.gym import _link
from isolate.gym._batch import Batch, OnFault, check_on_fault

__all__ = ["VecEnv"]


class VecEnv(vec_env.VecEnv):
    """Gives the results of a `DummyVecEnv`. It takes `SubprocVecEnv`'s `start_method`, which has no effect."""

    def __init__(
        self,
        env_fns: Sequence[EnvLike],
        start_method: str | None = None,
        *,
        on_fault: OnFault = "raise",
        runtime: BaseClient | None = None,
    ) -> None:
        check_on_fault(on_fault)
        if not env_fns:
            raise ConfigError("A VecEnv needs one function or more.")
        #: The sessions underneath, one for each environment.
        self.sessions = open_many(client_of(runtime), list(map(as_spec, env_fns)))
        self._batch = Batch(self.sessions, on_fault)
        self._actions: Any = None
        first, *others = map(_link.describe, self.sessions)
        for name in ("observation_space", "action_space"):
            if any(each[name].shape != first[name].shape for each in others):
                self._batch.close()
                raise SpecError(f"The environments of a VecEnv must agree in the shape of their {name}.")
        super().__init__(len(self.sessions), first["observation_space"], first["action_space"])
        self.metadata = first["metadata"]
        self._batch.share_observations(self.observation_space)

    def reset(self) -> VecEnvObs:
        self.reset_infos = self._batch.reset(
            range(self.num_envs), self._seeds, [each or None for each in self._options]
        )
        self._reset_seeds()
        self._reset_options()
        return self._batch.observations(self.observation_space, _stack)  # type: ignore[no-any-return]

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        batch, nothing = self._batch, [None] * self.num_envs
        batch.catch_up()
        rewards, terminated, truncated, infos = batch.step(list(self._actions))
        for info, was_terminated, was_truncated in zip(infos, terminated, truncated, strict=True):
            info["TimeLimit.truncated"] = was_truncated and not was_terminated
        dones = np.array(batch.finished)
        if ended := [index for index, finished in enumerate(batch.finished) if finished]:
            for index in ended:
                infos[index]["terminal_observation"] = batch.observation(index)
            for index, info in zip(ended, batch.reset(ended, nothing, nothing, auto=True), strict=True):
                self.reset_infos[index] = info
        return batch.observations(self.observation_space, _stack), np.array(rewards, np.float32).ravel(), dones, infos

    def close(self) -> None:
        self._batch.close()

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        async def read(index: int, driver: Driver) -> Any:
            is_method, value = await _link.probe(driver, attr_name)
            return functools.partial(self._call_one, index, attr_name) if is_method else value

        return self._batch.each(self._get_indices(indices), read)

    def has_attr(self, attr_name: str) -> bool:
        found = self._batch.each(range(self.num_envs), lambda _, driver: driver.probe(attr_name, references=True))
        return all(kind != "missing" for kind, _ in found)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set it on the outermost wrapper, as Stable-Baselines3 does."""
        path = f"outermost.{attr_name}"
        self._batch.each(self._get_indices(indices), lambda index, driver: driver.set(path, value, lasting=True))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        chosen = list(self._get_indices(indices))
        if method_name == "reset":  # which must begin an episode, or the session would think that it is over
            infos = self._batch.reset(
                chosen, [kwargs.get("seed")] * self.num_envs, [kwargs.get("options")] * self.num_envs
            )
            return [(self._batch.observation(index), info) for index, info in zip(chosen, infos, strict=True)]
        return self._batch.each(chosen, lambda index, driver: _link.call(driver, method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrappers = self._batch.each(self._get_indices(indices), lambda index, driver: driver.get("@wrappers"))
        return [short_name(wrapper_class) in names for names in wrappers]

    def _call_one(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.env_method(name, *args, indices=index, **kwargs)[0]


def _stack(space: Any, items: list[Any]) -> Any:
    """Assign each to its row, which casts and broadcasts it, as `DummyVecEnv` does."""
    keys, shapes, dtypes = obs_space_info(space)
    buffers: Any = {key: np.zeros((len(items), *shapes[key]), dtypes[key]) for key in keys}
    for key, buffer in buffers.items():
        for index, item in enumerate(items):
            buffer[index] = item if key is None else item[key]
    return dict_to_obs(space, buffers)
