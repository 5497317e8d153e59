"""A session as a state machine with no I/O: an event goes in, and the next action comes out.

An event is what the caller wants, or what came of the last action. An action is one of:

- a call, to be sent to the worker;
- a request, to be sent to the broker;
- an error, to be raised;
- an answer or a grant, which is the caller's result.

`MOVES` has every legal move, and `what_is_kept` is the one place that decides what a reset keeps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Raw, Struct

from isolate._protocol import messages as p
from isolate._protocol.failures import about, error_of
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
    UnknownEpisode,
)

#: How many workers one call may find dead, through no fault of its own, before it gives up.
ATTEMPTS = 8
_VANISHED = p.Failure("WorkerDied", "The worker is gone: its broker stopped, its node was lost or its lease ran out.")
_NOT_REPLAYABLE = "The episode isn't replayable, so it is never executed again. Call reset()."
_NO_JOURNAL = (
    "Its journal can't be found: that takes a state_dir which outlasts the broker, on shared storage in a cluster. "
    "Or another session attached to it and closed it. Call reset()."
)
_CHANGES_LOST = "What it was to carry into the next episode is lost: reset() starts from a new environment."

Kept = Literal["new", "renewed", "continued"]
Action = p.AnyCall | p.Request | IsolateError | p.AnyAnswer | p.Grant | p.Grants


# What a caller may want, besides a plain call, whose `seq` the machine fills in.


class Open(Struct):
    seed: int


class Attach(Struct):
    episode_id: str


class Reset(Struct):
    seed: int | None  # None if the environment forbids seeds
    build_seed: int  # the same, or any if there is none
    episode_id: str
    chosen: bool  # the id is the caller's, so it may be in use
    kwargs: Raw
    watch: str | None = None
    reseed: bool = True  # False for Gymnasium's unseeded reset


class Change(Struct):
    """A call whose effect is meant to outlast resets."""

    call: p.Set | p.Invoke


class Fork(Struct):
    children: list[tuple[str, str]]


# What else may happen, besides an answer or a reply.


class Refused(Struct):
    """The last action failed, with this error."""

    error: IsolateError


class Cancel(Struct):
    """The caller stopped waiting, so the last action may or may not take effect."""


Goal = Open | Attach | Reset | Change | Fork | p.AnyCall


class Past(Struct):
    """What has happened to a session's environment."""

    calls: int = 0  # in its journal
    was_reset: bool = False
    running: bool = False  # it has an episode that calls can reach, be it at its last step
    changed: bool = False  # in a way that is to outlast resets
    prepared: bool = False  # by a `set` before its first reset, which is meant for that episode


def what_is_kept(traits: p.Traits, past: Past, reset: Reset) -> Kept:
    """Say what this reset keeps: nothing, the process, or the process and the environment in it."""
    if not reset.reseed and past.running:
        return "continued"
    carries = traits.reuse_worker or past.changed or past.prepared
    if past.was_reset:
        if carries:
            return "continued"
    elif (traits.prebuilt or traits.built_under == reset.build_seed) and (
        carries or not past.calls or not reset.reseed
    ):
        return "continued"  # it is as the promise wants it, and has no earlier episode
    return "renewed" if traits.renewable and not carries else "new"


class Machine:
    def __init__(self, session: str, recipe: p.Recipe) -> None:
        self.session = session
        self.recipe = recipe
        self.state = "empty"
        self.traits: p.Traits
        self.past = Past()
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: p.Stepped | None = None
        self.pid: int | None = None
        #: Why the session is closed. Any thread may set it, at any moment.
        self.closed: str | None = None
        #: For the log, once the driver has taken it.
        self.warning: str | None = None
        self._goal: Any = None
        self._attempts = 0  # of the goal, that found a worker dead
        self._claimed = False  # the goal's id is reserved
        self._call: Any = None  # the latest
        self._ended: tuple[type[IsolateError], str] | None = None  # why nothing but a reset works
        self._unanswered: p.AnyCall | None = None  # by a broker that fell silent
        self._renamed: str | None = None  # the id of a reset that was never answered
        self._fatal: tuple[str | None, int] | None = None  # the episode and call of an unseeded reset that died
        self._setup: list[p.Set | p.Invoke] = []  # the calls before the first reset
        self._redo: list[p.Set | p.Invoke] = []  # those of them that a new worker has yet to get
        self._checkpoint: int | None = None  # how many calls the checkpoint has
        self._after_checkpoint: Callable[[], Action]
        self._before = "empty"  # the state that a refused `Begin` goes back to
        self._build_seed = 0

    def start(self, goal: Goal) -> Action:
        """Take up what the caller wants. If an earlier goal is unfinished, that was cancelled."""
        if self.state not in AT_REST:
            self.handle(Cancel())
        self._goal, self._attempts, self._claimed = goal, 0, False
        return MOVES["closed" if self.closed else self.state][type(goal)](self, goal)

    def handle(self, event: Any) -> Action:
        return MOVES["closed" if self.closed else self.state][type(event)](self, event)

    def inherit(self, parent: Machine, grant: p.Grant) -> None:
        """Start as a fork."""
        self._take(grant)
        self.past.changed = parent.past.changed

    def wants_id(self, request: p.Request) -> bool:
        """Does this request ask for an id that the caller chose?"""
        return isinstance(request, p.Begin | p.Claim) and isinstance(self._goal, Reset) and self._goal.chosen

    def refusal(self, event: object = None) -> IsolateError:
        """Say why the session can't take a call."""
        reason = "It has ended. Call reset() to start another." if self.last else "Call reset() to start an episode."
        kind, reason = (EpisodeOver, self.closed) if self.closed else self._ended or (EpisodeOver, reason)
        return about(kind(reason), self.episode_id)

    # From a state at rest

    def _send(self, call: Any) -> Action:
        if self._redo:
            call = self._redo[0]
        elif type(call) in _NEED_AN_EPISODE and (
            (last := self.last) is None or (type(call) is p.StepCall and (last.terminated or last.truncated))
        ):
            return self.refusal()
        call.seq, self._call, self.state = self.past.calls + 1, call, "calling"
        return call  # type: ignore[no-any-return]

    def _change(self, change: Change) -> Action:
        return self.handle(change.call)

    def _fork(self, fork: Fork) -> Action:
        if self.last is None:
            return self.refusal()
        self.state = "forking"
        return p.Fork(self.session, self.past.calls, fork.children)

    def _reset(self, reset: Reset) -> Action:
        kept = what_is_kept(self.traits, self.past, reset)
        if self._redo:
            return self._send(None)
        if kept == "new":
            return self._begin(reset)
        timeout = self.traits.reset_timeout
        if not reset.reseed and self.past.running:
            return self._send(p.UnseededReset(0, timeout, reset.kwargs))
        if reset.chosen and not self._claimed:
            self.state = "claiming"
            return p.Claim(self.session, reset.episode_id)
        kind, seq = (p.Renew, 1) if kept == "renewed" else (p.Reset, self.past.calls + 1)
        call = kind(seq, timeout, reset.episode_id, reset.seed, reset.kwargs, reset.watch, reset.reseed)
        self._call, self._renamed, self.state = call, reset.episode_id, "resetting"
        return call

    def _reset_unsure(self, reset: Reset) -> Action:
        return self._locate(reset) if self._carries(reset) else self._begin(reset)

    def _reset_lost(self, reset: Reset) -> Action:
        return self._restore(reset) if self._carries(reset) else self._begin(reset)

    def _begin(self, goal: Goal) -> Action:
        if isinstance(goal, Reset):
            request = p.Begin(self.session, self.recipe, goal.build_seed, goal.episode_id, chosen=goal.chosen)
        elif self._ended is not None or isinstance(goal, Fork) or type(goal) in _NEED_AN_EPISODE:
            return self.refusal()
        else:
            self._build_seed = goal.seed if isinstance(goal, Open) else self._build_seed
            request = p.Begin(self.session, self.recipe, self._build_seed)
        self._before, self.state = self.state, "beginning"
        return request

    def _attach(self, attach: Attach) -> Action:
        self.state = "attaching"
        return p.Attach(self.session, attach.episode_id)

    def _resend(self, call: Any) -> Action:
        """A call that the broker never answered is sent again as it was, so that it isn't applied twice."""
        call.seq = self.past.calls + 1
        return self._send(call) if call == self._unanswered else self._locate(call)

    def _locate(self, goal: object) -> Action:
        self.state = "locating"
        return p.Locate(self.past.calls + 1, self._call.timeout if self._call else self.traits.step_timeout)

    def _restore(self, goal: object) -> Action:
        self.state = "restoring"
        return p.Restore(self.session, self.episode_id, self.past.calls, renamed=self._renamed)

    # The worker has answered

    def _stepped(self, answer: p.Stepped) -> Action:
        self.past.calls, self.last, self._unanswered, self.state = answer.seq, answer, None, "idle"
        return answer if answer.news is None else self._with_news(answer, lambda: answer)

    def _returned(self, answer: p.Returned) -> Action:
        call, past, self._unanswered = self._call, self.past, None
        past.calls, self.state = answer.seq, "idle"
        if self._redo:
            del self._redo[0]
            return self._go_on()
        if (not past.was_reset or isinstance(self._goal, Change)) and isinstance(call, p.Set | p.Invoke):
            harmless = isinstance(call, p.Invoke) and call.compare and not (answer.news and answer.news.changed)
            past.changed |= isinstance(self._goal, Change) and not harmless
            if not past.was_reset and not harmless:
                past.prepared |= isinstance(call, p.Set)
                self._setup.append(call)
        return answer if answer.news is None else self._with_news(answer, lambda: answer)

    def _started(self, answer: p.Stepped) -> Action:
        self._note_reset(running=True)
        return self._stepped(answer)

    def _failed(self, answer: p.Failed) -> Action:
        if answer.fatal:
            error = error_of(answer.failure, self.episode_id)
            if self._recoverable() and not isinstance(error, EpisodeTaken):
                self.state = "lost"
            else:
                self._end(EpisodeOver, f"{answer.failure.message} Call reset().")
            return error
        if self.state == "resetting" and answer.seq == self._call.seq:  # or else it was never executed
            self._note_reset(running=False)
        elif isinstance(self._call, p.UnseededReset) and answer.seq == self._call.seq:
            self.last, self.past.running = None, False
        if answer.seq == self._call.seq:
            del self._redo[:1]
        self.past.calls, self._unanswered, self._renamed, self.state = answer.seq, None, None, "idle"
        return self._with_news(answer, lambda: error_of(answer.failure, self.episode_id))

    def _declined(self, answer: p.Declined) -> Action:
        self.state, self._renamed = "idle", None
        return self._begin(self._goal)

    def _located(self, position: p.Position) -> Action:
        self._stand_at(position)
        return self._with_news(position, self._go_on)

    def _with_news(self, answer: p.AnyAnswer, then: Callable[[], Action]) -> Action:
        if answer.news is None or not answer.news.checkpoint:
            return then()
        self._after_checkpoint, self.state = then, "saving"
        return p.Checkpoint(self.session, self.past.calls)

    # The broker has replied

    def _opened(self, grant: p.Grant) -> Action:
        past, setup = self.past, self._setup
        self._take(grant)
        self._claimed = True
        if not past.was_reset and (past.prepared or past.changed or self.traits.reuse_worker):
            # The first instance was built under another seed, so this one gets what was done to that.
            self.past.prepared, self.past.changed = past.prepared, past.changed
            self._setup, self._redo = setup, list(setup)
        return grant if isinstance(self._goal, Open) else self._go_on()

    def _restored(self, grant: p.Grant) -> Action:
        self._move_to(grant)
        return self._go_on()

    def _attached(self, grant: p.Grant) -> Action:
        self.recipe = grant.recipe or self.recipe
        self._take(grant)
        return grant

    def _reserved(self, done: p.Done) -> Action:
        self._claimed, self.state = True, "idle"
        return self._go_on()

    def _forked(self, grants: p.Grants) -> Action:
        self.state = "idle"
        return grants

    def _saved(self, reply: p.Done | p.Gone | Refused) -> Action:
        self.state = "idle"  # if the worker is gone, the next call finds that out
        if isinstance(reply, p.Done):
            self._checkpoint = self.past.calls
        elif isinstance(reply, Refused) and self.recipe.checkpoint:
            self.warning = f"No checkpoint was made. {reply.error}"
        return self._after_checkpoint()

    # It went wrong

    def _gone(self, gone: p.Gone) -> Action:
        """The worker is no more. Go on unnoticed if the call is not to blame and nothing is lost."""
        state, goal, failure = self.state, self._goal, gone.failure
        blame = gone.in_call and state in ("calling", "resetting")
        self._attempts += 1
        if self._attempts >= ATTEMPTS:
            return self._died(failure, "So has each worker that took its place. Call reset().")
        if state == "resetting" and (blame or (self._attempts == 1 and self._may_have_started(gone))):
            self._note_reset(running=False)
            return self._died(failure, "It didn't start. Call reset() again.")
        if not blame and (not self._carries(goal) if isinstance(goal, Reset) else not self.past.calls):
            self._redo, self.state = [], "lost" if self.past.calls else "empty"
            return self._begin(goal)
        if not self.past.calls:
            return self._died(failure, "Call reset() to start again.")
        if not self._recoverable() and failure is not None:  # with no failure, the broker may yet say why
            return self._died(failure, _NOT_REPLAYABLE)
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
        return self._locate(None)

    def _call_refused(self, refused: Refused) -> Action:
        if not isinstance(refused.error, BrokerUnavailable):  # the call never left, or never reached the worker
            self.state = "unsure" if self.state == "locating" or self._unanswered else "idle"
        elif self.state == "resetting":
            self._reset_cancelled(refused)
        elif self.traits.replayable and self.last is not None:
            self.state = "lost"  # the replay undoes the call if it did arrive
        else:
            self._unanswered, self.state = self._call if self.state == "calling" else self._unanswered, "unsure"
        return about(refused.error, self.episode_id)

    def _begin_refused(self, refused: Refused) -> Action:
        if isinstance(refused.error, EpisodeExists | NotAllowed | AtCapacity):
            self.state = self._before  # the broker ends a worker only once it has the next
        else:
            self._begin_cancelled(refused)
        return refused.error

    def _restore_refused(self, refused: Refused) -> Action:
        error, self.state = refused.error, "lost"
        if isinstance(error, EpisodeTaken) and isinstance(self._goal, Reset) and not self.past.changed:
            self._end(EpisodeOver, "Call reset().")  # its past went to another session, so none of it is lost
            return self._go_on()
        if isinstance(error, NotReplayable | UnknownEpisode):
            return self._died(None, _NOT_REPLAYABLE if isinstance(error, NotReplayable) else _NO_JOURNAL)
        if isinstance(error, EpisodeTaken | ReplayDiverged):
            reason = str(error).removeprefix(f"Episode {self.episode_id!r}: ")
            self._end(EpisodeTaken if isinstance(error, EpisodeTaken) else EpisodeOver, reason)
        return error

    def _begin_cancelled(self, event: object) -> Action:
        if self.past.was_reset:
            self._end(EpisodeOver, "Its last reset didn't finish. Call reset().")
        self.last, self.past.running, self.state = None, False, "empty"
        return self.refusal()

    def _reset_cancelled(self, event: object) -> Action:
        """Which episode the worker is in is unknown, so there is none to step until the next reset."""
        self.last, self.past.running = None, False
        self.state = "unsure" if self.state == "resetting" else "idle"
        return self.refusal()

    # What the moves share

    def _go_on(self) -> Action:
        return self.handle(self._goal)

    def _carries(self, reset: Reset) -> bool:
        """Would this reset go on with an environment that has a past?"""
        return bool(self.past.calls) and what_is_kept(self.traits, self.past, reset) == "continued"

    def _may_have_started(self, gone: p.Gone) -> bool:
        """Its broker vanished under a new worker's first reset, which mustn't be executed twice."""
        return gone.failure is None and not self.traits.replayable and self._claimed and not self.past.was_reset

    def _recoverable(self) -> bool:
        return self.traits.replayable or self._checkpoint == self.past.calls

    def _take(self, grant: p.Grant) -> None:
        """Start afresh, on this worker."""
        self.past, self._setup, self._redo, self._ended = Past(running=True), [], [], None
        self._move_to(grant)

    def _move_to(self, grant: p.Grant) -> None:
        assert grant.traits is not None and grant.position is not None
        self.traits, self.pid = grant.traits, grant.pid
        self._checkpoint = grant.position.seq if grant.checkpoint else None
        self._stand_at(grant.position)

    def _stand_at(self, position: p.Position) -> None:
        past = self.past
        past.calls, past.was_reset = position.seq, position.episode_id is not None
        past.running &= position.last is not None
        past.prepared &= not past.was_reset
        self.episode_id, self.seed, self.last = (
            position.episode_id,
            position.seed,
            position.last if past.running else None,
        )
        self._unanswered, self._renamed, self.state = None, None, "idle"

    def _note_reset(self, *, running: bool) -> None:
        call, past = self._call, self.past
        self.episode_id, self.seed, self.last, self._renamed = call.episode_id, call.seed, None, None
        past.was_reset, past.running, past.prepared = True, running, False
        if type(call) is p.Renew:
            self._checkpoint = None
        self._setup.clear()

    def _died(self, failure: p.Failure | None, advice: str) -> IsolateError:
        if self.past.changed or self.past.prepared or (self.traits.reuse_worker and self.past.calls):
            advice = f"{advice} {_CHANGES_LOST}"
        self._end(EpisodeOver, f"Its worker is gone. {advice}")
        return error_of(failure or _VANISHED, self.episode_id, advice)

    def _end(self, kind: type[IsolateError], reason: str) -> None:
        self._ended, self.pid, self.past, self._setup, self._redo = (kind, reason), None, Past(), [], []
        self.state = "empty"


Move = Callable[[Machine, Any], Action]
_NEED_AN_EPISODE = (p.StepCall, p.Tag)
_CALLS = (p.StepCall, p.Get, p.Set, p.Invoke, p.Tag)


def _calls(move: Move) -> dict[type, Move]:
    return {**dict.fromkeys(_CALLS, move), Change: Machine._change}


def _back_to(state: str) -> Move:
    def move(machine: Machine, event: Refused | Cancel) -> Action:
        machine.state = state
        return event.error if isinstance(event, Refused) else machine.refusal()

    return move


M = Machine
MOVES: dict[str, dict[type, Move]] = {
    # At rest, between one goal and the next.
    #   empty: no worker, and nothing to replay.
    #   unsure: a call was cancelled, so the worker must be asked where it stands.
    #   lost: the worker is gone, and the journal or a checkpoint has every call that was answered.
    "empty": {**_calls(M._begin), Reset: M._begin, Fork: M._begin, Open: M._begin, Attach: M._attach},
    "idle": {**_calls(M._send), Reset: M._reset, Fork: M._fork},
    "unsure": {**_calls(M._resend), Reset: M._reset_unsure, Fork: M._locate},
    "lost": {**_calls(M._restore), Reset: M._reset_lost, Fork: M._restore},
    # Waiting for the worker.
    "calling": {
        p.Stepped: M._stepped, p.Returned: M._returned, p.Failed: M._failed, p.Gone: M._gone,
        Refused: M._call_refused, Cancel: _back_to("unsure"),
    },
    "resetting": {
        p.Stepped: M._started, p.Declined: M._declined, p.Failed: M._failed, p.Gone: M._gone,
        Refused: M._call_refused, Cancel: M._reset_cancelled,
    },
    "locating": {p.Position: M._located, p.Gone: M._gone, Refused: M._call_refused, Cancel: _back_to("unsure")},
    # Waiting for the broker.
    "beginning": {p.Grant: M._opened, Refused: M._begin_refused, Cancel: M._begin_cancelled},
    "attaching": {p.Grant: M._attached, Refused: _back_to("empty"), Cancel: _back_to("empty")},
    "restoring": {p.Grant: M._restored, Refused: M._restore_refused, Cancel: _back_to("lost")},
    "claiming": {p.Done: M._reserved, p.Gone: M._gone, Refused: _back_to("idle"), Cancel: M._reset_cancelled},
    "forking": {p.Grants: M._forked, p.Gone: M._ask_why, Refused: _back_to("idle"), Cancel: _back_to("idle")},
    "saving": {p.Done: M._saved, p.Gone: M._saved, Refused: M._saved, Cancel: _back_to("idle")},
}  # fmt: skip
#: Another thread may close a session at any moment, so whatever comes next finds this.
MOVES["closed"] = {event: M.refusal for moves in list(MOVES.values()) for event in moves}
AT_REST = frozenset({"empty", "idle", "unsure", "lost"})
