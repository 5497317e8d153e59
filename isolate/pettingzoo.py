"""PettingZoo's own interfaces, with the game in a process of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import pettingzoo

from isolate._client.lowlevel import BaseClient, client_of, open_object
from isolate._objects import classes
from isolate._objects.remote import Proxy
from isolate._spec import Step
from isolate.errors import EpisodeOver, NotAllowed, SpecError
from isolate.gym._link import GymLink, reset_operation

__all__ = ["AECEnv", "ParallelEnv", "env", "parallel_env"]

Game = TypeVar("Game", bound="_Game")

_STANDING = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")
_READS = ("observe", "render", "state", "observation_space", "action_space")


def env(factory: Callable[..., Any], *, runtime: BaseClient | None = None, **spec_fields: Any) -> AECEnv:
    """Return the `AECEnv` that `factory` builds. `spec_fields` are those of `Spec`, such as its `kwargs`."""
    return _open(AECEnv, factory, runtime, spec_fields)


def parallel_env(factory: Callable[..., Any], *, runtime: BaseClient | None = None, **spec_fields: Any) -> ParallelEnv:
    """Like `env`, for a `ParallelEnv`."""
    return _open(ParallelEnv, factory, runtime, spec_fields)


def _open(cls: type[Game], factory: Any, runtime: BaseClient | None, spec_fields: dict[str, Any]) -> Game:
    spec = classes.spec_for(classes.spec_with(factory, spec_fields), (), {}, "pettingzoo")
    session = open_object(client_of(runtime), spec, family="pettingzoo")
    description = session.get("@describe")
    if (is_parallel := description.pop("is_parallel")) != (cls is ParallelEnv):
        session.close()
        raise SpecError(f"That factory is for isolate.pettingzoo.{'parallel_env' if is_parallel else 'env'}.")
    game = object.__new__(cls)
    vars(game).update(description, _isolate_link=_Link(session), _standing={}, _as_of=None, _seen_at=None)
    game._isolate_link.watch("possible_agents", description.get("possible_agents"))
    return game


class _Link(GymLink):
    def lasts(self, path: str, *, setting: bool) -> bool:
        return path not in (_STANDING if setting else _READS)


class _Game(Proxy):
    """Where the game stands comes with each step, so reading that takes no call."""

    _isolate_link: _Link
    _isolate_absent = NotAllowed, EpisodeOver
    _spaces: dict[str, dict[Any, Any]]  # kept here, so that a seed that the caller gives one stays
    _standing: dict[str, Any]
    _as_of: tuple[str | None, int] | None  # the episode, and its number of calls
    _seen_at: tuple[str | None, int] | None  # up to where the latest step's observation holds

    @property
    def session(self) -> Any:
        """The session underneath, for `episode_id`, `snapshot` and the like."""
        return self._isolate_link.session

    def observation_space(self, agent: Any) -> Any:
        return self._space("observation_space", agent)

    def action_space(self, agent: Any) -> Any:
        return self._space("action_space", agent)

    def render(self) -> Any:
        return self._call("render")

    def state(self) -> Any:
        return self._call("state")

    def close(self) -> None:
        self._isolate_link.session.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        driver = self._isolate_link.driver
        self._isolate_link.run(driver.send_writes)
        vars(twin := object.__new__(type(self))).update(copy.deepcopy(vars(self), memo))
        twin._seen_at = twin._isolate_link.driver.position if self._seen_at == driver.position else None
        return twin

    def _isolate_keeps(self, name: str) -> bool:
        return name.startswith("_") and name not in _STANDING

    def __getattr__(self, name: str) -> Any:
        if name in _STANDING and name in (standing := self._now()):
            return self._isolate_link.watch(name, standing[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self):  # such as `metadata`, which is kept here too
            vars(self)[name] = value

    def _space(self, kind: str, agent: Any) -> Any:
        if agent not in (spaces := self._spaces[kind]):
            spaces[agent] = self._call(kind, agent)
        return spaces[agent]

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        driver = self._isolate_link.driver
        answer = self._isolate_link.run(lambda: driver.run(reset_operation(driver, seed, options)))
        return self._take(driver.step_of(answer))

    def _step(self, action: Any) -> Step:
        return self._take(self._isolate_link.step(action))

    def _call(self, name: str, *args: Any) -> Any:
        driver = self._isolate_link.driver
        self._isolate_link.run(driver.send_writes)
        holds, result = self._seen_at == driver.position, self._isolate_link.call(self, name, args, {})
        self._seen_at = driver.position if holds else None
        return result

    def _take(self, step: Step) -> Step:
        self._note(step.info["standing"])
        self._seen_at = self._isolate_link.driver.position
        return step

    def _note(self, standing: dict[str, Any]) -> None:
        self._standing, self._as_of = standing, self._isolate_link.driver.position

    def _now(self) -> dict[str, Any]:
        """Ask again only if something but a step has been done to the session, as by a method or a restore."""
        driver = self._isolate_link.driver
        if self._as_of != driver.position and driver.running:
            self._note(self._isolate_link.session.get("@standing"))
        return self._standing


class AECEnv(_Game, pettingzoo.AECEnv):  # type: ignore[misc]
    """An isolated game whose agents take turns. `copy.deepcopy` forks it."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._reset(seed, options)

    def step(self, action: Any) -> None:
        self._step(action)

    def observe(self, agent: Any) -> Any:
        """The observation of the agent whose turn it is has come with the step."""
        driver = self._isolate_link.driver
        self._isolate_link.run(driver.send_writes)
        if (last := driver.last_answer) and (driver.position == self._seen_at or driver.position[1] == last.seq):
            seen = driver.codec.decode(last.observation)
            if agent in seen:
                return seen[agent]
        return self._call("observe", agent)


class ParallelEnv(_Game, pettingzoo.ParallelEnv):  # type: ignore[misc]
    """An isolated game whose agents all act at once. `copy.deepcopy` forks it."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        step = self._reset(seed, options)
        return step.observation, *step.info["results"]

    def step(self, actions: dict[Any, Any]) -> Any:
        step = self._step(actions)
        return step.observation, *step.info["results"]
