"""Many Gymnasium environments in step, under both Gymnasium's vector and Stable-Baselines3's."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from msgspec import Raw
from msgspec.structs import replace

from isolate._client.lowlevel import Driver, Session, close_many, driver_of, together
from isolate._journal import digest
from isolate._protocol.failures import printable
from isolate._protocol.messages import Stepped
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
from isolate.gym import _link

T = TypeVar("T")
OnFault = Literal["raise", "truncate"]

log = logging.getLogger("isolate")

_FAULTS = (WorkerDied, StepTimeout, ReplayDiverged, EnvError, EncodeError)

OF_ARRAYS = (gymnasium.spaces.Box, gymnasium.spaces.MultiBinary, gymnasium.spaces.MultiDiscrete)
_INTEGERS = frozenset({int, np.int64})
_HEAD = 128  # bytes that are enough for an array's dtype and shape, and for its key


def check_on_fault(on_fault: object) -> None:
    if on_fault not in ("raise", "truncate"):
        raise ConfigError(f"on_fault is 'raise' or 'truncate', not {on_fault!r}.")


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
        self._observation_size = 0
        #: Which have ended, and are yet to be reset.
        self.finished = [False] * len(sessions)

    def __deepcopy__(self, memo: dict[int, Any]) -> Batch:
        twin = Batch(copy.deepcopy(self.sessions, memo), self._on_fault)
        twin._shown = [each and replace(each, observation=Raw(bytes(each.observation))) for each in self._shown]
        twin._next_seeds, twin.finished = dict(self._next_seeds), list(self.finished)
        twin._share(self._observation_size)
        return twin

    def share_observations(self, space: gymnasium.Space[Any]) -> None:
        """Have observations of this space come through shared memory, if they are large."""
        self._share(encoded_size(space))

    def has_started(self, index: int) -> bool:
        return self._shown[index] is not None

    def catch_up(self) -> None:
        """A session may have moved without us: it was restored, or Ctrl-C took its answer."""
        for index, driver in enumerate(self._drivers):
            last = driver.last_answer
            if last is not self._shown[index] and last is not None:
                if last != self._shown[index]:
                    self.finished[index] = last.terminated or last.truncated
                    self._next_seeds.pop(index, None)
                self._shown[index] = last

    def reset(
        self, chosen: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], *, auto: bool = False
    ) -> list[Any]:
        """Return the info of each. Only an `auto` reset has an earlier observation to stand for one that fails."""
        self.catch_up()
        return self._run(chosen, lambda index: self._reset(index, seeds[index], options[index]), auto).infos

    def step(self, actions: Sequence[Any]) -> Outcomes:
        """Step each environment, or reset it if it has finished."""
        drivers, finished = self._drivers, self.finished

        def operation(index: int) -> Any:
            return self._reset(index, None, None) if finished[index] else drivers[index].step_operation(actions[index])

        return self._run(self._everyone, operation, True)

    def observation(self, index: int) -> Any:
        return self._drivers[index].codec.decode(self._shown[index].observation)

    def observations(self, space: gymnasium.Space[Any], stack: Callable[[Any, list[Any]], Any]) -> Any:
        """Return them in new arrays. Those that need decoding are left to `stack`."""
        encoded = [answer.observation for answer in self._shown]
        batch = as_they_lie(space, encoded)
        return stack(space, _decode(self._drivers, encoded)) if batch is None else batch

    def each(self, chosen: Iterable[int], call: Callable[[int, Driver], Coroutine[Any, Any, T]]) -> list[T]:
        """Make a call on these environments side by side. One that is listed twice is called twice, in order."""
        pairs = [(self._drivers[index], self._everyone[index]) for index in chosen]
        results = together(lambda driver, index: call(index, driver), pairs)
        for (driver, _), result in zip(pairs, results, strict=True):
            if isinstance(result, IsolateError):
                raise _link.raisable(driver, result)
        return results  # type: ignore[return-value]

    def close(self) -> None:
        close_many(self.sessions)

    def _share(self, size: int) -> None:
        self._observation_size = size
        for driver in self._drivers:
            driver.share_observations(size)

    def _reset(self, index: int, seed: int | None, options: Any) -> Any:
        seed = self._next_seeds.get(index) if seed is None else seed
        return _link.reset_operation(self._drivers[index], seed, options)

    def _run(self, chosen: Sequence[int], operation: Callable[[int], Any], may_truncate: bool) -> Outcomes:
        pairs = [(self._drivers[index], operation(index)) for index in chosen]
        answers = together(Driver.run, pairs)
        if any(type(answer) is not Stepped for answer in answers):
            self._try_again(chosen, operation, answers)

        rewards, terminated, truncated, infos, errors = [], [], [], [], []
        for index, answer in zip(chosen, answers, strict=True):
            if type(answer) is Stepped:
                self._shown[index] = answer
                self.finished[index] = answer.terminated or answer.truncated
                if self._next_seeds:
                    self._next_seeds.pop(index, None)
            elif may_truncate and self._on_fault == "truncate" and isinstance(answer, _FAULTS):
                answer = self._truncate(index, answer)
            else:
                errors.append(_link.raisable(self._drivers[index], answer))
                continue
            rewards.append(answer.reward)
            terminated.append(answer.terminated)
            truncated.append(answer.truncated)
            infos.append(answer.info)
        if errors:
            raise errors[0]
        drivers = [driver for driver, _ in pairs]
        return Outcomes(_decode(drivers, rewards), terminated, truncated, _decode(drivers, infos))

    def _try_again(self, chosen: Sequence[int], operation: Callable[[int], Any], answers: list[Any]) -> None:
        """A killed session stands at its last good step. One that is over ended in a step that was interrupted."""
        places, pairs = [], []
        for place, (index, answer) in enumerate(zip(chosen, answers, strict=True)):
            driver, is_over = self._drivers[index], isinstance(answer, EpisodeOver)
            if driver.running and (is_over or (isinstance(answer, WorkerDied) and driver.replayable)):
                self.finished[index] |= is_over
                places.append(place)
                pairs.append((driver, operation(index)))
        for place, answer in zip(places, together(Driver.run, pairs), strict=True):
            answers[place] = answer

    def _truncate(self, index: int, fault: IsolateError) -> Stepped:
        """Return the answer that stands for a fault."""
        driver, shown = self._drivers[index], self._shown[index]
        log.warning("An episode is truncated after a fault. %s", printable(str(fault)))
        self.finished[index] = True
        if not isinstance(fault, EnvError | EncodeError):  # a replay would bring back whatever led to it
            seed = self._next_seeds.get(index, driver.seed)
            if driver.seedable:
                self._next_seeds[index] = digest(f"{seed}/{shown.seq}".encode()) % 2**31
            driver.give_up()
        reward, info = driver.codec.encode(0.0), driver.codec.encode({"isolate_fault": str(fault)})
        return replace(shown, reward=reward, terminated=False, truncated=True, info=info)  # type: ignore[no-any-return]


def _decode(drivers: list[Driver], encoded: list[Raw]) -> list[Any]:
    """Decode them as one list, unless some workers are on this machine and others aren't."""
    codecs = {driver.codec for driver in drivers}
    if len(codecs) == 1:
        return codecs.pop().decode_all(encoded)
    return [driver.codec.decode(each) for driver, each in zip(drivers, encoded, strict=True)]


# What many environments gave, as the arrays of one batch.


def encoded_size(space: Any) -> int:
    """Return how many bytes are enough for a member of this space, as far as it is made of arrays."""
    if isinstance(space, gymnasium.spaces.Dict):
        return sum(map(encoded_size, space.spaces.values()))
    if isinstance(space, gymnasium.spaces.Tuple):
        return sum(map(encoded_size, space.spaces))
    return _HEAD + (int(np.prod(space.shape)) * space.dtype.itemsize if type(space) in OF_ARRAYS else 0)


def as_they_lie(space: Any, encoded: list[Raw]) -> Any:
    """Stack observations without decoding them. None unless each is just what its space says."""
    if type(space) is gymnasium.spaces.Dict:
        forms: Any = {key: (part.dtype, part.shape) for key, part in space.spaces.items()}
        return arrays.stack_tables(encoded, forms)
    return arrays.stack(encoded, space.dtype, space.shape) if type(space) in OF_ARRAYS else None


def observations(space: gymnasium.Space[Any], items: Sequence[Any]) -> Any:
    """Stack them as Gymnasium does, in new arrays."""
    if type(space) is gymnasium.spaces.Discrete and _INTEGERS.issuperset(map(type, items)):
        return np.array(items, space.dtype)
    if type(space) is gymnasium.spaces.Dict:
        return {key: observations(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    if type(space) is gymnasium.spaces.Tuple:
        return tuple(observations(part, [item[index] for item in items]) for index, part in enumerate(space.spaces))
    return concatenate(space, items, create_empty_array(space, len(items), np.empty))


def infos(each: Sequence[dict[Any, Any]], add_info: Callable[[Any, Any, int], Any]) -> dict[Any, Any]:
    """Merge them as `add_info` would, one by one. It is left the keys whose values are of mixed or rare kinds."""
    keys: dict[Any, Any] = {}
    for info in each:
        keys.update(info)
    merged: dict[Any, Any] = {}
    for key in keys:
        mask = [key in info for info in each]
        values = [info[key] for info in each if key in info]
        kind, *others = set(map(type, values))
        if others or key == "final_obs" or issubclass(kind, dict | np.ndarray) or f"_{key}" in merged:
            for index, info in enumerate(each):
                if key in info:
                    merged = add_info(merged, {key: info[key]}, index)
            continue
        is_number, has = kind in (int, float, bool) or issubclass(kind, np.number), np.array(mask)
        column = np.zeros(len(each), kind) if is_number else np.full(len(each), None, object)
        column[has] = np.fromiter(values, column.dtype, len(values))
        merged[key], merged[f"_{key}"] = column, has
    return merged
