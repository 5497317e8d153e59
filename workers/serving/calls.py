"""Takes a call through a worker: its number, its deadline, its execution, the journal, and only then the answer."""

from __future__ import annotations

import bisect
from time import monotonic
from typing import Any, Protocol

from msgspec.structs import replace

from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._protocol.status_table import (
    BEGAN,
    BUCKETS,
    CALLS,
    DEADLINE,
    EPISODES,
    IN_CALL,
    KILL_PENDING,
    LIMIT,
    OVER,
    RESET_TIMES,
    STEP_TIMES,
    STEPS,
)
from isolate.errors import EpisodeTaken, IsolateError, ProtocolError

from ..forking.process import Process
from ..running.executor import Executor
from ..running.renewal import give_up
from . import notices
from .checkpoints import Checkpoints
from .journaling import Journal

_JOURNALED = frozenset({p.StepCall, p.Invoke, p.Reset, p.UnseededReset, p.Set, p.Tag})
_RESETS = frozenset({p.Reset, p.Renew, p.UnseededReset})


class Life(Protocol):
    """What a worker does between one environment and the next. Each returns None if it went as asked."""

    def renew(self, call: p.Renew) -> p.Declined | None: ...
    def rest(self, call: p.Rest) -> p.Declined | None: ...
    def reopen(self, call: p.Reopen) -> p.Declined | None: ...
    def publish(self, episode_id: str | None, seed: int | None) -> None: ...


class Calls:
    def __init__(
        self, process: Process, executor: Executor, journal: Journal, checkpoints: Checkpoints, life: Life
    ) -> None:
        self.executor = executor
        self._process = process
        self._status = process.status
        self._journal = journal
        self._checkpoints = checkpoints
        self._life = life
        self._metered = journal.config.metered
        self._latest_call: memoryview | None = None  # in the journal
        self._latest_answer: Any = None

    def answer(self, call: Any, raw: memoryview) -> p.AnyAnswer | None:
        """Return what is to be sent back. After a `Failed` that is `fatal`, the worker must exit."""
        kind, executor, status = type(call), self.executor, self._status
        is_next = (kind in _JOURNALED and call.seq == executor.seq + 1) or kind is p.Renew
        if not is_next and kind not in (p.Get, p.Rest, p.Reopen):
            return self._answer_at_once(call, raw)
        started = monotonic()
        deadline = started + call.timeout if call.timeout else 0.0
        status[IN_CALL] = 1.0
        status[LIMIT] = call.timeout or 0.0
        status[DEADLINE] = deadline
        try:
            answer = self._execute(call, raw, started) if is_next else self._execute_unjournaled(call)
        except IsolateError as error:
            answer = self.refusal(error)
        status[DEADLINE] = 0.0
        if deadline and status[KILL_PENDING] == deadline:
            self._process.await_death(deadline)
        status[IN_CALL] = 0.0
        return answer if notices.waiting is None else replace(answer, notices=notices.take())

    def refusal(self, error: IsolateError) -> p.Failed:
        return p.Failed(self.executor.seq, failure_of(error))

    def position(self) -> p.Position:
        self._checkpoints.announce()
        return replace(self.executor.position(), notices=notices.take())

    def after_sending(self, said: p.Notices) -> None:
        if said.checkpoint:
            self._checkpoints.drop_earlier()

    def _execute(self, call: Any, raw: memoryview, started: float) -> p.AnyAnswer:
        """Raises only if nothing has been executed."""
        executor, journal, status = self.executor, self._journal, self._status
        argument = executor.argument(call)
        if type(call) is p.Renew and (declined := self._life.renew(call)):
            return declined
        try:
            if type(call) in _RESETS:
                self._prepare_reset(call, len(raw), started)
            else:
                journal.make_room(len(raw))
        except OSError as error:
            if type(call) is not p.Renew:
                raise journal.unwritable(error) from None
            give_up(executor)  # a new worker will run into the same, and say so
            return p.Declined(executor.seq, closed=True)

        answer, outcome = executor.execute(call, argument)
        status[CALLS] = executor.seq
        status[STEPS] = executor.index
        status[OVER] = executor.over
        try:
            journal.append(raw, answer, outcome, executor.adapter.player)
        except (OSError, EpisodeTaken) as error:  # the environment has moved and the journal hasn't
            cause = journal.unwritable(error) if isinstance(error, OSError) else error
            return p.Failed(executor.seq - 1, failure_of(cause), fatal=True)
        self._latest_call, self._latest_answer = raw, answer

        seconds = monotonic() - started
        if self._metered and type(answer) is p.Stepped:
            self._meter(STEP_TIMES if answer.index else RESET_TIMES, seconds)
        self._checkpoints.count(seconds)
        return answer

    def _prepare_reset(self, call: p.Reset | p.UnseededReset, length: int, started: float) -> None:
        if isinstance(call, p.Reset):
            self._journal.begin_episode(call, length, afresh=not self.executor.seq)
            self._status[BEGAN] = started
            self._status[EPISODES] += 1
            self._life.publish(call.episode_id, call.seed)
        else:
            self._journal.make_room(length)
        self._journal.note_start()

    def _execute_unjournaled(self, call: p.Get | p.Rest | p.Reopen) -> p.AnyAnswer:
        if isinstance(call, p.Get):
            return self.executor.execute(call, None)[0]
        self._latest_call = None
        declined = self._life.rest(call) if isinstance(call, p.Rest) else self._life.reopen(call)
        return declined or p.Returned(0, p.NOTHING)

    def _answer_at_once(self, call: Any, raw: memoryview) -> p.AnyAnswer | None:
        """Deal with a call that isn't to be executed."""
        if type(call) is p.SetLevels:
            notices.set_levels(call.levels)
            return None
        if type(call) is p.GetPosition:
            return self.position()
        if raw == self._latest_call:  # it was sent twice
            self._checkpoints.announce()
            return replace(self._latest_answer, notices=notices.take())  # type: ignore[no-any-return]
        return self.refusal(ProtocolError(f"Call {call.seq} is out of order: {self.executor.seq + 1} is next."))

    def _meter(self, histogram: int, seconds: float) -> None:
        self._status[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
        self._status[histogram + len(BUCKETS)] += seconds
