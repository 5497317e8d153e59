"""Isolated environments as a `gymnasium.vector.VectorEnv`, with the interface of `AsyncVectorEnv`."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space, iterate

from isolate._client.lowlevel import Session
from isolate.errors import ConfigError, EpisodeOver, SpecError
from isolate.gym import _batch, _link
from isolate.gym._batch import Batch, OnFault


# Each of these is also what `AsyncVectorEnv` raises there.
class _Closed(EpisodeOver, ClosedEnvironmentError):
    pass


class _SpacesDiffer(SpecError, RuntimeError):
    pass


class _WrongType(ConfigError, TypeError):
    pass


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    def __init__(
        self,
        sessions: list[Session],
        autoreset_mode: AutoresetMode,
        on_fault: OnFault = "raise",
        observation_mode: Any = "same",
    ) -> None:
        #: The sessions underneath, one for each environment.
        self.sessions = sessions
        self.num_envs = len(sessions)
        self._batch = Batch(sessions, on_fault)
        self._everyone = range(self.num_envs)
        self._thread = ThreadPoolExecutor(1, "isolate-vector")  # the thread starts at the first `*_async`
        self._pending: tuple[str, Future[Any]] | None = None
        try:
            descriptions = [_link.describe(session) for session in sessions]
            self._take_spaces(descriptions, observation_mode)
            self._batch.share_observations(self.single_observation_space)
        except BaseException:
            self._batch.close()
            raise
        first = descriptions[0]
        self._seeder = _link.ActionSeeder(self.action_space)
        self.spec = first["spec"] and EnvSpec(
            **first["spec"], kwargs={**first.get("kwargs", {}), "num_envs": len(sessions)}
        )
        self.metadata, self.render_mode = first["metadata"], first["render_mode"]
        self.observation_mode = observation_mode
        self.autoreset_mode = self.metadata["autoreset_mode"] = autoreset_mode

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._check_ready("reset")
        return self._reset(*self._reset_arguments(seed, options))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._check_ready("step")
        return self._step(actions)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute that isn't one."""
        self._check_ready("call")
        return self._call(name, args, kwargs)

    def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        self._begin("reset", self._reset, *self._reset_arguments(seed, options))

    def reset_wait(self, timeout: float | None = None) -> Any:
        return self._finish("reset", timeout)

    def step_async(self, actions: Any) -> None:
        self._begin("step", self._step, copy.deepcopy(actions))

    def step_wait(self, timeout: float | None = None) -> Any:
        return self._finish("step", timeout)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._begin("call", self._call, name, args, kwargs)

    def call_wait(self, timeout: float | None = None) -> Any:
        return self._finish("call", timeout)

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    @property
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @np_random.setter
    def np_random(self, value: Any) -> None:
        self.set_attr("np_random", value)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute to one value, or to each of a list or tuple."""
        self._check_ready("set_attr")
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._check_length(each, "values")
        self._batch.each(self._everyone, lambda index, driver: driver.set(name, each[index], lasting=True))

    def close_extras(self, **kwargs: Any) -> None:
        if self._pending is not None:
            gymnasium.logger.warn(f"The vector is being closed with a `{self._pending[0]}` still pending.")
        self._batch.close()
        self._thread.shutdown()

    def __deepcopy__(self, memo: dict[int, Any]) -> VectorEnv:
        """A copy is a fork of each environment."""
        self._check_ready("deepcopy")
        memo[id(self)] = twin = object.__new__(type(self))
        memo[id(self._thread)] = ThreadPoolExecutor(1, "isolate-vector")
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __del__(self) -> None:
        """Dropped sessions free their own workers, and unlike `close` they don't wait inside the collector."""

    def _reset_arguments(self, seed: Any, options: dict[str, Any] | None) -> tuple[Sequence[int], list[Any], Any]:
        seeds: list[Any] = [None] * self.num_envs
        if seed is not None:
            seeds = [int(seed) + index for index in self._everyone] if isinstance(seed, int | Integral) else list(seed)
        self._check_length(seeds, "seeds")
        if options is None or "reset_mask" not in options:
            return self._everyone, seeds, options
        options = dict(options)
        mask = np.asarray(options.pop("reset_mask"))
        if mask.shape != (self.num_envs,) or mask.dtype != np.bool_ or not mask.any():
            kind = ConfigError if mask.dtype == np.bool_ else _WrongType
            raise kind(f"reset_mask must be {self.num_envs} booleans, one or more of them true.")
        if not all(mask[index] or self._batch.has_started(index) for index in self._everyone):
            raise EpisodeOver("reset_mask leaves out an environment that has never been reset.")
        return np.flatnonzero(mask).tolist(), seeds, options

    def _reset(self, chosen: Sequence[int], seeds: list[Any], options: Any) -> tuple[Any, dict[str, Any]]:
        told = dict(zip(chosen, self._batch.reset(chosen, seeds, [options] * self.num_envs), strict=True))
        if None not in seeds:
            self._seeder.seed(self.action_space, int(seeds[0]))
        infos = _batch.infos([told.get(index, {}) for index in self._everyone], self._add_info)
        return self._batch.observations(self.single_observation_space, _batch.observations), infos

    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        batch, by_row = self._batch, type(actions) is np.ndarray and type(self.action_space) in _batch.OF_ARRAYS
        each = list(actions if by_row and actions.ndim else iterate(self.action_space, actions))
        self._check_length(each, "actions")
        batch.catch_up()
        if self.autoreset_mode is AutoresetMode.DISABLED and any(batch.finished):
            raise EpisodeOver(f"Environment {batch.finished.index(True)} has ended. Reset it with a reset_mask.")
        rewards, terminated, truncated, told = batch.step(each)
        if self.autoreset_mode is AutoresetMode.SAME_STEP and any(batch.finished):
            told = self._autoreset(told)
        return (
            batch.observations(self.single_observation_space, _batch.observations),
            np.array(rewards, np.float64).reshape(self.num_envs),
            np.array(terminated),
            np.array(truncated),
            _batch.infos(told, self._add_info) if any(told) else {},
        )

    def _autoreset(self, told: Sequence[Any]) -> Any:
        """Reset those that have just ended, and return everyone's info."""
        batch, infos, nothing = self._batch, list(told), [None] * self.num_envs
        ended = [index for index in self._everyone if batch.finished[index]]
        for index in ended:
            fault = {key: text for key, text in told[index].items() if key == "isolate_fault"}
            infos[index] = {"final_obs": batch.observation(index), "final_info": told[index], **fault}
        for index, info in zip(ended, batch.reset(ended, nothing, nothing, auto=True), strict=True):
            infos[index] |= info
        return infos

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if name in ("reset", "step", "close"):
            raise ConfigError(f"Use the vector's own {name}(), so that it knows where each environment stands.")
        return tuple(self._batch.each(self._everyone, lambda index, driver: _link.call(driver, name, *args, **kwargs)))

    def _begin(self, name: str, work: Callable[..., Any], *args: Any) -> None:
        self._check_ready(f"{name}_async")
        self._pending = name, self._thread.submit(work, *args)

    def _finish(self, name: str, timeout: float | None) -> Any:
        if self._pending is None or self._pending[0] != name:
            raise NoAsyncCallError(f"There is no `{name}_async` for `{name}_wait` to wait for.", name)
        work = self._pending[1]
        finished, self._pending = wait([work], timeout).done, None  # each worker's own deadline bounds this
        if not finished:
            raise multiprocessing.TimeoutError(f"`{name}_wait` gave up after {timeout} s.")
        return work.result()

    def _take_spaces(self, descriptions: list[Any], mode: Any) -> None:
        observed, acted = ([each[name] for each in descriptions] for name in ("observation_space", "action_space"))
        self.single_observation_space, self.single_action_space = observed[0], acted[0]
        self.action_space = batch_space(acted[0], self.num_envs)
        if isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(each, gymnasium.Space) for each in mode):
            self.observation_space, self.single_observation_space = mode
        elif mode == "same":
            self.observation_space = batch_space(observed[0], self.num_envs)
        elif mode == "different":
            self.observation_space = batch_differing_spaces(observed)
        else:
            raise ConfigError(f"observation_mode is 'same', 'different' or a batch's space and one's, not {mode!r}.")
        single = self.single_observation_space
        for index, (observations, actions) in enumerate(zip(observed, acted, strict=True)):
            if not _same(actions, acted[0]):
                raise _SpacesDiffer(f"Environment {index} has the action space {actions}, and the first {acted[0]}.")
            if not (
                _same(observations, single) if mode == "same" else is_space_dtype_shape_equiv(observations, single)
            ):
                advice = " If that is meant, pass observation_mode='different'." if mode == "same" else ""
                raise _SpacesDiffer(
                    f"Environment {index} has the observation space {observations}, not {single}.{advice}"
                )

    def _check_ready(self, what: str) -> None:
        if self.closed:
            raise _Closed("The vector has been closed. Make another.")
        if self._pending is not None:
            name = self._pending[0]
            raise AlreadyPendingCallError(f"`{what}` must wait: call `{name}_wait` first.", name)

    def _check_length(self, items: Sequence[Any], what: str) -> None:
        if len(items) != self.num_envs:
            raise ConfigError(f"There are {len(items)} {what} for {self.num_envs} environments.")


def _same(one: Any, other: Any) -> bool:
    """A space of the user's own may have no `__eq__`, and then two of its kind can't be told apart."""
    return bool(one == other) or (type(one) is type(other) and type(one).__eq__.__qualname__ == "object.__eq__")
