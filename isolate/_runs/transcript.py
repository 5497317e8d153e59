"""What an agent did and saw in an episode: from its recording, from a replay, or else its actions alone."""

from __future__ import annotations

import atexit
import collections
import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from isolate import _journal as journal
from isolate._journal import earlier
from isolate._protocol import messages as p
from isolate._runs import seats
from isolate._runs.seats import Player
from isolate._values import inert
from isolate._values.results import cleaned
from isolate.errors import IsolateError, JournalError

#: An isolated object's episode ends when this is called, with its result for a reward, as in TRL.
REWARD_METHOD = "get_reward"

_RENAMES = 4
_WITH_NOTHING = p.EncodedSpec("").built_with()

Results = Generator[dict[str, Any], None, None]  # what each call gave
Played = tuple[journal.Executed, dict[str, Any]]  # a call, and what it gave


class Turn(Struct):
    """A reset, whose `action` is None, or a step. A method call of an isolated object counts as a step."""

    action: Any
    observation: Any = None
    reward: Any = None
    terminated: bool = False
    truncated: bool = False
    info: Any = None
    error: str | None = None  # what the environment raised, or how the call killed its worker
    player: Player | None = None  # who acted
    rewards: dict[Player, Any] | None = None  # that it gave each player
    crashed: bool = False
    shown: str | None = None  # the error as a model is told it, where that differs
    by_model: bool = False  # as a call of a rollout's tool, whose observation is the text that its model saw

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def as_number(reward: Any) -> float:
    """Return NaN for a reward that can't be summed, so that it passes for no number."""
    if type(reward) is float or reward is None:
        return reward or 0.0
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # a reward may be any value, such as a dict
        return float(reward if type(reward) is int else np.sum(reward))
    return math.nan


def method_of(call: p.AnyCall) -> str | None:
    return call.path if isinstance(call, p.Invoke) and not call.read else None


def is_step(record: journal.Executed | journal.Fatal, is_object: bool, step_method: str | None = None) -> bool:
    """Does this call count as one? One that raised doesn't."""
    call = record.call
    counts = isinstance(call, p.StepCall) or (
        is_object and _is_turn(call, step_method) and method_of(call) != REWARD_METHOD
    )
    return counts and not isinstance(getattr(record, "outcome", None), str)


def _is_turn(call: p.AnyCall, step_method: str | None) -> bool:
    """Is this a call of an object's method that its agent may have made?"""
    method = method_of(call)
    return (
        method is not None
        and not ((method.startswith("@") and method != "@tool") or _shows_a_reference(call))
        and step_method in (None, method)
    )


def _shows_a_reference(call: p.AnyCall) -> bool:
    return (method := method_of(call) or "").startswith("#") and method.endswith(".__str__")


def open_wherever(path: str, inode: int, is_it: Callable[[journal.Reader], bool] | None = None) -> journal.Reader:
    """Open a journal, which a live run may have renamed since it was listed, or replaced with one that goes on from it.

    Each reset of a kept environment renames it, and so does a later episode with the same id.
    """

    def namesakes() -> Iterator[str]:
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(path)) as entries:
            found = [(each.inode() != inode, each.path) for each in entries]
            stem = path.removesuffix(journal.SUFFIX)
            yield from (each for is_other, each in sorted(found) if not is_other or (is_it and each.startswith(stem)))

    for attempt in range(_RENAMES):
        for candidate in (*namesakes(), path) if attempt else (path,):
            try:
                reader = journal.Reader(candidate)
            except JournalError:
                if os.path.lexists(journal.split_address(candidate)[0]):
                    raise
                continue
            with contextlib.ExitStack() as stack:
                stack.enter_context(reader)
                if is_it(reader) if is_it else attempt or inode in (0, os.fstat(reader.file.fd).st_ino):
                    stack.pop_all()
                    return reader
    raise JournalError(f"The journal {path!r} has been removed since it was listed.")


def first_start(records: Iterable[journal.Record]) -> float | None:
    return next(filter(None, (each.started for each in records if type(each) is journal.Executed)), None)


# The one playback that has stopped between two episodes, and where. It holds a file, and may hold a worker.
_paused: collections.deque[tuple[Playback, int, Iterator[Played]]] = collections.deque(maxlen=1)
atexit.register(_paused.clear)


@dataclass
class Playback:
    """Goes through one journal for all its episodes. Those that are read in order go on from where the last stopped."""

    path: str
    inode: int
    session: str
    is_object: bool
    parameters: dict[str, list[str]]
    owner: str
    replayable: bool
    target: str
    built_with: int | None  # None for a broker's named spec
    replay: bool  # may it be played again with no sandbox?
    calls: int = 0  # that the journal had when it was listed
    started: float | None = None  # the time of the journal's first episode

    @classmethod
    def of(cls, reader: journal.Reader, *, replay: bool = False) -> Playback:
        header, spec = reader.header, reader.header.spec
        return cls(
            reader.path,
            os.fstat(reader.file.fd).st_ino,
            header.session,
            header.is_object,
            header.parameters,
            header.owner,
            header.replayable,
            spec.alias or spec.target,
            None if spec.alias else spec.built_with() if spec.kwargs or spec.factory else _WITH_NOTHING,
            replay,
        )

    def open(self) -> journal.Reader:
        def is_it(reader: journal.Reader) -> bool:
            return reader.header.session == self.session and self.started in (None, first_start(reader))

        self.path = (reader := open_wherever(self.path, self.inode, is_it)).path
        return reader

    def by_name(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments as keywords. Those that the run has no names for are under `args`."""
        names = self.parameters.get(method, [])
        return (
            dict(zip(names, args, strict=False))
            | ({"args": list(args[len(names) :])} if args[len(names) :] else {})
            | kwargs
        )

    def turns(
        self,
        own: range,
        place: int,
        fatal: Sequence[tuple[int, journal.Fatal]],
        step_method: str | None,
        on_note: Callable[[str], None],
    ) -> Iterator[Turn]:
        """Yield the turns among these calls, which begin at `place`, with each `fatal` one after so many calls.

        `on_note` is told why, if they can have only their actions.
        """
        latest: Turn | None = None
        to_move, noted = None, False
        for record, result in self._with_crashes(own, place, fatal):
            if "note" in result and not noted:
                noted = True
                on_note(result["note"])
            if turn := _turn(record, result, self.is_object, step_method):
                if latest is not None:
                    turn.player = to_move
                    yield latest
                to_move, latest = to_move if turn.error else seats.to_move(turn.info), _with_seats(turn)
            elif latest and _shows_a_reference(record.call) and isinstance(text := _value_in(result), str):
                latest.observation = cleaned(text)
            elif latest and method_of(record.call) == "@observe" and (seen := _value_in(result)):
                # The caller changed the game, as `add_observation` does, and its agent saw that too.
                is_raw = isinstance(seen[1], list) and isinstance(latest.observation, list)
                latest.observation = latest.observation + seen[1] if is_raw else seen[1]
        yield from filter(None, [latest])

    def _with_crashes(
        self, own: range, place: int, fatal: Sequence[tuple[int, journal.Fatal]]
    ) -> Iterator[tuple[Any, Any]]:
        alone = self._alone(own, place) if own.start else None
        at, played = self._resume(own.start) if alone is None else (own.start, _recorded(iter(alone)))
        crashes = collections.deque(sorted(fatal, key=lambda crash: crash[0]))
        for number, each in zip(range(at, own.stop), played, strict=False):
            while crashes and crashes[0][0] <= number:
                yield crashes.popleft()[1], {}
            if number >= own.start:
                yield each
        if own.stop < self.calls and alone is None:
            _paused.append((self, own.stop, played))
        yield from ((record, {}) for _, record in crashes)

    def _alone(self, own: range, place: int) -> list[journal.Executed] | None:
        """Return an episode's records, if they can be read without those of the episodes before it."""
        with self.open() as whole:
            if whole.place or os.fstat(whole.file.fd).st_ino != self.inode:  # in another file, it has another place
                return None
            with journal.Reader(whole.path, place, fd=whole.file.fd) as reader:
                records = list(itertools.islice((each for each in reader if type(each) is journal.Executed), len(own)))
        firsts = {each.recorded.stream: each.recorded for each in reversed(records) if each.recorded}
        quotes = any(type(piece) is not bytes for seen in firsts.values() for piece in seen.pieces)
        return records if all(each.recorded for each in records) and not quotes else None

    def _resume(self, start: int) -> tuple[int, Iterator[Played]]:
        with contextlib.suppress(IndexError):
            playback, at, played = _paused.pop()
            if playback is self and at <= start:
                return at, played
        return 0, _played(self)


def action_of(call: p.AnyCall) -> Any:
    if isinstance(call, p.Invoke):
        args, kwargs = inert.decode(call.arguments) or ((), {})
        if call.path == "@tool":  # a tool's arguments were checked in the worker
            return _tool_call(*args)
        if call.form is not None and call.form.asked is not None:
            return _tool_call(call.path, call.form.asked)
        return {"method": call.path, "args": list(args), "kwargs": kwargs}
    return inert.decode(call.action) if isinstance(call, p.StepCall) else None


def _with_seats(turn: Turn) -> Turn:
    turn.rewards = seats.rewards_in(turn.info)
    if seats.is_of_pettingzoo(turn.info):  # whose own reward is the sum of all players'
        turn.reward = None if turn.player is None else (turn.rewards or {}).get(turn.player)
    return turn


def _refused(call: p.Tag) -> Turn | None:
    """Return the turn of a model's call that its environment never got."""
    if journal.ASKED not in (tags := inert.decode(call.tags)):
        return None
    return Turn(_tool_call(*tags[journal.ASKED]), error=tags[journal.SHOWN], by_model=True)


def _tool_call(name: str, given: object) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) else given
    return {"method": name, "args": [], "kwargs": given if isinstance(given, dict) else {}}


def _value_in(result: dict[str, Any]) -> Any:
    return result.get("observation", result.get("value"))


def _turn(
    record: journal.Executed | journal.Fatal, result: dict[str, Any], is_object: bool, step_method: str | None
) -> Turn | None:
    call = record.call
    if isinstance(call, p.Tag):
        return _refused(call) if is_object else None
    if isinstance(call, p.Invoke):
        if not (isinstance(record, journal.Fatal) or (is_object and _is_turn(call, step_method))):
            return None
    elif not isinstance(call, (*p.RESETS, p.StepCall)):
        return None
    turn = Turn(action_of(call), _value_in(result), result.get("reward"), info=result.get("info"))
    turn.by_model = isinstance(call, p.Invoke) and call.form is not None
    if isinstance(record, journal.Fatal):
        turn.error, turn.crashed = f"The worker {record.reason}.", True
    elif isinstance(record.outcome, tuple):
        turn.terminated, turn.truncated = record.outcome[3:]
    elif isinstance(record.outcome, str):
        turn.error, turn.shown = result.get("error", record.outcome), result.get("shown")
    elif method_of(call) == REWARD_METHOD:
        turn.observation, turn.reward, turn.terminated = None, turn.observation, True
    elif step_method and isinstance(step := turn.observation, dict):  # SkyRL's
        turn.observation, turn.reward, turn.info = map(step.get, ("observations", "reward", "metadata"))
        turn.terminated = bool(step.get("done"))
    return turn


def _played(playback: Playback) -> Iterator[Played]:
    with playback.open() as reader:

        def executed() -> Iterator[journal.Executed]:
            return itertools.islice((each for each in reader if isinstance(each, journal.Executed)), playback.calls)

        if all(record.recorded is not None for record in executed()):
            yield from _recorded(executed())
        else:
            with contextlib.closing(_replayed(reader.path, reader.header, executed, playback.replay)) as results:
                yield from zip(executed(), results, strict=False)


def _recorded(records: Iterator[journal.Executed]) -> Iterator[Played]:
    values = journal.RecordedValues()
    for record in records:
        seen: Any = record.recorded
        value = values.next(seen)
        if seen.error is not None:
            yield (
                record,
                {"error": seen.error, "shown": earlier.as_shown(seen.error) if seen.shown is None else seen.shown},
            )
        else:
            parts = {"observation": value, "reward": seen.reward, "info": seen.info}
            yield record, {name: inert.decode(part) for name, part in parts.items()}


def _replayed(
    path: str, header: journal.Header, executed: Callable[[], Iterator[journal.Executed]], is_asked: bool
) -> Results:
    from isolate._runs import replaying  # a recorded run is read with none of the client

    spec = replaying.spec_for(path, header)
    why_not = _why_not_replay(spec, header.replayable, executed())
    if why_not is None:
        is_open = is_asked or (spec.target.startswith("textarena:") and spec.factory is None and not spec.sandbox)
        try:
            spec, calls = spec if is_asked else replaying.harmless(spec, is_open), (each.call for each in executed())
            for result in replaying.results(replaying.reading_client(os.getpid()), path, spec, calls):
                if why_not := result.get("problem"):
                    break
                yield result
        except IsolateError as error:
            why_not = f"its replay failed: {error}"
        if not is_open:
            why_not = f"{why_not} That was in a sandbox with no network. --replay, or replay=True, goes without one."
    yield from itertools.repeat(
        {"note": f"Only its actions are known. It wasn't recorded (record=True), and {why_not}"}
    )


def _why_not_replay(spec: p.EncodedSpec, replayable: bool, records: Iterator[journal.Executed]) -> str | None:
    if not replayable:
        return "it isn't replayable, so it is never executed again."
    try:
        large = [spec.file_of(name).read_bytes() for name in spec.stored if name]
    except OSError as error:
        return f"a large argument of it can't be read: {error.strerror}."
    parts = (
        getattr(record.call, name, None) for record in records for name in ("action", "kwargs", "value", "arguments")
    )
    values = filter(None, itertools.chain(spec.kwargs.values(), large, parts))
    if spec.factory is not None or any(map(inert.holds_a_pickle, values)):
        return (
            "a replay might open a pickle, which reading never does. `isolate replay` does, if you trust the journal."
        )
    return None
