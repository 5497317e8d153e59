"""Keeps a session standing: where it is, and how a call gets through when its worker is gone."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any, Literal, NoReturn

from msgspec import Raw

from isolate._client.hub import Hub
from isolate._client.lifecycle import TRANSITIONS, Event, State
from isolate._client.transport.line import Line
from isolate._client.transport.link import Link
from isolate._client.transport.waiting import NodeLost, Waiter, unexpected
from isolate._spec import Step
from isolate._wire import protocol as p
from isolate._wire.codec import Codec
from isolate._wire.failures import about, error_of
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

log = logging.getLogger("isolate")

#: How many workers one call may find dead, through no fault of its own, before it gives up.
ATTEMPTS = 8
_CODECS = {local: Codec(local=local) for local in (False, True)}
_BORROWING = {local: Codec(local=local, borrow=True) for local in (False, True)}
_VANISHED = "The worker is gone: its broker stopped, its node was lost or its lease ran out."


class Standing:
    """The state of one session. `Core` makes its calls on this."""

    def __init__(self, hub: Hub, waiter: Waiter, link: Link, recipe: p.Recipe) -> None:
        self.hub = hub
        self.waiter = waiter
        self.recipe = recipe
        self.line = Line(waiter, link)
        self.codec = _CODECS[link.local]
        self.state: State = "empty"
        self.traits: p.Traits
        self.seq = 0
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: Step | None = None
        self.pid: int | None = None
        self.journal: Path | None = None
        self.watch: str | None = None  # a service whose result is to come with each step, as `watched`
        self.watched = Raw(b"\xc0")
        self.label = ""  # what generated episode ids start with
        self.borrow = False  # observations' arrays may be read-only views
        self._build_seed = 0
        self.keep: Literal["first", "always"] | None = None  # at which resets a changed worker is to stay
        self._ended: tuple[type[IsolateError], str] | None = None  # why nothing but reset works
        self._unanswered: p.AnyCall | None = None
        self._timeout: float | None = None  # of the latest call
        hub.sessions.add(self)

    @property
    def running(self) -> bool:
        """Is there an episode that calls can still reach, be it at its last step?"""
        return self.last is not None and self._ended is None

    async def _call(self, kind: Any, timeout: float | None, *fields: Any) -> Any:
        for _ in range(ATTEMPTS):
            call = kind(self.seq + 1, timeout, *fields)
            if self.state != "idle":
                # A call that the broker never answered is sent again as it was, so it isn't applied twice.
                if self.state != "busy" or call != self._unanswered:
                    await self._settle()
                    call.seq = self.seq + 1
                self._unanswered = None
            answer = await self._exchange(call)
            if not isinstance(answer, p.Gone):
                return self._accept(answer)
            gone = answer
            self._mourn(gone, blame=gone.in_call and kind is not p.Locate)
        self._end(gone, "So has each worker that took its place. Call reset().")

    async def _exchange(self, call: p.AnyCall) -> p.AnyAnswer | p.Gone:
        before, self.state = self.state, TRANSITIONS[self.state]["send"]
        self._timeout = call.timeout
        try:
            return await self.line.exchange(call)
        except IsolateError as error:
            if not isinstance(error, BrokerUnavailable):
                if before == "idle":  # or else an earlier call is still out
                    self._move("answer")
            elif self.traits.replayable and self.last is not None:
                self._move("lose")  # the replay undoes the call if it did arrive
            else:
                self._unanswered = call
            raise about(error, self.episode_id) from None

    def _accept(self, answer: p.AnyAnswer) -> Any:
        self.seq = answer.seq
        self.state = TRANSITIONS[self.state]["answer"]
        if isinstance(answer, p.Failed):
            error = error_of(answer.failure, self.episode_id)
            if answer.fatal:
                self.line.hang_up()
                if self.traits.replayable and self.last is not None:
                    self._move("lose")
                else:
                    self._forget(EpisodeOver, f"{answer.failure.message} It isn't replayable: call reset().")
            raise error
        return answer

    async def _settle(self) -> None:
        """Bring the session to idle, from wherever an interruption or a death has left it."""
        if self.state == "busy":
            self.line.hang_up()
            answer = await self._exchange(p.Locate(self.seq + 1, self._timeout))
            if isinstance(answer, p.Gone):
                self._mourn(answer, blame=False)
            else:
                self._stand_at(self._accept(answer))
        if self.state == "lost":
            await self._restore()
        if self.state != "idle":
            if self._ended is not None:
                self._refuse()
            await self._begin(self._build_seed, None, keep=False)

    def _mourn(self, gone: p.Gone, *, blame: bool) -> None:
        """The worker is gone. Return if the call can be made again unnoticed."""
        self.line.hang_up()
        if self.state == "closed":
            self._refuse()
        if self.last is None:
            if blame or self.seq:
                self._end(gone, "Call reset() to start again.")
            self._move("forget")
        elif self.traits.replayable or gone.failure is None:  # with no failure, the broker may yet say why
            self._move("lose")
            if blame:
                advice = f"The session stands at step {self.last.index}: call again, or reset()."
                raise error_of(gone.failure or p.Failure("WorkerDied", _VANISHED), self.episode_id, advice)
            if self.traits.replayable:
                reason = gone.failure.message.partition("\n")[0] if gone.failure else _VANISHED
                log.warning("Episode %r: %s Recovering it from its journal.", self.episode_id, reason)
        else:
            self._end(gone, "The episode isn't replayable, so it is never executed again. Call reset().")

    async def _restore(self) -> None:
        episode_id = self.episode_id
        assert episode_id is not None
        try:
            for _ in range(ATTEMPTS):
                moved = await self._leave_lost_node()
                async with self.hub.reserved(self.waiter, episode_id if moved else None) as live_at:
                    if live_at is not None:
                        raise about(EpisodeTaken("Another session has attached to it."), episode_id)
                    request = p.Restore(self.line.session, episode_id, self.seq, self.hub.placed(p.Recipe("")))
                    with contextlib.suppress(NodeLost):
                        return self._take(await self.waiter.expect(self.line.link, request, p.Grant, episode_id))
            raise unexpected(None, episode_id)
        except NotReplayable:
            self._end(p.Gone(), "The episode isn't replayable, so it is never executed again. Call reset().")
        except UnknownEpisode:
            self._end(
                p.Gone(),
                "Its journal can't be found: that takes a state_dir which outlasts the broker, on shared storage "
                "in a cluster. Or another session attached to it and closed it. Call reset().",
            )
        except (EpisodeTaken, ReplayDiverged) as error:
            kind = EpisodeTaken if isinstance(error, EpisodeTaken) else EpisodeOver
            self._forget(kind, str(error).removeprefix(f"Episode {episode_id!r}: "))
            raise

    async def _begin(self, seed: int, episode_id: str | None, *, keep: bool, chosen: bool = False) -> None:
        """Get a worker for a new episode. `chosen` says that the id is the caller's, so may be in use."""
        async with self.hub.reserved(self.waiter, episode_id if chosen else None) as live_at:
            if live_at not in (None, self.line.link):
                raise about(
                    EpisodeExists("Another session has this id. Choose another, or attach() to it."), episode_id
                )
            before = self.state, self.last
            self._move("begin")
            self.last = None
            try:
                self._take(await self._ask_for_worker(seed, episode_id, keep))
            except (EpisodeExists, NotAllowed, AtCapacity):  # a refusal leaves the session as it was
                if self.state != "closed":
                    self.state, self.last = before
                raise

    async def _ask_for_worker(self, seed: int, episode_id: str | None, keep: bool) -> p.Grant:
        for _ in range(ATTEMPTS):
            await self._leave_lost_node()
            link = self.line.link
            with contextlib.suppress(NodeLost):
                recipe = await self.hub.ship(self.waiter, link, self.recipe)
                if self.state == "closed":
                    self._refuse()
                request = p.Begin(self.line.session, recipe, seed, episode_id, keep)
                grant = await self.waiter.expect(link, request, p.Grant, episode_id)
                if grant.position is not None or grant.pid == self.pid:
                    return grant
                keep = False  # what was kept is a worker that an interrupted request left there
        raise unexpected(None, episode_id)

    async def _leave_lost_node(self) -> bool:
        if not self.line.link.lost:
            return False
        link = await self.hub.place(self.waiter, self.recipe)
        self.line.forget()
        self.line, self.codec = Line(self.waiter, link, self.line.session), _CODECS[link.local]
        return True

    # Bookkeeping

    def _take(self, grant: p.Grant) -> None:
        assert grant.traits is not None
        if self.state == "closed":
            self._refuse()
        self.traits, self.pid, self._ended, self._unanswered = grant.traits, grant.pid, None, None
        self.journal = None if grant.journal is None else Path(grant.journal)
        self._move("grant")
        if grant.position is not None:  # or else it is the worker that we had
            self.line.point_at(grant.lane)
            self._stand_at(grant.position)

    def _stand_at(self, position: p.Position) -> None:
        self.seq, self.episode_id, self.seed = position.seq, position.episode_id, position.seed
        self.last = None if position.last is None else self._step_of(position.last)

    def _step_of(self, answer: p.Stepped) -> Step:
        decode = self.codec.decode
        self.watched = answer.watched
        self.last = step = Step(
            (_BORROWING[self.codec.local].decode if self.borrow else decode)(answer.observation),
            decode(answer.reward),
            answer.terminated,
            answer.truncated,
            decode(answer.info),
            self.episode_id or "",
            self.seed,
            answer.index,
        )
        return step

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state][event]

    def _forget(self, kind: type[IsolateError], reason: str) -> None:
        if self.state != "closed":
            self._ended, self.pid = (kind, reason), None
            self._move("forget")

    def _shut(self, reason: str) -> None:
        if self.state != "closed":
            self._ended = EpisodeOver, reason
            self._move("close")

    def _end(self, gone: p.Gone, advice: str) -> NoReturn:
        if self.state == "closed":
            self._refuse()
        self._forget(EpisodeOver, f"Its worker is gone. {advice}")
        raise error_of(gone.failure or p.Failure("WorkerDied", _VANISHED), self.episode_id, advice) from None

    def _refuse(self) -> NoReturn:
        reason = "It has ended. Call reset() to start another." if self.last else "Call reset() to start an episode."
        kind, reason = self._ended or (EpisodeOver, reason)
        raise about(kind(reason), self.episode_id)
