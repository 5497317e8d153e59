"""Environments for SkyRL, where a hang or a crash costs one rollout and not its batch."""

from __future__ import annotations

import functools
import random
from numbers import Real
from typing import Any, ClassVar

from skyrl_gym import Env
from skyrl_gym.envs.base_text_env import BaseTextEnv

from isolate._client.lowlevel import BaseClient, client_of, drive, open_object
from isolate._objects import classes
from isolate._objects.link import Link
from isolate._objects.remote import Proxy
from isolate._objects.rollout import Rollout, as_reward, lose_unbuilt, seed_from
from isolate._spec import Spec, for_a_model
from isolate._values.plain import as_json
from isolate.errors import ConfigError, SpecError

__all__ = ["LOST_REWARD", "environment"]

#: SkyRL sums each rollout's rewards into its group's baseline, and can leave none out. With no `fault_reward`, a lost
#: rollout's sum is this, which has to be below every honest one.
LOST_REWARD = -1000.0
_LOST = "isolate_fault"  # the one metric of a lost rollout


def environment(
    cls: type, *, fault_reward: float | None = None, runtime: BaseClient | None = None, **spec_fields: Any
) -> type:
    """Return an `entry_point` for `skyrl_gym.register`. `spec_fields` are those of `Spec`."""
    return _environment(cls, runtime, fault_reward, spec_fields)  # type: ignore[no-any-return]


def _environment(cls: Any, runtime: BaseClient | None, fault_reward: float | None, spec_fields: dict[str, Any]) -> Any:
    if not (isinstance(cls, type) and Env in cls.__mro__):
        raise SpecError(f"environment() takes a subclass of skyrl_gym.Env, not {cls!r}.")
    members = {
        "_spec": for_a_model(classes.spec_with(cls, spec_fields)),
        "_fault_reward": as_reward(fault_reward),
        "_isolate_origin": classes.Origin(_environment, cls, runtime, (fault_reward, spec_fields)),
        "aggregate_metrics": staticmethod(functools.partial(_aggregate, cls)),
    }
    return classes.named_after(cls, _Environment, members)


def _aggregate(cls: type, metrics: list[dict[str, Any]]) -> Any:
    """A class's own way counts on the keys that it always gives, so it gets no lost rollout's."""
    honest = [each for each in metrics if _LOST not in each]
    return getattr(cls, "aggregate_metrics", BaseTextEnv.aggregate_metrics)(honest) if honest or not metrics else {}


class _Environment(Proxy, BaseTextEnv):  # type: ignore[misc]
    """SkyRL calls the constructor and `get_metrics` on its event loop, so those seldom wait for a worker."""

    _spec: ClassVar[Spec]
    _fault_reward: ClassVar[float | None]
    _isolate_origin: ClassVar[classes.Origin]
    _isolate_original: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments, self._row = (args, kwargs), as_json(kwargs.get("extras") or {})
        # The trainer has seeded `random`, from which the environment itself would have drawn.
        self._seed = random.getrandbits(31) if self._row.get("seed") is None else seed_from(self._row["seed"])
        self._rollout: Rollout | None = None
        self._first_position: Any = None
        self._metrics: Any = None  # the metrics come with the last step
        self._earned = 0.0
        self._is_unbuilt = False  # its constructor has crashed or hung

    def init(self, prompt: Any) -> Any:
        if self._rollout is not None and self._isolate_link.driver.position != self._first_position:
            result, failed = self._use("init", prompt)  # the environment must keep what was done
        else:
            try:
                result = self._begin({"method": "init", "args": (prompt,), "kwargs": {}})
            except SpecError as error:
                lose_unbuilt(error)
                self._is_unbuilt = True
                return prompt, {}
            failed = self._rollout is None or self._rollout.lost
        return (prompt, {}) if failed else result  # a failed rollout ends at its first step

    def step(self, action: Any) -> Any:
        result, failed = self._use("step", action)
        if failed:
            reward = LOST_REWARD - max(self._earned, 0.0) if self._fault_reward is None else self._fault_reward
            return {"observations": [], "reward": reward, "done": True, "metadata": {"fault": True}}
        self._earned += float(result["reward"]) if isinstance(result.get("reward"), Real) else 0.0
        if result.get("done"):
            self._metrics = self.get_metrics()
            if self._fault_reward is None and self._earned < LOST_REWARD:
                raise ConfigError(f"A rollout has earned {self._earned:g}, less than a lost one. Pass a fault_reward.")
        return result

    def get_metrics(self) -> Any:
        has_any = getattr(self._isolate_original, "get_metrics", None) not in (None, BaseTextEnv.get_metrics)
        if self._is_unbuilt:
            return {_LOST: True}
        if self._metrics is not None or self._rollout is None:
            return self._metrics or {}
        metrics, failed = self._use("get_metrics") if has_any else ({}, self._rollout.lost)
        return {_LOST: True} if failed else metrics

    def close(self) -> None:
        if self._rollout is not None:
            drive(self._rollout.close())

    def _isolate_keeps(self, name: str) -> bool:
        return name == "spec" or name.startswith("_")  # `make` sets the former

    @property
    def _isolate_link(self) -> Link:  # type: ignore[override]
        return self._begun().link

    def _begun(self) -> Rollout:
        if self._rollout is None:
            self._begin({})
        assert self._rollout is not None
        return self._rollout

    def _use(self, name: str, *args: Any) -> tuple[Any, bool]:
        """SkyRL can't tell its model that a call was undone, so any fault ends the rollout."""
        if self._is_unbuilt:
            return None, True
        rollout = self._begun()
        result, failed = rollout.link.run(rollout.use, name, args, {}, None)
        rollout.lost |= failed
        return result, failed

    def _begin(self, envelope: dict[str, Any]) -> Any:
        self.close()
        client, spec = client_of(self._isolate_origin.runtime), classes.spec_for(self._spec, *self._arguments)
        link = Link(open_object(client, spec, self._seed))
        self._rollout = rollout = Rollout(link, self._fault_reward, is_game=False)
        self._is_unbuilt = False
        first = link.run(rollout.begin, self._seed, self._row, envelope | {"task": self._row, "step_method": "step"})
        self._first_position = link.driver.position
        return first
