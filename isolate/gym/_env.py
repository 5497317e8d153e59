"""One isolated environment as a `gymnasium.Env`."""

from __future__ import annotations

import dataclasses
from collections.abc import Coroutine
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from isolate._client.hub import Hub
from isolate._client.sync import Client, Session
from isolate._spec import Spec, Step
from isolate.errors import ConfigError, EncodeError, EnvError, EpisodeOver, NotAllowed, SpecError

_OWN = ("session", "spec", "metadata", "observation_space", "action_space")


class Series:
    """A session with Gymnasium's meaning of `reset`.

    A seeded reset takes a new worker, so that nothing is left of earlier episodes. An unseeded one goes on in
    the same worker, with the same random streams. Once the caller has changed the environment, by setting an
    attribute or calling a method, a seeded reset keeps the worker too, or the change would be lost.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.core = session._core

    def __reduce__(self) -> tuple[Any, ...]:
        return Series, (self.session,)  # for `deepcopy`, which forks the session

    def describe(self) -> Any:
        try:
            return self.session.get("@describe")
        except EnvError as error:
            self.session.close()
            raise SpecError(f"{self.core.recipe.target} isn't a gymnasium.Env with both its spaces.") from error

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Coroutine[Any, Any, Step]:
        kwargs = {} if options is None else {"options": options}
        if seed is None and self.core.running:
            return self.core.roll_over(kwargs)
        return self.core.reset(seed, None, kwargs)

    async def probe(self, name: str) -> tuple[bool, Any]:
        """Return whether the attribute is a method, and otherwise its value."""
        kind, value = await self.core.probe(name)
        if kind == "missing":
            raise AttributeError(value)
        return kind == "callable", value

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name != "render":
            is_method, value = await self.probe(name)
            if not is_method:
                return value
            self.core.keep = "always"
        return await self.core.invoke(name, args, kwargs)

    async def set(self, name: str, value: Any) -> None:
        await self.core.set(name, value)
        self.core.keep = "always"


class Env(gymnasium.Env[Any, Any]):
    """An isolated environment. Its other attributes are those of the unwrapped one in its worker."""

    def __init__(self, hub: Hub, spec: Spec) -> None:
        #: The session underneath, for `episode_id`, `fork` and the like.
        self.session = Client(hub).open(spec)
        self._series = Series(self.session)
        description = self._series.describe()
        vars(self).update(metadata=description["metadata"], render_mode=description["render_mode"])
        self.observation_space = description["observation_space"]
        self.action_space = description["action_space"]
        if description["spec"] is not None:
            self.spec = EnvSpec(**description["spec"], entry_point=_Remake(hub, spec))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        step = self.session._run(self._series.reset, seed, options)
        if seed is not None:
            super().reset(seed=step.seed)
            self.action_space.seed(step.seed)
        return step.observation, step.info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self.session.step(action)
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
        self.session._run(self._series.set, name, value)
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OWN:
            raise AttributeError(name)
        try:
            return self._reach(f"unwrapped.{name}")
        except (NotAllowed, EpisodeOver, EncodeError) as error:  # `hasattr` is to say no
            raise AttributeError(str(error)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "np_random":
            raise ConfigError("This generator is the host's. set_wrapper_attr('np_random', ...) sets the worker's.")
        if name == "render_mode":
            vars(self)[name] = value
        if name.startswith("_") or name in _OWN or not self._worker_has(name):
            super().__setattr__(name, value)
        else:
            self.set_wrapper_attr(f"unwrapped.{name}", value)

    def _worker_has(self, name: str) -> bool:
        """Is this the name of a value there? Anything else that is assigned is the caller's own."""
        try:
            return not self.session._run(self._series.probe, f"unwrapped.{name}")[0]
        except (AttributeError, EpisodeOver):
            return False
        except EncodeError:
            return True

    def _reach(self, path: str) -> Any:
        is_method, value = self.session._run(self._series.probe, path)
        if is_method:
            return lambda *args, **kwargs: self.session._run(lambda: self._series.call(path, *args, **kwargs))
        return value


class _Remake:
    """The entry point of an isolated environment's `spec`, so that `spec.make()` gives another such."""

    def __init__(self, hub: Hub, spec: Spec) -> None:
        self._hub = hub
        self._spec = spec

    def __call__(self, **kwargs: Any) -> Env:
        return Env(self._hub, dataclasses.replace(self._spec, kwargs={**self._spec.kwargs, **kwargs}))

    def __deepcopy__(self, memo: Any) -> _Remake:
        return self  # wrappers copy the spec, and a connection can't be copied
