"""Takes a call through a worker: its number, its deadline, its execution, the journal, and only then the answer."""

from __future__ import annotations

import bisect
import os
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from isolate._journal import Outcome
from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import frame
from isolate._protocol.messages import StepCall
from isolate._protocol.status_table import (
    BEGAN,
    BUCKETS,
    CALLS,
    DEADLINE,
    EPISODES,
    IN_CALL,
    JOURNAL_SIZE,
    KILL_PENDING,
    LIMIT,
    OVER,
    RESET_TIMES,
    STEP_TIMES,
    STEPS,
    write_name,
)
from isolate.errors import EpisodeTaken, IsolateError, ProtocolError

from ..forking.process import Process
from ..running.executor import Executor
from ..running.renewal import give_up
from . import notices
from .checkpoints import Checkpoints
from .journaling import Journal

#: Gets each call that has been executed: its bytes, its answer and its outcome.
After = Callable[[memoryview, Any, Outcome], None]

_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
_MOVED = "It has moved to another node. attach() takes it back."


class Calls:
    def __init__(
        self,
        process: Process,
        executor: Executor,
        journal: Journal,
        checkpoints: Checkpoints,
        renew: Callable[[p.Renew], p.Declined | None],
    ) -> None:
        self.executor = executor
        self._process = process
        self._status = process.status
        self._journal = journal
        self._checkpoints = checkpoints
        self._renew = renew
        self._latest: tuple[memoryview | None, Any] = None, None  # the journal's last call and its answer
        self._buffer = bytearray()
        self._started = 0.0
        config = journal.config
        wanted: list[tuple[object, After]] = [
            (config.journals, self._record if config.record else journal.append),
            (config.shared, self._check_still_ours),
            (config.metered, self._meter),
            (checkpoints.wanted, self._count_for_checkpoint),
        ]
        self._after = [after for used, after in wanted if used]

    def take(self, peer: socket.socket, call: Any, raw: memoryview) -> None:
        executor, status = self.executor, self._status
        usual = type(call) is StepCall and call.seq == executor.seq + 1 and len(raw) < self._journal.room
        if not usual and self._answered_at_once(peer, call, raw):
            return
        status[IN_CALL] = 1.0
        status[LIMIT] = timeout = call.timeout or 0.0
        self._started = started = monotonic()
        status[DEADLINE] = deadline = timeout and started + timeout
        try:
            answer, outcome = executor.step(call) if usual else self._execute(call, len(raw))
        except IsolateError as error:
            answer, outcome = p.Failed(executor.seq, failure_of(error)), None
        if outcome is not None:
            status[CALLS], status[STEPS], status[OVER] = executor.seq, executor.index, executor.over
            self._latest = raw, answer
            try:
                for after in self._after:
                    after(raw, answer, outcome)
            except (OSError, EpisodeTaken) as error:
                self._give_up(peer, error)
        status[DEADLINE] = 0.0
        if status[KILL_PENDING] == deadline != 0.0:
            self._process.await_death(deadline)
        status[JOURNAL_SIZE] = self._journal.size
        status[IN_CALL] = 0.0
        if notices.waiting is not None:
            self._send_with_notices(peer, answer)
            return
        try:  # noqa: SIM105 (contextlib.suppress costs a microsecond a step)
            peer.sendall(frame(answer, self._buffer), _QUIETLY)
        except OSError:
            pass  # the caller has gone, and will ask again if it comes back

    def refuse(self, peer: socket.socket, error: IsolateError) -> None:
        self._send_with_notices(peer, p.Failed(self.executor.seq, failure_of(error)))

    def position(self) -> p.Position:
        self._checkpoints.announce()
        return replace(self.executor.position(), notices=notices.take())

    def _answered_at_once(self, peer: socket.socket, call: Any, raw: memoryview) -> bool:
        """Deal with a call that isn't to be executed."""
        kind, expected = type(call), self.executor.seq + 1
        if kind is p.SetLevels:
            notices.set_levels(call.levels)
        elif kind is p.GetPosition:
            self._checkpoints.announce()
            self._send_with_notices(peer, self.executor.position())
        elif call.seq == expected or kind is p.Get or kind is p.Renew:
            return False
        elif raw == self._latest[0]:  # it was sent twice
            self._checkpoints.announce()
            self._send_with_notices(peer, self._latest[1])
        else:
            self.refuse(peer, ProtocolError(f"Call {call.seq} is out of order: {expected} is next."))
        return True

    def _execute(self, call: Any, length: int) -> tuple[Any, Outcome | None]:
        """Execute any call but a step that there is room for. The outcome is None if it isn't to be journaled."""
        executor, journal, kind = self.executor, self._journal, type(call)
        argument = None if kind is StepCall else executor.argument(call)
        if kind is p.Get:
            return executor.execute(call, None)[0], None
        if kind is p.Renew and (declined := self._renew(call)):
            return declined, None
        episode_id = call.episode_id if kind is p.Reset or kind is p.Renew else None
        is_reset = episode_id is not None or kind is p.UnseededReset
        if is_reset or length >= journal.room:
            if kind is p.Reset and journal.has_moved():
                raise EpisodeTaken(_MOVED)
            try:
                journal.prepare(length, is_reset=is_reset, episode_id=episode_id, afresh=kind is p.Renew)
            except OSError as error:
                if kind is not p.Renew:
                    raise journal.unwritable(error) from None
                give_up(executor)  # a new worker will run into the same, and say so
                return p.Declined(executor.seq, closed=True), None
            self._status[JOURNAL_SIZE] = journal.size
        if episode_id is not None:
            write_name(self._process.name, episode_id, call.seed)
            self._status[BEGAN] = self._started
            self._status[EPISODES] += 1
        return executor.step(call) if kind is StepCall else executor.execute(call, argument)

    def _send_with_notices(self, peer: socket.socket, answer: Any) -> None:
        said = notices.take()
        try:
            peer.sendall(frame(replace(answer, notices=said)), _QUIETLY)
        except OSError:
            return
        if said is not None and said.checkpoint:
            self._checkpoints.drop_earlier()

    def _give_up(self, peer: socket.socket, error: OSError | IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        failure = failure_of(self._journal.unwritable(error) if isinstance(error, OSError) else error)
        self._send_with_notices(peer, p.Failed(self.executor.seq - 1, failure, fatal=True))
        os._exit(1)

    # What may follow a call

    def _record(self, raw: memoryview, answer: Any, outcome: Outcome) -> None:
        self._journal.append_recorded(self.executor.adapter.player, raw, answer, outcome)

    def _check_still_ours(self, raw: memoryview, answer: Any, outcome: Outcome) -> None:
        if self._journal.has_moved():
            raise EpisodeTaken(_MOVED)

    def _meter(self, raw: memoryview, answer: Any, outcome: Outcome) -> None:
        if type(answer) is p.Stepped:
            histogram, seconds = STEP_TIMES if answer.index else RESET_TIMES, monotonic() - self._started
            self._status[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
            self._status[histogram + len(BUCKETS)] += seconds

    def _count_for_checkpoint(self, raw: memoryview, answer: Any, outcome: Outcome) -> None:
        checkpoints = self._checkpoints
        checkpoints.due_in = left = checkpoints.due_in - (checkpoints.per_call or monotonic() - self._started)
        if left <= 0:
            checkpoints.make()
