"""Many Gymnasium environments in step, under both Gymnasium's vector and Stable-Baselines3's."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Literal, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from isolate._client.lowlevel import Driver, Session, close_many, driver_of, in_turn, run_all, together
from isolate._protocol.failures import printable
from isolate._protocol.messages import Stepped
from isolate._spec import EnvLike, Spec, as_spec
from isolate._values import arrays
from isolate.errors import (
    ConfigError,
    EncodeError,
    EnvError,
    EpisodeOver,
    IsolateError,
    ReplayDiverged,
    StepTimeout,
    WorkerDied,
)
from isolate.gym import _reach

T = TypeVar("T")
OnFault = Literal["raise", "truncate"]
#: An environment's reward, terminated, truncated and info.
Outcome = tuple[Any, bool, bool, Any]

log = logging.getLogger("isolate")

_FAULTS = (WorkerDied, StepTimeout, ReplayDiverged, EnvError, EncodeError)


def check_on_fault(on_fault: object) -> None:
    if on_fault not in ("raise", "truncate"):
        raise ConfigError(f"on_fault is 'raise' or 'truncate', not {on_fault!r}.")


def specs_of(envs: Iterable[EnvLike]) -> list[Spec]:
    """A function that builds a Gymnasium environment counts as replayable, unless its spec says otherwise."""
    return [dataclasses.replace(spec, replayable=spec.replayable is not False) for spec in map(as_spec, envs)]


class Batch:
    """Observations stay encoded until they are stacked, so that most are never decoded one by one."""

    def __init__(self, sessions: list[Session], on_fault: OnFault) -> None:
        self.sessions = sessions
        self._drivers = [driver_of(session) for session in sessions]
        self._truncate = on_fault == "truncate"
        self._shown: list[Any] = [None] * len(sessions)  # the answer whose observation each stands at
        #: Which have ended, and are yet to be reset.
        self.finished = [False] * len(sessions)

    def has_started(self, at: int) -> bool:
        return self._shown[at] is not None

    def reset(
        self, chosen: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], *, auto: bool = False
    ) -> list[Any]:
        """Return the info of each. Only an `auto` reset has an earlier observation to stand for one that fails."""
        answers = self._run(chosen, lambda at: _reach.reset_goal(self._drivers[at], seeds[at], options[at]))
        return [outcome[3] for outcome in self._outcomes(chosen, answers, self._truncate and auto)]

    def step(self, actions: Sequence[Any]) -> list[Outcome]:
        """Step each environment, or reset it if it has finished."""
        drivers, finished, everyone = self._drivers, self.finished, range(len(actions))

        def goal(at: int) -> Any:
            return _reach.reset_goal(drivers[at], None, None) if finished[at] else drivers[at].step_goal(actions[at])

        return self._outcomes(everyone, self._run(everyone, goal), self._truncate)

    def observation(self, at: int) -> Any:
        return self._drivers[at].codec.decode(self._shown[at].observation)

    def observations(self, space: Any) -> Any:
        """Return them as Gymnasium's `concatenate` would, in new arrays."""
        encoded, form = [answer.observation for answer in self._shown], (space.dtype, space.shape)
        if type(space) is gymnasium.spaces.Box and (batch := arrays.stack(encoded, *form)) is not None:
            return batch
        parts = space.spaces.values() if type(space) is gymnasium.spaces.Dict else [space]
        borrow = all(type(part) is gymnasium.spaces.Box for part in parts)  # stacking copies those in any case
        decoders = (driver.borrowing_codec if borrow else driver.codec for driver in self._drivers)
        return _stack(space, [codec.decode(data) for codec, data in zip(decoders, encoded, strict=True)])

    def each(self, chosen: Iterable[int], call: Callable[[int, Driver], Coroutine[Any, Any, T]]) -> list[T]:
        """Make a call on these environments side by side. One that is listed twice is called twice, in order."""
        chosen = [range(len(self._drivers))[at] for at in chosen]
        if len(set(chosen)) < len(chosen):
            return [result for at in chosen for result in self.each([at], call)]
        results = together(self.sessions, lambda: [call(at, self._drivers[at]) for at in chosen])
        for at, result in zip(chosen, results, strict=True):
            if isinstance(result, IsolateError):
                raise _reach.raisable(self._drivers[at], result)
        return results  # type: ignore[return-value]

    def close(self) -> None:
        close_many(self.sessions)

    def _run(self, chosen: Sequence[int], goal: Callable[[int], Any]) -> list[Any]:
        return in_turn(self.sessions, self._run_in_turn, chosen, goal)

    def _run_in_turn(self, chosen: Sequence[int], goal: Callable[[int], Any]) -> list[Any]:
        drivers = self._drivers
        answers = run_all([drivers[at] for at in chosen], list(map(goal, chosen)))
        if set(map(type, answers)) != {Stepped}:
            # One that was killed stands at its last good step. One that is over ended in a step that was interrupted.
            again = {
                place: at
                for place, at in enumerate(chosen)
                if isinstance(answers[place], WorkerDied | EpisodeOver if drivers[at].replayable else EpisodeOver)
                and drivers[at].running
            }
            for place, at in again.items():
                self.finished[at] |= isinstance(answers[place], EpisodeOver)
            retried = run_all([drivers[at] for at in again.values()], list(map(goal, again.values())))
            for place, answer in zip(again, retried, strict=True):
                answers[place] = answer
        return answers

    def _outcomes(self, chosen: Sequence[int], answers: list[Any], truncate: bool) -> list[Outcome]:
        outcomes: list[Outcome] = []
        drivers, shown, finished, error = self._drivers, self._shown, self.finished, None
        for at, answer in zip(chosen, answers, strict=True):
            if type(answer) is Stepped:
                decode, terminated, truncated = drivers[at].codec.decode, answer.terminated, answer.truncated
                shown[at], finished[at] = answer, terminated or truncated
                outcomes.append((decode(answer.reward), terminated, truncated, decode(answer.info)))
            elif truncate and isinstance(answer, _FAULTS):
                finished[at] = True
                log.warning("An episode is truncated after a fault. %s", printable(str(answer)))
                outcomes.append((0.0, False, True, {"isolate_fault": str(answer)}))
            else:
                error = error or _reach.raisable(drivers[at], answer)
        if error is not None:
            raise error
        return outcomes


def _stack(space: gymnasium.Space[Any], items: list[Any]) -> Any:
    if type(space) is gymnasium.spaces.Box:
        batch = np.array(items, dtype=space.dtype)
        if batch.shape[1:] != space.shape:
            raise ValueError(f"An observation of shape {batch.shape[1:]} doesn't fit its space, {space}.")
        return batch
    if type(space) is gymnasium.spaces.Dict:
        return {key: _stack(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    return concatenate(space, items, create_empty_array(space, len(items), np.empty))
