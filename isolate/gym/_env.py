"""One isolated environment as a `gymnasium.Env`."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from isolate._client.lowlevel import Client, Driver, driver_of, wait
from isolate._spec import Spec, Step
from isolate.errors import ConfigError, EncodeError, EnvError, EpisodeOver, NotAllowed
from isolate.gym import _reach

_OWN = ("session", "spec", "metadata", "observation_space", "action_space")


class Env(gymnasium.Env[Any, Any]):
    """An isolated environment. Its other attributes are those of the unwrapped one in its worker."""

    def __init__(self, client: Client, spec: Spec) -> None:
        #: The session underneath, for `episode_id`, `fork` and the like.
        self.session = client.open(spec)
        description = _reach.describe(self.session)
        vars(self).update(metadata=description["metadata"], render_mode=description["render_mode"])
        self.observation_space = description["observation_space"]
        self.action_space = description["action_space"]
        if description["spec"] is not None:
            self.spec = EnvSpec(**description["spec"], entry_point=_Remake(client, spec))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        step = self._wait(_reset, seed, options)
        if seed is not None:
            super().reset(seed=step.seed)
            self.action_space.seed(step.seed)
        return step.observation, step.info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self._wait(Driver.step, action)
        return step.observation, step.reward, step.terminated, step.truncated, step.info

    def render(self) -> Any:
        return self.session.call("render")

    def close(self) -> None:
        self.session.close()

    def has_wrapper_attr(self, name: str) -> bool:
        try:
            self.get_wrapper_attr(name)
        except AttributeError:
            return False
        return True

    def get_wrapper_attr(self, name: str) -> Any:
        ours = name != "np_random" and (name in vars(self) or hasattr(type(self), name))
        return getattr(self, name) if ours else self._reach(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not force and not self.has_wrapper_attr(name):
            return False
        self._wait(Driver.set, name, value, lasting=True)
        return True

    def __getattr__(self, name: str) -> Any:
        if (path := self._path_of(name)) is None:
            raise AttributeError(name)
        try:
            return self._reach(path)
        except (NotAllowed, EpisodeOver, EncodeError) as error:  # `hasattr` is to say no
            raise AttributeError(str(error)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "np_random":
            raise ConfigError("This generator is the host's. set_wrapper_attr('np_random', ...) sets the worker's.")
        if name == "render_mode":
            vars(self)[name] = value
        if (path := self._path_of(name)) is not None and self._worker_has(path):
            self.set_wrapper_attr(path, value)
        else:
            super().__setattr__(name, value)

    def _path_of(self, name: str) -> str | None:
        """Say where the worker has an attribute. A private one may be a wrapper's, as `_max_episode_steps` is."""
        if name in _OWN or name.startswith(("__", "_np_random")):
            return None
        if not name.startswith("_"):
            return f"unwrapped.{name}"
        try:
            kind, _ = self._wait(Driver.probe, f"unwrapped.{name}")
        except (NotAllowed, EpisodeOver):  # a TCP client reaches none
            return None
        except EncodeError:
            kind = "value"
        return name if kind == "missing" else f"unwrapped.{name}"

    def _worker_has(self, path: str) -> bool:
        """Is there a value at this path? Anything else that is assigned is the caller's own."""
        try:
            return not self._wait(_reach.probe, path)[0]
        except (AttributeError, EpisodeOver):
            return False
        except EncodeError:
            return True

    def _reach(self, path: str) -> Any:
        is_method, value = self._wait(_reach.probe, path)
        return (lambda *args, **kwargs: self._wait(_reach.call, path, *args, **kwargs)) if is_method else value

    def _wait(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return wait(self.session, call, *args, **kwargs)
        except EnvError as error:
            raise _reach.raisable(driver_of(self.session), error) from error.__cause__


async def _reset(driver: Driver, seed: int | None, options: dict[str, Any] | None) -> Step:
    return driver.step_of(await driver.run(_reach.reset_operation(driver, seed, options)))


class _Remake:
    """The entry point of an isolated environment's `spec`, so that `spec.make()` gives another such."""

    def __init__(self, client: Client, spec: Spec) -> None:
        self._client = client
        self._spec = spec

    def __call__(self, **kwargs: Any) -> Env:
        return Env(self._client, dataclasses.replace(self._spec, kwargs={**self._spec.kwargs, **kwargs}))

    def __deepcopy__(self, memo: Any) -> _Remake:
        return self  # wrappers copy the spec, and a connection can't be copied
