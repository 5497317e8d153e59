"""Gymnasium environments over OpenEnv, with arrays as JSON."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from openenv.core.env_server.types import Action, EnvironmentMetadata, Observation, State
from pydantic import Field

from isolate._client.lowlevel import Driver, Session
from isolate._spec import Step
from isolate._values.plain import as_json
from isolate.errors import ConfigError
from isolate.openenv._proxy import Proxy


class GymAction(Action):  # type: ignore[misc]
    action: Any = Field(description="A member of the action space, with lists for arrays.")


class GymObservation(Observation):  # type: ignore[misc]
    observation: Any = None
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = Field(default_factory=dict)


class GymProxy(Proxy):
    action_cls = GymAction
    observation_cls = GymObservation
    _name = "gym_env"
    _description: ClassVar[dict[str, Any]]

    @property
    def state(self) -> Any:
        last = self._driver and self._driver.last
        return State(episode_id=self._label, step_count=last.index if last else 0)

    def get_metadata(self) -> Any:
        text = "Actions: {action_space}. Observations: {observation_space}.".format_map(self._description)
        return EnvironmentMetadata(name=str(self._spec.target), description=text, version="1.0.0")

    @classmethod
    def _learn(cls, session: Session) -> None:
        cls._description = session.get("@describe")

    def _reset_arguments(self, label: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(options := kwargs.pop("options", None) or {}, dict):
            raise ConfigError("options must be a JSON object.")
        options = {**options, **kwargs}
        return {"options": options} if options else {}

    def _started(self, driver: Driver, step: Step) -> Any:
        return GymObservation(
            observation=as_json(step.observation),
            reward=float(step.reward),
            done=step.done,
            terminated=step.terminated,
            truncated=step.truncated,
            info=as_json(step.info),
        )

    async def _step(self, action: Any, kwargs: dict[str, Any]) -> Any:
        space = self._description["action_space"]
        try:
            member = _member(space, action.action)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise ConfigError(f"The action doesn't fit {space}: {error}.") from None
        driver = await self._episode()
        return self._started(driver, await driver.step(member))


def _member(space: Any, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _member(part, value[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_member(part, item) for part, item in zip(space.spaces, value, strict=True))
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        if np.asarray(value).dtype.kind not in "biuf":  # numpy would read null as NaN
            raise ValueError("it holds something other than numbers")
        return np.asarray(value, dtype=space.dtype).reshape(space.shape)
    if isinstance(space, spaces.Discrete):
        if value not in space:
            raise ValueError(f"{value!r} is not in it")
        return value
    return space.from_jsonable([value])[0]
