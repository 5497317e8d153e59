"""Many Gymnasium environments in step, under both Gymnasium's vector and Stable-Baselines3's."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not, or_
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from isolate._client.lowlevel import Driver, Session, close_many, driver_of, together
from isolate._journal import digest
from isolate._protocol.failures import printable
from isolate._protocol.messages import StepCall, Stepped
from isolate._spec import EnvLike, Spec, as_spec
from isolate._values.codec import Codec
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
from isolate.gym import _link, _stacking

T = TypeVar("T")
OnFault = Literal["raise", "truncate"]

log = logging.getLogger("isolate")

_FAULTS = (WorkerDied, StepTimeout, ReplayDiverged, EnvError, EncodeError)
_STEPPED = frozenset({Stepped})
_codec, _last = attrgetter("codec"), attrgetter("machine.last")
_step_timeout = attrgetter("machine.capabilities.step_timeout")
_observation, _reward, _info = attrgetter("observation"), attrgetter("reward"), attrgetter("info")
_terminated, _truncated = attrgetter("terminated"), attrgetter("truncated")


def check_on_fault(on_fault: object) -> None:
    if on_fault not in ("raise", "truncate"):
        raise ConfigError(f"on_fault is 'raise' or 'truncate', not {on_fault!r}.")


def specs_of(envs: Iterable[EnvLike]) -> list[Spec]:
    """A function that builds a Gymnasium environment counts as replayable, unless its spec says otherwise."""
    return [dataclasses.replace(spec, replayable=spec.replayable is not False) for spec in map(as_spec, envs)]


class Outcomes(NamedTuple):
    rewards: list[Any]
    terminated: list[bool]
    truncated: list[bool]
    infos: list[Any]


class Batch:
    """Answers stay encoded until they are stacked, so that most are never decoded one by one."""

    def __init__(self, sessions: list[Session], on_fault: OnFault) -> None:
        self.sessions = sessions
        self._on_fault = on_fault
        self._drivers = [driver_of(session) for session in sessions]
        self._everyone = range(len(sessions))
        self._shown: list[Any] = [None] * len(sessions)  # the answer whose observation each stands at
        self._next_seeds: dict[int, int] = {}  # of those whose episodes have been given up
        #: Which have ended, and are yet to be reset.
        self.finished = [False] * len(sessions)

    def __deepcopy__(self, memo: dict[int, Any]) -> Batch:
        twin = Batch(copy.deepcopy(self.sessions, memo), self._on_fault)
        twin._shown, twin._next_seeds, twin.finished = list(self._shown), dict(self._next_seeds), list(self.finished)
        return twin

    def has_started(self, index: int) -> bool:
        return self._shown[index] is not None

    def catch_up(self) -> None:
        """A session may have moved without us: it was restored, or Ctrl-C took its answer."""
        if any(map(is_not, map(_last, self._drivers), self._shown)):
            for index, last in enumerate(map(_last, self._drivers)):
                if last is not None and last != self._shown[index]:
                    self.finished[index] = last.terminated or last.truncated
                    self._next_seeds.pop(index, None)
                self._shown[index] = last or self._shown[index]

    def reset(
        self, chosen: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], *, auto: bool = False
    ) -> list[Any]:
        """Return the info of each. Only an `auto` reset has an earlier observation to stand for one that fails."""
        self.catch_up()
        answers = self._run(chosen, lambda: [self._reset(index, seeds[index], options[index]) for index in chosen])
        return self._outcomes(chosen, answers, auto).infos

    def step(self, actions: Sequence[Any]) -> Outcomes:
        """Step each environment, or reset it if it has finished."""
        return self._outcomes(self._everyone, self._run(self._everyone, lambda: self._steps(actions)), True)

    def observation(self, index: int) -> Any:
        return self._drivers[index].codec.decode(self._shown[index].observation)

    def observations(self, space: Any, stack: Callable[[Any, list[Any]], Any]) -> Any:
        """Return them in new arrays. Those that need decoding are left to `stack`."""
        encoded = list(map(_observation, self._shown))
        batch = _stacking.as_they_lie(space, encoded)
        return stack(space, _decode(self._drivers, encoded)) if batch is None else batch

    def each(self, chosen: Iterable[int], call: Callable[[int, Driver], Coroutine[Any, Any, T]]) -> list[T]:
        """Make a call on these environments side by side. One that is listed twice is called twice, in order."""
        chosen = [self._everyone[index] for index in chosen]
        results = together(
            lambda driver, index: call(index, driver), [(self._drivers[index], index) for index in chosen]
        )
        for index, result in zip(chosen, results, strict=True):
            if isinstance(result, IsolateError):
                raise _link.raisable(self._drivers[index], result)
        return results  # type: ignore[return-value]

    def close(self) -> None:
        close_many(self.sessions)

    def _steps(self, actions: Sequence[Any]) -> list[Any]:
        drivers, finished = self._drivers, self.finished
        try:
            encoded = list(map(Codec.encode, map(_codec, drivers), actions))
            operations: list[Any] = list(map(StepCall, repeat(0), map(_step_timeout, drivers), encoded))
        except EncodeError:  # this says which, and passes over an action that is never used
            operations = [finished[index] or drivers[index].step_operation(actions[index]) for index in self._everyone]
        for index in compress(self._everyone, finished):
            operations[index] = self._reset(index, None, None)
        return operations

    def _reset(self, index: int, seed: int | None, options: Any) -> Any:
        return _link.reset_operation(
            self._drivers[index], self._next_seeds.get(index) if seed is None else seed, options
        )

    def _run(self, chosen: Sequence[int], operations: Callable[[], list[Any]]) -> list[Any]:
        drivers = list(map(self._drivers.__getitem__, chosen))
        answers = together(Driver.run, list(zip(drivers, operations())))
        if _STEPPED.issuperset(map(type, answers)):
            return answers
        # One that was killed stands at its last good step. One that is over ended in a step that was interrupted.
        again = [
            place
            for place, (driver, answer) in enumerate(zip(drivers, answers, strict=True))
            if isinstance(answer, WorkerDied | EpisodeOver if driver.replayable else EpisodeOver) and driver.running
        ]
        for place in again:
            self.finished[chosen[place]] |= isinstance(answers[place], EpisodeOver)
        anew = operations()
        retried = together(Driver.run, [(drivers[place], anew[place]) for place in again])
        for place, answer in zip(again, retried, strict=True):
            answers[place] = answer
        return answers

    def _outcomes(self, chosen: Sequence[int], answers: list[Any], may_truncate: bool) -> Outcomes:
        usual = _STEPPED.issuperset(map(type, answers)) and not self._next_seeds
        if usual and chosen == self._everyone:
            drivers, self._shown = self._drivers, answers
            self.finished = list(map(or_, map(_terminated, answers), map(_truncated, answers)))
        else:
            drivers = [self._drivers[index] for index in chosen]
            answers = [self._note(index, answer, may_truncate) for index, answer in zip(chosen, answers, strict=True)]
            for driver, answer in zip(drivers, answers, strict=True):
                if isinstance(answer, IsolateError):
                    raise _link.raisable(driver, answer)
        rewards, infos = _decode(drivers, list(map(_reward, answers))), _decode(drivers, list(map(_info, answers)))
        return Outcomes(rewards, list(map(_terminated, answers)), list(map(_truncated, answers)), infos)

    def _note(self, index: int, answer: Any, may_truncate: bool) -> Any:
        """Return the answer, or the one that stands for a fault, or the error."""
        driver = self._drivers[index]
        if type(answer) is Stepped:
            self._shown[index], self.finished[index] = answer, answer.terminated or answer.truncated
            self._next_seeds.pop(index, None)
        elif may_truncate and self._on_fault == "truncate" and isinstance(answer, _FAULTS):
            log.warning("An episode is truncated after a fault. %s", printable(str(answer)))
            self.finished[index] = True
            if not isinstance(answer, EnvError | EncodeError):  # a replay would bring back whatever led to it
                seed = self._next_seeds.get(index, driver.seed)
                if driver.seedable:
                    self._next_seeds[index] = digest(f"{seed}/{self._shown[index].seq}".encode()) % 2**31
                driver.machine.give_up()
            reward, info = driver.codec.encode(0.0), driver.codec.encode({"isolate_fault": str(answer)})
            return replace(self._shown[index], reward=reward, terminated=False, truncated=True, info=info)
        return answer


def _decode(drivers: list[Driver], encoded: list[Raw]) -> list[Any]:
    """Decode them as one list, unless some workers are on this machine and others aren't."""
    codecs = list(map(_codec, drivers))
    return codecs[0].decode_all(encoded) if len(set(codecs)) == 1 else list(map(Codec.decode, codecs, encoded))
