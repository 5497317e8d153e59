"""A session as a state machine with no I/O: an event goes in, and the next action comes out.

An event is what the caller wants, or what came of the last action. An action is one of:

- a call, to be sent to the worker;
- a request, to be sent to the broker;
- an error, to be raised;
- an answer or a reply, which is the caller's result.

`MOVES` has every legal move, and `what_is_kept` is the one place that decides what a reset keeps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from isolate._protocol import messages as p
from isolate._protocol.failures import about, error_of, plain_message
from isolate.errors import (
    AtCapacity,
    BrokerUnavailable,
    EpisodeExists,
    EpisodeOver,
    EpisodeTaken,
    IsolateError,
    NotAllowed,
    NotReplayable,
    ReplayDiverged,
    SeedError,
    UnknownEpisode,
)

#: How many workers one call may find dead, through no fault of its own, before it gives up.
ATTEMPTS = 8
_VANISHED = p.Failure("WorkerDied", "The worker is gone: its broker stopped, its node was lost or its lease ran out.")
_START = p.Position(0, None, None, None)
_NOT_REPLAYABLE = "The episode isn't replayable, so it is never executed again. Call reset()."
_NO_JOURNAL = (
    "Its journal can't be found: that takes a state_dir which outlasts the broker, on shared storage in a cluster. "
    "Or another session attached to it and closed it. Call reset()."
)
_BUILT_TOO_EARLY = (
    "The environment drew random numbers as it was built, before this seed was known. It can't be built again, since a "
    "method has been called on it. Call reset() before that method, or pass replayable=True if it may be called twice."
)
_CHANGES_LOST = "What it was to carry into the next episode is lost: reset() starts from a new environment."

Kept = Literal["new", "renewed", "continued"]
Result = p.Answer | p.WorkerAssigned | p.WorkersAssigned | p.Point
Action = p.AnyCall | p.Request | IsolateError | Result


# What a caller may want, besides a plain call, whose `seq` the machine fills in.


class Open(Struct):
    seed: int


class Attach(Struct):
    episode_id: str


class StartEpisode(Struct):
    seed: int | None  # None if the environment forbids seeds
    build_seed: int  # the same, or any if there is none
    episode_id: str
    chosen: bool  # the id is the caller's, so it may be in use
    kwargs: Raw
    extra_query: str | None = None
    reseed: bool = True  # False for Gymnasium's unseeded reset


class Change(Struct):
    """A call whose effect is meant to outlast resets."""

    call: p.Set | p.Invoke
    repeatable: bool = True  # if the change can't be made again on a new environment, this one has to stay
    settings: tuple[p.Set, ...] = ()  # what is made again then, if that isn't the call itself


class Fork(Struct):
    children: list[tuple[str, str]]


class TakeSnapshot(Struct):
    name: str


class Rewind(Struct):
    """Go to a snapshot, and start a branch there."""

    point: p.Point
    episode_id: str | None  # the branch's, unless the snapshot is from before the first reset
    history: History


# What else may happen, besides an answer or a reply.


class Refused(Struct):
    """The last action failed, with this error."""

    error: IsolateError
    notices: None = None


class Cancel(Struct):
    """The caller stopped waiting, so the last action may or may not take effect."""


Operation = Open | Attach | StartEpisode | Change | Fork | TakeSnapshot | Rewind | p.AnyCall


class History(Struct):
    """What has happened to a session's environment."""

    calls: int = 0  # in its journal
    was_reset: bool = False
    running: bool = False  # the session has an episode that calls can reach, be it at its last step
    changed: bool = False  # for good, so that resets go on with it
    irreplaceable: bool = False  # by a call before its first reset, which mustn't be made again
    settings: tuple[p.Set | p.Invoke, ...] = ()  # which are made again on each new environment
    prepared: tuple[p.Set | p.Invoke, ...] = ()  # what its first episode starts from, in order, settings included
    lacking: tuple[p.Set | p.Invoke, ...] = ()  # those that were made on an earlier environment, and not yet on this
    reopened: p.Stepped | None = None  # the end of an episode, since when a change may have put an earlier state back


def what_is_kept(capabilities: p.Capabilities, history: History, reset: StartEpisode) -> Kept:
    """Say what this reset keeps: nothing, the process, or the process and the environment in it."""
    if not reset.reseed and history.running:
        return "continued"
    carries = capabilities.reuse_worker or history.changed
    if history.was_reset:
        if carries:
            return "continued"
    elif history.irreplaceable or (_fits(capabilities, reset) and not (history.calls and reset.reseed)):
        return "continued"
    return "renewed" if capabilities.renewable and not carries else "new"


def _fits(capabilities: p.Capabilities, reset: StartEpisode) -> bool:
    """Was the environment built as this reset's seed would have it?"""
    return capabilities.prebuilt or capabilities.built_under == reset.build_seed


def _not_overwritten(settings: tuple[Any, ...], call: p.Set | p.Invoke) -> tuple[Any, ...]:
    return tuple(each for each in settings if not _subject(each).startswith(_subject(call)))


def _subject(call: p.Set | p.Invoke) -> str:
    return f"{call.path}{getattr(call, 'edit', None) or ''}."


class Machine:
    def __init__(self, session: str, spec: p.EncodedSpec) -> None:
        self.session = session
        self.spec = spec
        self.state = "empty"
        self.capabilities: p.Capabilities
        self.history = History()
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: p.Stepped | None = None
        self.pid: int | None = None
        #: Why the session is closed. Any thread may set it, at any moment.
        self.closed: str | None = None
        #: For the log, once the driver has taken it.
        self.warning: str | None = None
        self._operation: Any = None
        self._attempts = 0  # of the operation, that found a worker dead
        self._claimed = False  # the operation's id is reserved
        self._call: Any = None  # the latest
        self._ended: tuple[type[IsolateError], str] | None = None  # why nothing but a reset works
        self._unanswered: p.AnyCall | None = None  # by a broker that fell silent
        self._renamed: str | None = None  # the id of a reset that was never answered
        self._fatal: tuple[str | None, int] | None = None  # the episode and call of an unseeded reset that died
        self._checkpoint: int | None = None  # how many calls the checkpoint has
        self._no_checkpoint: str | None = None  # why the latest that was due wasn't made
        self._rewind: Rewind  # the latest
        self._before = "empty"  # the state that a refused `Begin` or `Rewind` goes back to
        self._build_seed = 0
        self._warm: p.WorkerAssigned  # as its first session got it

    def start(self, operation: Operation) -> Action:
        """Take up what the caller wants. If an earlier operation is unfinished, that was cancelled."""
        if self.state not in AT_REST:
            self.handle(Cancel())
        self._operation, self._attempts, self._claimed = operation, 0, False
        return MOVES["closed" if self.closed else self.state][type(operation)](self, operation)

    def handle(self, event: Operation | p.Reply | p.AnyAnswer | p.Gone | Cancel) -> Action:
        return MOVES["closed" if self.closed else self.state][type(event)](self, event)

    def inherit(self, parent: Machine, assigned: p.WorkerAssigned) -> None:
        """Start as a fork."""
        self._take(assigned)
        self._take_history(parent.history)

    def take_warm(self, assigned: p.WorkerAssigned) -> None:
        """Start with a worker that an earlier session has left at rest."""
        self.state, self._warm = "warm", assigned

    @property
    def may_rest(self) -> bool:
        """Could its worker serve another session once this one is closed?"""
        return self.state == "idle" and self.capabilities.renewable and not self.spec.checkpoint

    def give_up(self) -> None:
        """The episode isn't wanted any more, so no reset is to go on from it unless something has to last."""
        self.history.running, self.last = False, None

    def wants_id(self, request: p.Request) -> bool:
        """Does this request ask for an id that the caller chose?"""
        return (
            isinstance(request, p.Begin | p.Claim)
            and isinstance(self._operation, StartEpisode)
            and self._operation.chosen
        )

    def refusal(self, event: object = None) -> IsolateError:
        """Say why the session can't take a call."""
        reason = "It has ended. Call reset() to start another." if self.last else "Call reset() to start an episode."
        kind, reason = (EpisodeOver, self.closed) if self.closed else self._ended or (EpisodeOver, reason)
        return about(kind(reason), self.episode_id)

    # From a state at rest

    def _send(self, call: Any) -> Action:
        last = self.last
        if last is None:
            if type(call) in _NEED_AN_EPISODE:
                return self.refusal()
        elif (last.terminated or last.truncated) and type(call) is p.StepCall and last is not self.history.reopened:
            return self.refusal()
        call.seq = self.history.calls + 1
        self._call, self.state = call, "calling"
        return call  # type: ignore[no-any-return]

    def _change(self, change: Change) -> Action:
        return self.handle(change.call)

    def _copy(self, operation: Fork | TakeSnapshot) -> Action:
        if self.last is None and self.history.was_reset:
            return self.refusal()
        self.state = "copying"
        if isinstance(operation, Fork):
            return p.Fork(self.session, self.history.calls, operation.children)
        return p.TakeSnapshot(self.session, self.history.calls, operation.name)

    def _start_rewind(self, rewind: Rewind) -> Action:
        self._rewind = rewind
        return self._resume_rewind(rewind)

    def _resume_rewind(self, operation: object) -> Action:
        self._before, self.state, point = self.state, "rewinding", self._rewind.point
        return p.Restore(self.session, self._rewind.episode_id, point.seq, point=point)

    def _reset_adrift(self, reset: StartEpisode) -> Action:
        continued = what_is_kept(self.capabilities, self._rewind.history, reset) == "continued"
        if continued and self._rewind.point.seq:
            return self._resume_rewind(reset)
        self._end(EpisodeOver, "Call reset().")
        return self._begin(reset)

    def _reset(self, reset: StartEpisode) -> Action:
        history = self.history
        kept = what_is_kept(self.capabilities, history, reset)
        if kept == "new":
            return self._begin(reset)
        if history.irreplaceable and self.capabilities.drew and reset.reseed and not _fits(self.capabilities, reset):
            return SeedError(_BUILT_TOO_EARLY)
        timeout = self.capabilities.reset_timeout
        if not reset.reseed and history.running:
            return self._send(p.UnseededReset(0, timeout, reset.kwargs))
        if reset.chosen and not self._claimed:
            self.state = "claiming"
            return p.Claim(self.session, reset.episode_id)
        kind, seq = (p.Renew, 1) if kept == "renewed" else (p.Reset, self.history.calls + 1)
        settings = history.lacking if kept != "renewed" else history.settings if history.was_reset else history.prepared
        fields = reset.episode_id, reset.seed, reset.kwargs, reset.extra_query, reset.reseed, not reset.chosen, settings
        call = kind(seq, timeout, *fields)
        self._call, self._renamed, self.state = call, reset.episode_id, "resetting"
        return call

    def _reset_position_unknown(self, reset: StartEpisode) -> Action:
        return self._get_position(reset) if self._carries(reset) else self._begin(reset)

    def _reset_lost(self, reset: StartEpisode) -> Action:
        return self._restore(reset) if self._carries(reset) else self._begin(reset)

    def _begin(self, operation: Operation) -> Action:
        if isinstance(operation, StartEpisode):
            request = p.Begin(
                self.session, self.spec, operation.build_seed, operation.episode_id, chosen=operation.chosen
            )
        elif self._ended is not None or type(operation) in _NEED_AN_EPISODE:
            return self.refusal()
        else:
            self._build_seed = operation.seed if isinstance(operation, Open) else self._build_seed
            request = p.Begin(self.session, self.spec, self._build_seed)
        self._before, self.state = self.state, "beginning"
        return request

    def _reopen(self, opening: Open) -> Action:
        assert self._warm.capabilities is not None
        self.state, self._build_seed = "reopening", opening.seed
        return p.Reopen(0, self._warm.capabilities.reset_timeout, opening.seed)

    def _attach(self, attach: Attach) -> Action:
        self.state = "attaching"
        return p.Attach(self.session, attach.episode_id)

    def _resend(self, call: p.AnyCall) -> Action:
        """A call that the broker never answered is sent again as it was, so that it isn't applied twice."""
        call.seq = self.history.calls + 1
        return self._send(call) if call == self._unanswered else self._get_position(call)

    def _get_position(self, operation: object) -> Action:
        self.state = "locating"
        return p.GetPosition(
            self.history.calls + 1, self._call.timeout if self._call else self.capabilities.step_timeout
        )

    def _restore(self, operation: object) -> Action:
        self.state = "restoring"
        return p.Restore(self.session, self.episode_id, self.history.calls, renamed=self._renamed)

    # The worker has answered

    def _stepped(self, answer: p.Stepped) -> Action:
        self.history.calls, self.last, self.state = answer.seq, answer, "idle"
        self._attempts, self._unanswered = 0, None
        return answer if answer.notices is None else self._noted(answer)

    def _returned(self, answer: p.Returned) -> Action:
        call, history, self._unanswered = self._call, self.history, None
        history.calls, self.state = answer.seq, "idle"
        if answer.notices is not None:
            self._noted(answer)
        if isinstance(self._operation, Change):
            self._note_change(self._operation, changed=bool(answer.notices and answer.notices.changed))
        elif not history.was_reset and isinstance(call, p.Set) and call.edit is None:
            self._note_preparation(call)
        elif not history.was_reset and isinstance(call, p.Invoke) and not call.read:
            history.irreplaceable |= self.capabilities.reuse_worker
        return answer

    def _note_change(self, change: Change, *, changed: bool) -> None:
        call, history = change.call, self.history
        if isinstance(call, p.Invoke) and call.compare and not changed:
            return
        history.reopened = self.last
        if change.repeatable:
            for setting in change.settings or (call,):
                history.settings = (*_not_overwritten(history.settings, setting), setting)
                if not history.was_reset:
                    self._note_preparation(setting)
        elif not history.was_reset and self.spec.replayable:  # so the first environment can be built under its seed
            history.changed, history.prepared = True, (*history.prepared, call)
        else:
            history.changed, history.irreplaceable = True, not history.was_reset

    def _note_preparation(self, call: p.Set | p.Invoke) -> None:
        history = self.history
        if all(type(each) is p.Set for each in history.prepared):  # or else a method may have read the earlier value
            history.prepared = _not_overwritten(history.prepared, call)
        history.prepared, history.lacking = (*history.prepared, call), _not_overwritten(history.lacking, call)

    def _started(self, answer: p.Stepped) -> Action:
        self._note_reset(running=True)
        return self._stepped(answer)

    def _failed(self, answer: p.Failed) -> Action:
        if answer.fatal:
            error = error_of(answer.failure, self.episode_id)
            if self._recoverable() and not isinstance(error, EpisodeTaken):
                self.state = "lost"
                return error
            return self._died(answer.failure, "Call reset().")
        if self.state == "resetting" and answer.seq == self._call.seq:  # or else it was never executed
            self._note_reset(running=False)
        elif isinstance(self._call, p.UnseededReset) and answer.seq == self._call.seq:
            self.last, self.history.running = None, False
        self.history.calls, self._unanswered, self._renamed, self.state = answer.seq, None, None, "idle"
        self._noted(answer)
        return error_of(answer.failure, self.episode_id)

    def _declined(self, answer: p.Declined) -> Action:
        self.state, self._renamed = "idle", None
        if answer.closed:
            self._end(EpisodeOver, "Its environment was closed for a reset that didn't finish. Call reset().")
        return self._begin(self._operation)

    def _reopened(self, answer: p.Returned) -> Action:
        """Go on with a warm worker as with a new one."""
        assert self._warm.capabilities is not None
        capabilities = replace(self._warm.capabilities, built_under=self._build_seed)
        return self._opened(replace(self._warm, capabilities=capabilities, position=_START, checkpoint=False))

    def _not_reopened(self, event: object) -> Action:
        """Whatever was in the way, a new worker either does better or says why not."""
        self.state = "empty"
        return self._go_on()

    def _got_position(self, position: p.Position) -> Action:
        self._stand_at(position)
        self._noted(position)
        return self._go_on()

    def _noted(self, answer: p.AnyAnswer) -> p.AnyAnswer:
        if answer.notices is not None and answer.notices.checkpoint:
            self._checkpoint, self._no_checkpoint = answer.seq, None
        elif answer.notices is not None and answer.notices.no_checkpoint:
            self._no_checkpoint = answer.notices.no_checkpoint
        return answer

    # The broker has replied

    def _opened(self, assigned: p.WorkerAssigned) -> Action:
        earlier = self.history
        self._take(assigned)
        self._claimed = True
        if not earlier.was_reset:  # the first instance was built under another seed, and this one takes its place
            self.history.prepared = self.history.lacking = earlier.prepared or earlier.settings
            self.history.changed = earlier.changed and not earlier.irreplaceable
        return assigned if isinstance(self._operation, Open) else self._go_on()

    def _restored(self, assigned: p.WorkerAssigned) -> Action:
        self._move_to(assigned)
        return self._go_on()

    def _attached(self, assigned: p.WorkerAssigned) -> Action:
        self.spec = assigned.spec or self.spec
        self._take(assigned)
        return assigned

    def _reserved(self, done: p.Done) -> Action:
        self._claimed, self.state = True, "idle"
        return self._go_on()

    def _copied(self, reply: p.WorkersAssigned | p.Point) -> Action:
        self.state = "idle"
        return reply

    def _rewound(self, assigned: p.WorkerAssigned) -> Action:
        self._take(assigned)
        self._take_history(self._rewind.history)
        return assigned if self._operation is self._rewind else self._go_on()

    # Faults

    def _gone(self, gone: p.Gone) -> Action:
        """The worker is no more. Go on unnoticed if the call is not to blame and nothing is lost."""
        state, operation, failure = self.state, self._operation, gone.failure
        blame = gone.in_call and state in ("calling", "resetting")
        self._attempts += 1
        if self._attempts >= ATTEMPTS:
            return self._died(failure, "So has each worker that took its place. Call reset().")
        if state == "resetting" and (blame or (self._attempts == 1 and self._may_have_started(gone))):
            self._note_reset(running=False)
            return self._died(failure, "It didn't start. Call reset() again.")
        if not blame and (
            not self._carries(operation) if isinstance(operation, StartEpisode) else not self.history.calls
        ):
            self.state = "lost" if self.history.calls else "empty"
            return self._begin(operation)
        if not self.history.calls:
            return self._died(failure, "Call reset() to start again.")
        if not self._recoverable() and failure is not None:  # with no failure, the broker may yet say why
            return self._died(failure, self._why_not_recovered())
        self.state = "lost"
        if blame and isinstance(self._call, p.UnseededReset):
            if self._fatal == (self.episode_id, self._call.seq):  # and each replay would draw that game again
                return self._died(failure, "This reset has killed two workers. The next starts a new environment.")
            self._fatal = self.episode_id, self._call.seq
        if blame:
            stepping = self.last is not None and not isinstance(self._call, p.Invoke)
            where = f"step {self.last.index}" if stepping and self.last else "its last good call"
            return error_of(
                failure or _VANISHED, self.episode_id, f"The session stands at {where}: call again, or reset()."
            )
        if self._recoverable():
            reason = (failure or _VANISHED).message.partition("\n")[0]
            self.warning = f"{reason} Recovering it from its journal."
        return self._go_on()

    def _ask_why(self, gone: p.Gone) -> Action:
        self._attempts += 1
        return self._get_position(None)

    def _call_refused(self, refused: Refused) -> Action:
        if not isinstance(refused.error, BrokerUnavailable):  # the call never left, or never reached the worker
            self.state = "position_unknown" if self.state == "locating" or self._unanswered else "idle"
        elif self.state == "resetting":
            self._reset_cancelled(refused)
        elif self.capabilities.replayable and self.last is not None:
            self.state = "lost"  # the replay undoes the call if it did arrive
        else:
            self._unanswered, self.state = (
                self._call if self.state == "calling" else self._unanswered,
                "position_unknown",
            )
        return about(refused.error, self.episode_id)

    def _begin_refused(self, refused: Refused) -> Action:
        if isinstance(refused.error, EpisodeExists | NotAllowed | AtCapacity):
            self.state = self._before  # the broker ends a worker only once it has the next
        else:
            self._begin_cancelled(refused)
        return refused.error

    def _restore_refused(self, refused: Refused) -> Action:
        error, self.state = refused.error, "lost"
        if isinstance(error, EpisodeTaken) and isinstance(self._operation, StartEpisode) and not self.history.changed:
            self._end(EpisodeOver, "Call reset().")  # the episode went to another session, so none of it is lost
            return self._go_on()
        if isinstance(error, UnknownEpisode):
            return self._died(None, _NO_JOURNAL)
        if isinstance(error, NotReplayable):
            return self._died(None, f"{error.reason} Call reset()." if error.reason else self._why_not_recovered())
        if isinstance(error, EpisodeTaken | ReplayDiverged):
            self._end(EpisodeTaken if isinstance(error, EpisodeTaken) else EpisodeOver, plain_message(error))
        return error

    def _rewind_refused(self, refused: Refused) -> Action:
        """The broker checks what it can before it ends the worker. From then on there is only the way forward."""
        error = refused.error
        untouched = isinstance(error, NotReplayable | UnknownEpisode | NotAllowed)
        if untouched and self._before != "adrift":
            self.state = self._before
        elif untouched or isinstance(error, ReplayDiverged | EpisodeOver):
            self._end(EpisodeOver, f"Its snapshot couldn't be restored. {error}")
            self.last = None
        else:
            self.state = "adrift"
        return error

    def _begin_cancelled(self, event: object) -> Action:
        if self.history.was_reset:
            self._end(EpisodeOver, "Its last reset didn't finish. Call reset().")
        self.last, self.history.running, self.state = None, False, "empty"
        return self.refusal()

    def _reset_cancelled(self, event: object) -> Action:
        """Which episode the worker is in is unknown, so there is none to step until the next reset."""
        self.last, self.history.running = None, False
        self.state = "position_unknown" if self.state == "resetting" else "idle"
        return self.refusal()

    # What the moves share

    def _go_on(self) -> Action:
        return self.handle(self._operation)

    def _carries(self, reset: StartEpisode) -> bool:
        """Would this reset go on with an environment that has a past?"""
        return bool(self.history.calls) and what_is_kept(self.capabilities, self.history, reset) == "continued"

    def _may_have_started(self, gone: p.Gone) -> bool:
        """Did the broker vanish under a new worker's first reset, which mustn't be executed twice?"""
        return (
            gone.failure is None and not self.capabilities.replayable and self._claimed and not self.history.was_reset
        )

    def _why_not_recovered(self) -> str:
        if self.spec.checkpoint and self._checkpoint == self.history.calls:
            return f"Its checkpoint has been lost too. {_NOT_REPLAYABLE}"
        return f"{self._no_checkpoint} {_NOT_REPLAYABLE}" if self._no_checkpoint else _NOT_REPLAYABLE

    def _recoverable(self) -> bool:
        return self.capabilities.replayable or self._checkpoint == self.history.calls

    def _take(self, assigned: p.WorkerAssigned) -> None:
        """Start afresh, on this worker."""
        settings, self._ended = self.history.settings, None
        self.history = History(running=True, settings=settings, prepared=settings, lacking=settings)
        self._move_to(assigned)

    def _take_history(self, history: History) -> None:
        self.history = replace(history, reopened=history.reopened and self.last)

    def _move_to(self, assigned: p.WorkerAssigned) -> None:
        assert assigned.capabilities is not None and assigned.position is not None
        self.capabilities, self.pid = assigned.capabilities, assigned.pid
        self._checkpoint, self._no_checkpoint = assigned.position.seq if assigned.checkpoint else None, None
        self._stand_at(assigned.position)

    def _stand_at(self, position: p.Position) -> None:
        history = self.history
        history.calls, history.was_reset = position.seq, position.episode_id is not None
        history.running &= position.last is not None
        if history.was_reset:
            history.prepared, history.lacking, history.irreplaceable = (), (), False
        self.episode_id, self.seed, self.last = (
            position.episode_id,
            position.seed,
            position.last if history.running else None,
        )
        self._unanswered, self._renamed, self.state = None, None, "idle"

    def _note_reset(self, *, running: bool) -> None:
        call, history = self._call, self.history
        self.episode_id, self.seed, self.last, self._renamed = call.episode_id, call.seed, None, None
        history.was_reset, history.running = True, running
        history.prepared, history.lacking, history.irreplaceable = (), (), False
        if type(call) is p.Renew:
            self._checkpoint = None

    def _died(self, failure: p.Failure | None, advice: str) -> IsolateError:
        history = self.history
        prepared = any(each not in history.settings for each in history.prepared)
        if history.changed or prepared or (self.capabilities.reuse_worker and history.calls):
            advice = f"{advice} {_CHANGES_LOST}"
        self._end(EpisodeOver, f"Its worker is gone. {advice}")
        return error_of(failure or _VANISHED, self.episode_id, advice)

    def _end(self, kind: type[IsolateError], reason: str) -> None:
        self._ended, self.pid, self.history = (kind, reason), None, History(settings=self.history.settings)
        self.state = "empty"


Move = Callable[[Machine, Any], Action]
_NEED_AN_EPISODE = (p.StepCall, p.Tag)
_CALLS = (p.StepCall, p.Get, p.Set, p.Invoke, p.Tag)


def _at_rest(call: Move, reset: Move, copy: Move) -> dict[type, Move]:
    others: dict[type, Move] = {Change: Machine._change, StartEpisode: reset, Rewind: Machine._start_rewind}
    return {**dict.fromkeys(_CALLS, call), Fork: copy, TakeSnapshot: copy, **others}


def _back_to(state: str) -> Move:
    def move(machine: Machine, event: Refused | Cancel) -> Action:
        machine.state = state
        return event.error if isinstance(event, Refused) else machine.refusal()

    return move


M = Machine
MOVES: dict[str, dict[type, Move]] = {
    # At rest, between one operation and the next.
    #   empty: no worker, and nothing to replay.
    #   warm: it has yet to be opened, on a worker that an earlier session has left.
    #   position_unknown: a call was cancelled, so the worker must be asked where it stands.
    #   lost: the worker is gone, and the journal or a checkpoint has every call that was answered.
    #   adrift: a rewind didn't finish, so the next call is to finish it.
    "empty": {**_at_rest(M._begin, M._begin, M._begin), Open: M._begin, Attach: M._attach},
    "warm": {**_at_rest(M._begin, M._begin, M._begin), Open: M._reopen},
    "idle": _at_rest(M._send, M._reset, M._copy),
    "position_unknown": _at_rest(M._resend, M._reset_position_unknown, M._get_position),
    "lost": _at_rest(M._restore, M._reset_lost, M._restore),
    "adrift": _at_rest(M._resume_rewind, M._reset_adrift, M._resume_rewind),
    # Waiting for the worker.
    "calling": {
        p.Stepped: M._stepped, p.Returned: M._returned, p.Failed: M._failed, p.Gone: M._gone,
        Refused: M._call_refused, Cancel: _back_to("position_unknown"),
    },
    "resetting": {
        p.Stepped: M._started, p.Declined: M._declined, p.Failed: M._failed, p.Gone: M._gone,
        Refused: M._call_refused, Cancel: M._reset_cancelled,
    },
    "reopening": {
        p.Returned: M._reopened, Cancel: _back_to("empty"),
        **dict.fromkeys((p.Declined, p.Failed, p.Gone, Refused), M._not_reopened),
    },
    "locating": {
        p.Position: M._got_position, p.Gone: M._gone, Refused: M._call_refused, Cancel: _back_to("position_unknown"),
    },
    # Waiting for the broker.
    "beginning": {p.WorkerAssigned: M._opened, Refused: M._begin_refused, Cancel: M._begin_cancelled},
    "attaching": {p.WorkerAssigned: M._attached, Refused: _back_to("empty"), Cancel: _back_to("empty")},
    "restoring": {p.WorkerAssigned: M._restored, Refused: M._restore_refused, Cancel: _back_to("lost")},
    "claiming": {p.Done: M._reserved, p.Gone: M._gone, Refused: _back_to("idle"), Cancel: M._reset_cancelled},
    "rewinding": {p.WorkerAssigned: M._rewound, Refused: M._rewind_refused, Cancel: _back_to("adrift")},
    "copying": {
        p.WorkersAssigned: M._copied, p.Point: M._copied, p.Gone: M._ask_why,
        Refused: _back_to("idle"), Cancel: _back_to("idle"),
    },
}  # fmt: skip
#: Another thread may close a session at any moment, so whatever comes next finds this.
MOVES["closed"] = {event: M.refusal for moves in list(MOVES.values()) for event in moves}
AT_REST = frozenset({"empty", "warm", "idle", "position_unknown", "lost", "adrift"})
