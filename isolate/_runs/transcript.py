"""What an agent did and saw in an episode: from its recording, from a replay, or else its actions alone."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from isolate import _journal as journal
from isolate._protocol import messages as p
from isolate._values import delta, inert
from isolate.errors import IsolateError

#: An isolated object's episode ends when this is called, with its result for a reward, as in TRL.
REWARD_METHOD = "get_reward"


class Turn(Struct):
    """A reset, whose `action` is None, or a step. A method call of an isolated object counts as a step."""

    action: Any
    observation: Any = None
    reward: Any = None
    terminated: bool = False
    truncated: bool = False
    info: Any = None
    error: str | None = None  # what the environment raised, or how the call killed its worker

    def __getitem__(self, field: str) -> Any:
        return getattr(self, field)


def as_number(reward: Any) -> float:
    if type(reward) is float:
        return reward
    with contextlib.suppress(TypeError, ValueError):  # a reward may be any value, such as a dict
        return float(np.sum(reward))
    return 0.0


def method_of(call: p.AnyCall) -> str | None:
    return call.path if isinstance(call, p.Invoke) and not call.read else None


def is_step(record: journal.Executed | journal.Fatal, is_object: bool) -> bool:
    """Does this call count as one? One that raised doesn't."""
    call = record.call
    counts = isinstance(call, p.StepCall) or (is_object and method_of(call) not in (None, REWARD_METHOD))
    return counts and not isinstance(getattr(record, "outcome", None), str)


def turns(
    path: str, own: range, fatal: Sequence[tuple[int, journal.Fatal]], on_note: Callable[[str], None]
) -> Iterator[Turn]:
    """Yield the turns among these calls of a journal, with each `fatal` one after so many calls.

    `on_note` is told why, if they can have only their actions.
    """
    with journal.Reader(path) as reader:
        header = reader.header
        executed = list(itertools.islice((each for each in reader if isinstance(each, journal.Executed)), own.stop))
    recorded = all(record.seen is not None for record in executed)
    results = _recorded(executed) if recorded else _replayed(path, header, executed, on_note)
    calls: list[tuple[int, journal.Executed | journal.Fatal]] = [*fatal, *enumerate(executed)]
    with contextlib.closing(results):  # type: ignore[type-var]
        for number, record in sorted(calls, key=lambda call: call[0]):
            result = next(results, {}) if isinstance(record, journal.Executed) else {}
            if number >= own.start and (turn := _turn(record, result, header.is_object)):
                yield turn


def action_of(call: p.AnyCall) -> Any:
    if isinstance(call, p.Invoke):
        args, kwargs = inert.decode(call.arguments) or ((), {})
        return {"method": call.path, "args": list(args), "kwargs": kwargs}
    return inert.decode(call.action) if isinstance(call, p.StepCall) else None


def _turn(record: journal.Executed | journal.Fatal, result: dict[str, Any], is_object: bool) -> Turn | None:
    call, fatal = record.call, isinstance(record, journal.Fatal)
    if not (
        isinstance(call, p.Reset | p.UnseededReset | p.StepCall)
        or (isinstance(call, p.Invoke) and (fatal or (is_object and not call.read)))
    ):
        return None
    turn = Turn(
        action_of(call), result.get("observation", result.get("value")), result.get("reward"), info=result.get("info")
    )
    if isinstance(record, journal.Fatal):
        turn.error = f"The worker {record.reason}."
    elif isinstance(record.outcome, tuple):
        turn.terminated, turn.truncated = record.outcome[3:]
    elif isinstance(record.outcome, str):
        turn.error = result.get("error", record.outcome)
    elif method_of(call) == REWARD_METHOD:
        turn.observation, turn.reward, turn.terminated = None, turn.observation, True
    return turn


def _recorded(records: list[journal.Executed]) -> Iterator[dict[str, Any]]:
    latest: dict[int, bytes] = {}
    for record in records:
        seen: Any = record.seen
        latest[seen.stream] = value = delta.joined(latest.get(seen.stream, b""), seen.pieces)
        if seen.error is not None:
            yield {"error": seen.error}
        else:
            yield {
                "observation": inert.decode(value),
                "reward": inert.decode(seen.reward),
                "info": inert.decode(seen.info),
            }


def _replayed(
    path: str, header: journal.Header, records: list[journal.Executed], on_note: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    from isolate._client.lowlevel import client_of  # a recorded run is read with none of the client
    from isolate._runs import replaying

    why_not = _why_not_replay(header, records)
    if why_not is None:
        try:
            for result in replaying.results(client_of(None), path, header, [record.call for record in records]):
                if why_not := result.get("problem"):
                    break
                yield result
            else:
                return
        except IsolateError as error:
            why_not = f"its replay failed: {error}"
    on_note(f"Only its actions are known. It wasn't recorded (record=True), and {why_not}")


def _why_not_replay(header: journal.Header, records: list[journal.Executed]) -> str | None:
    recipe = header.recipe
    if not header.replayable:
        return "it isn't replayable, so it is never executed again."
    parts = (
        getattr(record.call, name, None) for record in records for name in ("action", "kwargs", "value", "arguments")
    )
    if (
        recipe.factory is not None
        or recipe.stored
        or any(map(inert.holds_a_pickle, [*recipe.kwargs.values(), *filter(None, parts)]))
    ):
        return (
            "a replay might open a pickle, which reading never does. `isolate replay` does, if you trust the journal."
        )
    return None
