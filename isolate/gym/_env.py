"""One isolated environment as a `gymnasium.Env`."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from isolate._client.lowlevel import Client, Session
from isolate._objects.remote import Proxy
from isolate._spec import Spec, Step
from isolate.errors import ConfigError, EncodeError, EpisodeOver, NotAllowed
from isolate.gym import _link

_OWN = ("spec", "metadata", "observation_space", "action_space")
_views: weakref.WeakValueDictionary[_link.GymLink, Env] = weakref.WeakValueDictionary()


class Env(Proxy, gymnasium.Env[Any, Any]):
    """An isolated environment. Its other attributes are those of the unwrapped one in its worker."""

    _isolate_link: _link.GymLink
    _isolate_seeder: _link.ActionSeeder
    _isolate_inner: dict[str, Any] | None  # the spaces that differ inside its wrappers, if it has wrappers
    _isolate_absent = NotAllowed, EpisodeOver, EncodeError

    def __init__(self, client: Client, spec: Spec) -> None:
        session = client.open(spec)
        description = _link.describe(session)
        vars(self).update(
            {name: description[name] for name in ("metadata", "render_mode", "observation_space", "action_space")},
            _isolate_link=_link.GymLink(session),
            _isolate_seeder=_link.ActionSeeder(description["action_space"]),
            _isolate_inner=description.get("inner"),
        )
        if (fields := description["spec"]) is not None:
            self.spec = EnvSpec(**fields, entry_point=_Remake(client, spec, description.get("kwargs", {})))
            self.spec.kwargs = {
                name: spec.kwargs.get(name, value) for name, value in description.get("kwargs", {}).items()
            }

    @property
    def session(self) -> Session:
        """The session underneath, for `episode_id`, `snapshot` and the like."""
        return self._isolate_link.session  # type: ignore[no-any-return]

    @property
    def unwrapped(self) -> Env:
        if self._isolate_inner is None:
            return self
        if (view := _views.get(self._isolate_link)) is None:
            _views[self._isolate_link] = view = object.__new__(_Unwrapped)
            object.__setattr__(view, "__dict__", vars(self))
        return view

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._isolate_reset(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step: Step = self._isolate_link.step(action)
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
        return getattr(self, name) if ours else self._isolate_link.get(self, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not force and not self.has_wrapper_attr(name):
            return False
        self._isolate_link.set(name, value)
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "np_random":
            raise ConfigError("This generator is the host's. set_wrapper_attr('np_random', ...) sets the worker's.")
        try:
            super().__setattr__(name, value)
        except (EncodeError, EpisodeOver):
            if name not in vars(self) and hasattr(self, name):
                raise
            vars(self)[name] = value  # such as a lock, which only this process can mean
        if name in vars(self) and not self._isolate_keeps(name):  # as `render_mode` is
            vars(self)[name] = value

    def _isolate_keeps(self, name: str) -> bool:
        is_ours = name in _OWN or callable(getattr(type(self), name, None))
        return is_ours or name.startswith(("__", "_np_random", "_isolate_"))

    def _isolate_locate(self, name: str) -> tuple[Any, str]:
        """A private attribute may be a wrapper's, as `_max_episode_steps` is."""
        link, inner = self._isolate_link, f"unwrapped.{name}"
        is_outer = name.startswith("_") and link.run(lambda: link.driver.probe(inner, references=True))[0] == "missing"
        return self, name if is_outer else inner

    def _isolate_reset(self, seed: int | None, options: dict[str, Any] | None, **kwargs: Any) -> tuple[Any, Any]:
        link = self._isolate_link
        answer = link.run(lambda: link.driver.run(_link.reset_operation(link.driver, seed, options, **kwargs)))
        step = link.driver.step_of(answer)
        if seed is not None:
            super().reset(seed=step.seed)
            self._isolate_seeder.seed(vars(self)["action_space"], step.seed)
        return step.observation, step.info


def _inner_space(name: str) -> Any:
    def get(view: Any) -> Any:
        return view._isolate_inner.get(name, vars(view)[name])

    return property(get, lambda view, space: view._isolate_inner.update({name: space}))


class _Unwrapped(Env):
    """The environment inside the worker's wrappers. It shares its `__dict__` with the one outside them."""

    observation_space = _inner_space("observation_space")
    action_space = _inner_space("action_space")

    @property
    def unwrapped(self) -> Env:
        return self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._isolate_reset(seed, options, unwrapped=True)

    def step(self, action: Any) -> Any:
        return self._isolate_link.call(self, "unwrapped.step", (action,), {})

    def render(self) -> Any:
        return self.session.call("unwrapped.render")


class _Remake:
    """The entry point of an isolated environment's `spec`, so that `spec.make()` gives another such."""

    def __init__(self, client: Client, spec: Spec, registered: dict[str, Any]) -> None:
        self._client = client
        self._spec = spec
        self._registered = {name: repr(value) for name, value in registered.items()}  # the worker knows those itself

    def __call__(self, **kwargs: Any) -> Env:
        changed = {name: value for name, value in kwargs.items() if self._registered.get(name) != repr(value)}
        return Env(self._client, dataclasses.replace(self._spec, kwargs={**self._spec.kwargs, **changed}))

    def __deepcopy__(self, memo: Any) -> _Remake:
        return self  # wrappers copy the spec, and a connection can't be copied
