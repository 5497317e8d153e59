"""What a session does, for both clients: its calls, and how it recovers when its worker is gone."""

from __future__ import annotations

import contextlib
import logging
import secrets
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Raw

from isolate._client import arguments
from isolate._client.hub import Hub
from isolate._client.lifecycle import TRANSITIONS, Event, State
from isolate._client.line import Line
from isolate._client.link import Link
from isolate._client.waiting import NodeLost, Waiter, unexpected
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
    SeedError,
    UnknownEpisode,
    WorkerDied,
)

log = logging.getLogger("isolate")

#: How many workers one call may find dead, through no fault of its own, before it gives up.
_ATTEMPTS = 8
_CODECS = {local: Codec(local=local) for local in (False, True)}
_BORROWING = {local: Codec(local=local, borrow=True) for local in (False, True)}
_VANISHED = "The worker is gone: its broker stopped, its node was lost or its lease ran out."


class Core:
    """One call at a time. Only `close` and `disown` may come from another thread meanwhile."""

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
        self.borrow = False  # observations' arrays may be read-only views
        self._build_seed = 0
        self._prepared = False  # a `set` before the first reset is meant for that episode
        self._ended: tuple[type[IsolateError], str] | None = None  # why nothing but reset works
        self._unanswered: p.AnyCall | None = None
        self._timeout: float | None = None  # of the latest call
        hub.sessions.add(self)

    @classmethod
    async def open(cls, hub: Hub, waiter: Waiter, recipe: p.Recipe, build_seed: int = 0) -> Core:
        await hub.ready(waiter)
        core = cls(hub, waiter, await hub.place(waiter, recipe), recipe)
        core._build_seed = build_seed
        try:
            await core._begin(build_seed, None, keep=False)
        except BaseException:
            core.line.release()
            raise
        return core

    @classmethod
    async def attach(cls, hub: Hub, waiter: Waiter, episode_id: str) -> Core:
        arguments.check_episode_id(episode_id)
        await hub.ready(waiter)
        context = hub.placed(p.Recipe(""))
        live_at = await hub.reserve(waiter, episode_id)
        try:
            core = cls(hub, waiter, live_at or await hub.place(waiter, None), context)
            try:
                request = p.Attach(core.line.session, episode_id, context)
                grant = await waiter.expect(core.line.link, request, p.Grant, episode_id)
                core.recipe = grant.recipe or context
                core._take(grant)
            except BaseException:
                core.line.release(abandon=True)  # another try may go better, so the journal must stay
                raise
        finally:
            hub.unreserve(episode_id)
        return core

    @property
    def running(self) -> bool:
        """Is there an episode that calls can still reach, be it at its last step?"""
        return self.last is not None and self._ended is None

    # Calls

    async def reset(self, seed: Any, episode_id: str | None, kwargs: dict[str, Any], *, keep: bool = False) -> Step:
        """Start an episode. `keep` asks for the same worker, as `reuse_worker` does."""
        if self.state == "closed":
            self._refuse()
        if seed is not None and not self.traits.seedable:
            raise SeedError(f"{self.recipe.target} forbids seeding. Call reset() with no seed.")
        if self.traits.seedable:
            seed = secrets.randbelow(2**31) if seed is None else arguments.as_seed(seed)
        chosen = episode_id is not None
        episode_id = arguments.new_episode_id() if episode_id is None else arguments.check_episode_id(episode_id)
        encoded = self.codec.encode(kwargs, "kwargs")
        keep |= self._prepared and self.episode_id is None
        carry = (keep or self.traits.reuse_worker) and self.seq > 0 and self._ended is None
        if carry and (self.traits.replayable or self.state == "busy"):
            with contextlib.suppress(WorkerDied, TimeoutError, ReplayDiverged, EpisodeTaken):
                await self._call(p.Locate, self._timeout)  # what it carries is worth a replay
        for _ in range(_ATTEMPTS):
            fresh = self.seq == 0 and (self.traits.prebuilt or seed == self.traits.built_under)
            reusable = self.state == "idle" and (carry or fresh)
            await self._begin(
                secrets.randbelow(2**31) if seed is None else seed, episode_id, keep=reusable, chosen=chosen
            )
            self.episode_id, self.seed, self.last = episode_id, seed, None
            call = p.Reset(self.seq + 1, self.traits.reset_timeout, episode_id, seed, encoded, self.watch)
            answer = await self._exchange(call)
            if not isinstance(answer, p.Gone):
                return self._step_of(self._accept(answer))
            gone = answer
            if gone.in_call or not (gone.failure or self.traits.replayable):
                break
        self._end(gone, "It didn't start. Call reset() again.")

    async def step(self, action: Any, timeout: float | None = None) -> Step:
        if self.last is None or (self.state != "busy" and (self.last.terminated or self.last.truncated)):
            self._refuse()
        timeout = self.traits.step_timeout if timeout is None else arguments.as_timeout(timeout)
        try:
            encoded = self.codec.encode(action, "action")
        except IsolateError as error:
            raise about(error, self.episode_id) from None
        return self._step_of(await self._call(p.Act, timeout, encoded, self.watch))

    async def roll_over(self, kwargs: dict[str, Any]) -> Step:
        return self._step_of(
            await self._call(p.Rollover, self.traits.reset_timeout, self.codec.encode(kwargs, "kwargs"))
        )

    async def get(self, path: str, *, probe: bool = False) -> Any:
        return await self._reach(p.Get, path, probe)

    async def set(self, path: str, value: Any) -> None:
        await self._reach(p.Set, path, self.codec.encode(value))
        self._prepared = True

    async def invoke(
        self,
        path: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        return await self._reach(p.Invoke, path, self.codec.encode([args, kwargs or {}], "arguments"), timeout)

    async def fork(self, n: int) -> list[Core]:
        arguments.check_count(n)
        if self.last is None:
            self._refuse()
        if n == 0:
            return []
        for _ in range(_ATTEMPTS):
            await self._settle()
            link = self.line.link
            forks = [Core(self.hub, self.waiter, link, self.recipe) for _ in range(n)]
            children = [(fork.line.session, arguments.new_episode_id()) for fork in forks]
            reply = await self.waiter.ask(link, p.Branch(self.line.session, self.seq, children))
            if isinstance(reply, p.Grants):
                for fork, grant in zip(forks, reply.grants, strict=True):
                    fork._take(grant)
                return forks
            if not (reply is None or isinstance(reply, p.Gone)):
                break
            await self._call(p.Locate, self._timeout)  # finds the worker gone, and recovers or says why not
        raise unexpected(reply, self.episode_id)

    async def close(self) -> None:
        self._shut("The session has been closed. Open another.")
        await self.line.close()

    def release(self) -> None:
        """Close without waiting."""
        self._shut("The session has been closed. Open another.")
        self.line.release()

    def disown(self, reason: str, *, inherited: bool = False) -> None:
        self._shut(reason)
        self.line.forget(inherited=inherited)

    # One call, with recovery

    async def _reach(self, kind: Any, path: str, argument: Any, timeout: float | None = None) -> Any:
        answer = await self._call(kind, timeout or self.traits.step_timeout, arguments.check_path(path), argument)
        return self.codec.decode(answer.value)

    async def _call(self, kind: Any, timeout: float | None, *fields: Any) -> Any:
        for _ in range(_ATTEMPTS):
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
        self.state = TRANSITIONS[self.state]["send"]
        self._timeout = call.timeout
        try:
            return await self.line.exchange(call)
        except IsolateError as error:
            if not isinstance(error, BrokerUnavailable):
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
            reason = gone.failure.message.partition("\n")[0] if gone.failure else _VANISHED
            log.warning("Episode %r: %s Recovering it from its journal.", self.episode_id, reason)
        else:
            self._end(gone, "The episode isn't replayable, so it is never executed again. Call reset().")

    async def _restore(self) -> None:
        episode_id = self.episode_id
        assert episode_id is not None
        try:
            for _ in range(_ATTEMPTS):
                moved = await self._leave_lost_node()
                try:
                    if moved and await self.hub.reserve(self.waiter, episode_id):
                        raise about(EpisodeTaken("Another session has attached to it."), episode_id)
                    request = p.Restore(self.line.session, episode_id, self.seq, self.hub.placed(p.Recipe("")))
                    with contextlib.suppress(NodeLost):
                        return self._take(await self.waiter.expect(self.line.link, request, p.Grant, episode_id))
                finally:
                    if moved:
                        self.hub.unreserve(episode_id)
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
        """Get a worker for a new episode. A refusal leaves the session as it was."""
        before = self.state, self.last
        live_at = await self.hub.reserve(self.waiter, episode_id) if chosen and episode_id else None
        try:
            if live_at not in (None, self.line.link):
                raise about(
                    EpisodeExists("Another session has this id. Choose another, or attach() to it."),
                    episode_id,
                )
            self._move("begin")
            self.last = None
            for _ in range(_ATTEMPTS):
                await self._leave_lost_node()
                link = self.line.link
                with contextlib.suppress(NodeLost):
                    recipe = await self.hub.ship(self.waiter, link, self.recipe)
                    if self.state == "closed":
                        self._refuse()
                    request = p.Begin(self.line.session, recipe, seed, episode_id, keep)
                    return self._take(await self.waiter.expect(link, request, p.Grant, episode_id))
            raise unexpected(None, episode_id)
        except (EpisodeExists, NotAllowed, AtCapacity):
            if self.state != "closed":
                self.state, self.last = before
            raise
        finally:
            if chosen and episode_id:
                self.hub.unreserve(episode_id)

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
        self.traits, self.pid, self._ended = grant.traits, grant.pid, None
        self.journal = None if grant.journal is None else Path(grant.journal)
        self._move("grant")
        if grant.position is not None:  # or else it is the worker that we had
            self.line.point_at(grant.lane)
            self._stand_at(grant.position)

    def _stand_at(self, position: p.Position) -> None:
        self.seq, self.episode_id, self.seed, self.last = (
            position.seq,
            position.episode_id,
            position.seed,
            None,
        )
        if position.last is not None:
            self._step_of(position.last)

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
