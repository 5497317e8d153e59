"""Many Gymnasium environments in step, under both Gymnasium's vector and Stable-Baselines3's."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Literal, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from isolate._client.lowlevel import Driver, Session, close_many, driver_of, run_all, together, with_locks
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

    def has_started(self, index: int) -> bool:
        return self._shown[index] is not None

    def reset(
        self, chosen: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], *, auto: bool = False
    ) -> list[Any]:
        """Return the info of each. Only an `auto` reset has an earlier observation to stand for one that fails."""
        answers = self._run(
            chosen, lambda index: _reach.reset_operation(self._drivers[index], seeds[index], options[index])
        )
        return [outcome[3] for outcome in self._outcomes(chosen, answers, self._truncate and auto)]

    def step(self, actions: Sequence[Any]) -> list[Outcome]:
        """Step each environment, or reset it if it has finished."""
        drivers, finished, everyone = self._drivers, self.finished, range(len(actions))

        def operation(index: int) -> Any:
            return (
                _reach.reset_operation(drivers[index], None, None)
                if finished[index]
                else drivers[index].step_operation(actions[index])
            )

        return self._outcomes(everyone, self._run(everyone, operation), self._truncate)

    def observation(self, index: int) -> Any:
        return self._drivers[index].codec.decode(self._shown[index].observation)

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
        chosen = [range(len(self._drivers))[index] for index in chosen]
        if len(set(chosen)) < len(chosen):
            return [result for index in chosen for result in self.each([index], call)]
        results = together(self.sessions, lambda: [call(index, self._drivers[index]) for index in chosen])
        for index, result in zip(chosen, results, strict=True):
            if isinstance(result, IsolateError):
                raise _reach.raisable(self._drivers[index], result)
        return results  # type: ignore[return-value]

    def close(self) -> None:
        close_many(self.sessions)

    def _run(self, chosen: Sequence[int], operation: Callable[[int], Any]) -> list[Any]:
        return with_locks(self.sessions, self._run_locked, chosen, operation)

    def _run_locked(self, chosen: Sequence[int], operation: Callable[[int], Any]) -> list[Any]:
        drivers = self._drivers
        answers = run_all([drivers[index] for index in chosen], list(map(operation, chosen)))
        if set(map(type, answers)) != {Stepped}:
            # One that was killed stands at its last good step. One that is over ended in a step that was interrupted.
            again = {
                place: index
                for place, index in enumerate(chosen)
                if isinstance(answers[place], WorkerDied | EpisodeOver if drivers[index].replayable else EpisodeOver)
                and drivers[index].running
            }
            for place, index in again.items():
                self.finished[index] |= isinstance(answers[place], EpisodeOver)
            retried = run_all([drivers[index] for index in again.values()], list(map(operation, again.values())))
            for place, answer in zip(again, retried, strict=True):
                answers[place] = answer
        return answers

    def _outcomes(self, chosen: Sequence[int], answers: list[Any], truncate: bool) -> list[Outcome]:
        outcomes: list[Outcome] = []
        drivers, shown, finished, error = self._drivers, self._shown, self.finished, None
        for index, answer in zip(chosen, answers, strict=True):
            if type(answer) is Stepped:
                decode, terminated, truncated = drivers[index].codec.decode, answer.terminated, answer.truncated
                shown[index], finished[index] = answer, terminated or truncated
                outcomes.append((decode(answer.reward), terminated, truncated, decode(answer.info)))
            elif truncate and isinstance(answer, _FAULTS):
                finished[index] = True
                log.warning("An episode is truncated after a fault. %s", printable(str(answer)))
                outcomes.append((0.0, False, True, {"isolate_fault": str(answer)}))
            else:
                error = error or _reach.raisable(drivers[index], answer)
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
