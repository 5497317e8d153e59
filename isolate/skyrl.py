"""Environments for SkyRL, where a hang or a crash costs one rollout and not its batch."""

from __future__ import annotations

from typing import Any, ClassVar

from skyrl_gym import Env
from skyrl_gym.envs.base_text_env import BaseTextEnv

from isolate._client.lowlevel import BaseClient, client_of, drive, open_object
from isolate._objects import classes, faults
from isolate._objects.faults import CRASHES, FAULTS, Fate
from isolate._objects.link import Link
from isolate._objects.remote import Proxy
from isolate._spec import Spec, for_a_model
from isolate._values.plain import as_json
from isolate.errors import SpecError

__all__ = ["environment"]


def environment(cls: type, *, fault_reward: float = 0.0, runtime: BaseClient | None = None, **spec_fields: Any) -> type:
    """Return an `entry_point` for `skyrl_gym.register`. `spec_fields` are those of `Spec`."""
    return _environment(cls, runtime, fault_reward, spec_fields)  # type: ignore[no-any-return]


def _environment(cls: Any, runtime: BaseClient | None, fault_reward: float, spec_fields: dict[str, Any]) -> Any:
    if not (isinstance(cls, type) and Env in cls.__mro__):
        raise SpecError(f"environment() takes a subclass of skyrl_gym.Env, not {cls!r}.")
    members = {
        "_spec": for_a_model(classes.spec_with(cls, spec_fields)),
        "_fault_reward": faults.as_reward(fault_reward),
        "_isolate_origin": classes.Origin(_environment, cls, runtime, (fault_reward, spec_fields)),
        "aggregate_metrics": staticmethod(getattr(cls, "aggregate_metrics", BaseTextEnv.aggregate_metrics)),
    }
    return classes.named_after(cls, _Rollout, members)


class _Rollout(Proxy, BaseTextEnv):  # type: ignore[misc]
    """SkyRL calls the constructor and `get_metrics` on its event loop, so those seldom wait for a worker."""

    _spec: ClassVar[Spec]
    _fault_reward: ClassVar[float]
    _isolate_origin: ClassVar[classes.Origin]
    _isolate_original: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments, self._fate = (args, kwargs), Fate()
        self._link: Any = None
        self._first_position: Any = None
        self._metrics: Any = None  # they come with its last step

    def init(self, prompt: Any) -> Any:
        try:
            return self._begin({"method": "init", "args": (prompt,), "kwargs": {}}, prompt)
        except CRASHES as fault:
            self._fate.after(fault)
            return prompt, {}  # its first step ends it

    def step(self, action: Any) -> Any:
        if not self._fate.lost:
            try:
                result = self._isolate_link.call(self, "step", (action,), {})
                if result.get("done"):
                    self._metrics = self.get_metrics()
                return result
            except FAULTS as fault:
                if self._link is None and not isinstance(fault, CRASHES):
                    raise
                self._fate.after(fault)
        return {"observations": [], "reward": self._fault_reward, "done": True, "metadata": {"fault": True}}

    def get_metrics(self) -> Any:
        has_any = getattr(self._isolate_original, "get_metrics", None) not in (None, BaseTextEnv.get_metrics)
        if self._metrics is None and has_any and self._link is not None and not self._fate.lost:
            try:
                return self._link.call(self, "get_metrics", (), {})
            except FAULTS as fault:
                self._fate.after(fault)
        return self._metrics or {}

    def close(self) -> None:
        if self._link is not None:
            drive(self._link.driver.close(replaced=True))

    def _isolate_keeps(self, name: str) -> bool:
        return name == "spec" or name.startswith("_")  # `make` sets the former

    @property
    def _isolate_link(self) -> Link:  # type: ignore[override]
        if self._link is None:
            self._begin({}, None)
        return self._link  # type: ignore[no-any-return]

    def _begin(self, envelope: dict[str, Any], prompt: Any) -> Any:
        """SkyRL has no seeds, so the row gives one. The rollouts of a group then agree."""
        args, kwargs = self._arguments
        row = as_json(kwargs.get("extras") or {})
        seed = faults.seed_from([row, prompt] if row.get("seed") is None else row["seed"])
        if self._link is not None and self._link.driver.position != self._first_position:  # it must keep what was done
            return self._link.call(self, "init", (prompt,), {})
        self.close()
        session = open_object(client_of(self._isolate_origin.runtime), classes.spec_for(self._spec, args, kwargs), seed)
        self._link = link = Link(session)
        about = {"task": row, "step_method": "step", "fault_reward": self._fault_reward}
        first = link.reset(self, seed, envelope | about)
        session.tag(**faults.tags_of(row))
        self._first_position = link.driver.position
        return first
