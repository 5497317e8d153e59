"""Answers each request of the protocol. It never runs an environment, and never waits on the loop for one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Literal

import msgspec
import psutil
from msgspec import Raw

from isolate._broker.access import Access
from isolate._broker.monitor import Monitor
from isolate._broker.processes.child import Child, Death
from isolate._broker.seats import Peer, Seat, Seats
from isolate._broker.staffing import Staffing
from isolate._broker.store import Store, remove
from isolate._spec import Episode
from isolate._wire import board, journal
from isolate._wire import protocol as p
from isolate._wire.failures import error_of
from isolate.errors import AtCapacity, EpisodeOver, EpisodeTaken, NotReplayable, UnknownEpisode

_MOST_RELAYED = 8  # of calls that may be large


class Broker:
    def __init__(
        self, node: str, lease: float, seats: Seats, access: Access, staffing: Staffing, store: Store, monitor: Monitor
    ) -> None:
        self._node = node
        self._lease = lease
        self._seats = seats
        self._access = access
        self._staffing = staffing
        self._store = store
        self._monitor = monitor
        self._attaching: set[tuple[Peer, str]] = set()  # sessions that wait for a seat, so don't have it yet

    async def handle(self, peer: Peer, request: p.Request) -> p.Reply:
        match request:
            case p.Begin():
                return await self._begin(peer, request)
            case p.Restore():
                return await self._restore(peer, request)
            case p.Attach():
                return await self._attach(peer, request)
            case p.Branch():
                return await self._branch(peer, request)
            case p.Inquest():
                return await self._inquest(peer, request)
            case p.Survey():
                return await self._survey(peer, request)
            case p.Tail():
                seat = self._find(peer, request.session)
                return p.Printed("" if seat is None or seat.worker is None else seat.worker.printed())
            case p.Close():
                await self._close(peer, request)
            case p.Leave():
                await _ended([self.close(seat) for seat in list(peer.seats)])
            case p.Hello():
                return p.Welcome(os.getpid(), self._node)
        return p.Done()

    def relay(
        self, peer: Peer, request: p.Relay, reply: Callable[[p.Reply | Coroutine[Any, Any, p.Reply]], None]
    ) -> None:
        """Pass a call to the worker. This is a TCP client's every step, so it makes no task."""
        seat = self._find(peer, request.session)
        if seat is None or seat.worker is None or seat.traits is None:
            reply(p.Gone())
            return
        worker, call = seat.worker, p.decode_call(request.call)
        if peer.guest:
            self._access.check_call(call, seat.traits, seat.episode_id)
        if worker.backlog > (p.MAX_PENDING if isinstance(call, p.Locate) else _MOST_RELAYED):
            raise AtCapacity(p.TOO_MANY_PENDING)
        worker.allow(call.timeout)
        worker.send(
            request.call,
            lambda data: reply(self._gone(seat, worker, request.call) if data is None else p.Relayed(Raw(data))),
        )

    def close(self, seat: Seat, event: Literal["closed", "abandoned", "dropped"] = "closed") -> Child | None:
        """Free the session. If its lease ran out or its request failed, the journal stays, to be attached."""
        if seat.task is not None and seat.task is not asyncio.current_task():
            seat.task.cancel()
        self._monitor.event(event, seat)
        worker = self._staffing.dismiss(seat)
        self._staffing.assign(seat, None)
        if event == "closed":
            self._finish(seat)
        self._seats.remove(seat)
        return worker

    async def _close(self, peer: Peer, request: p.Close) -> None:
        self._attaching.discard((peer, request.session))
        seat = self._find(peer, request.session)
        if seat is None:
            return
        if request.abandon and seat.traits is not None and not seat.traits.replayable:
            # Its worker is all there is of the episode, so that stays for a lease, in which it can be attached.
            asyncio.get_running_loop().call_later(self._lease, self._expire, peer, request.session)
        else:
            await _ended([self.close(seat, "dropped" if request.abandon else "closed")])

    def _expire(self, peer: Peer, session: str) -> None:
        if (seat := self._find(peer, session)) is not None:
            self.close(seat, "abandoned")

    async def _begin(self, peer: Peer, request: p.Begin) -> p.Grant:
        recipe = self._access.admit(request.recipe, peer)
        async with self._working_on(peer, request.session) as seat:
            self._seats.check_free(seat, request.episode_id)
            keep = request.keep and seat.state in ("idle", "over") and _same_build(seat.recipe, recipe)
            path = request.episode_id and self._store.path(seat.owner, request.episode_id)
            carried = [old for old in seat.journals if keep and os.path.exists(old)]
            if not keep:
                self._finish(seat)
            self._seats.name(seat, request.episode_id)
            if path and path not in carried:
                self._store.make_way(path)
            seat.journals = [path, *carried] if path else carried
            seat.seed, seat.began = request.seed, time.monotonic()
            self._staffing.assign(seat, seat.recipe if keep else recipe)
            self._monitor.event("began" if path else "opened", seat)
            if keep:
                return self._staffing.grant(seat)
            try:
                return await self._staffing.build(seat, request.seed)
            except Death as death:
                subject = f"{recipe.target} can't be built: its worker"
                raise error_of(death.failure(subject, None if path else "SpecError")) from None

    async def _restore(self, peer: Peer, request: p.Restore) -> p.Grant:
        known = self._find(peer, request.session)
        owner = peer.owner if known is None else known.owner
        if self._seats.by_episode.get((owner, request.episode_id), known) is not known:
            raise EpisodeTaken("Another session has attached to it. attach() takes it back, or reset().")
        async with self._working_on(peer, request.session) as seat:
            return await self._revive(seat, request.episode_id, request.context, request.seq, request.session)

    async def _attach(self, peer: Peer, request: p.Attach) -> p.Grant:
        self._attaching.add(waiter := (peer, request.session))
        while (seat := self._holder_of(peer, request.episode_id)) is not None and seat.task is not None:
            await asyncio.wait([seat.task])
        if waiter not in self._attaching:
            raise EpisodeOver("The session was closed while it waited to attach.")
        self._attaching.remove(waiter)
        if seat is not None and seat.state == "idle" and not (seat.worker and seat.worker.cells[board.CALLS]):
            raise UnknownEpisode("Its reset hasn't begun yet. Attach when that has returned.")
        if seat is not None and request.session not in self._seats.by_session:
            earlier = seat.session
            self._seats.move(seat, request.session, peer)
            if seat.worker is not None:
                remove(f"{seat.worker.folder}.{earlier}")
        async with self._working_on(peer, request.session) as seat:
            grant = None
            if seat.state not in ("lost", "starting"):
                with contextlib.suppress(Death):
                    grant = await self._staffing.adopt(seat)
            try:
                grant = grant or await self._revive(seat, request.episode_id, request.context, None, None)
            except Exception:
                self.close(seat, "dropped")
                raise
            assert seat.recipe is not None
            self._monitor.event("attached", seat)
            return msgspec.structs.replace(grant, recipe=self._access.shown(seat.recipe, peer))

    async def _revive(
        self, seat: Seat, episode_id: str, context: p.Recipe | None, seq: int | None, expect: str | None
    ) -> p.Grant:
        path = self._store.path(seat.owner, episode_id)
        if not os.path.exists(path):
            raise UnknownEpisode("It isn't live here and has no journal. episodes() lists the live ones.")
        with journal.Reader(path) as reader:
            header = reader.header
            # A worker checks this as it replays. Here it keeps another session's journal from passing as ours.
            if expect and not header.replayable and (await asyncio.to_thread(reader.extent)).session != expect:
                raise EpisodeTaken("Another session has taken its id. Call reset().")
        if not header.replayable:
            raise NotReplayable("Its worker is gone, and it isn't replayable, so it is never executed again.")
        self._staffing.assign(seat, seat.recipe or self._access.readmit(header.recipe, context, seat.peer))
        self._seats.name(seat, episode_id)
        seat.journals = [path]
        self._monitor.event("replaying", seat)
        try:
            return await self._staffing.replay(seat, path, seq, expect)
        except Death as death:
            raise error_of(death.failure("The worker that was replaying it")) from None
        except EpisodeTaken:
            self._seats.name(seat, None)
            seat.journals = []
            raise

    async def _branch(self, peer: Peer, request: p.Branch) -> p.Grants | p.Gone:
        parent = self._find(peer, request.session)
        if parent is None or parent.episode_id is None or parent.state in ("lost", "starting"):
            return p.Gone()
        if len(request.children) >= self._seats.capacity:
            raise AtCapacity(f"That many forks can't fit in the broker's {self._seats.capacity} sessions.")

        async def branch(session: str, episode_id: str) -> p.Grant:
            if self._find(peer, session) is None:
                raise EpisodeOver("The fork was closed before it was made.")
            async with self._working_on(peer, session) as seat:
                if parent.session != request.session or parent.traits is None or parent.episode_id is None:
                    raise EpisodeOver("It ended, or was attached elsewhere, while it was being forked.")
                self._seats.name(seat, episode_id)
                seat.journals = [self._store.path(seat.owner, episode_id)]
                self._staffing.assign(seat, parent.recipe)
                self._monitor.event("forked", seat, parent=parent.episode_id)
                try:
                    return await self._staffing.fork(seat, parent, request.seq)
                except Death as death:
                    raise error_of(death.failure("The worker that was replaying it")) from None

        for session, _ in request.children:  # now, so that a `Close` right behind this request finds them
            if session not in self._seats.by_session:
                self._seats.add(session, peer, parent.owner)
        tasks = [asyncio.ensure_future(branch(*child)) for child in request.children]
        try:
            return p.Grants(await asyncio.gather(*tasks))
        except BaseException:
            for task, (session, _) in zip(tasks, request.children, strict=True):
                task.cancel()
                if (seat := self._find(peer, session)) is not None:
                    self.close(seat)
            raise

    async def _inquest(self, peer: Peer, request: p.Inquest) -> p.Gone:
        seat = self._find(peer, request.session)
        if seat is None or (worker := seat.worker) is None:
            return p.Gone()
        if request.silent and worker.death is None:
            worker.timed_out = True
            worker.cells[board.LIMIT] = p.decode_call(request.call).timeout or 0.0
        else:
            await asyncio.wait([worker.ended], timeout=0.5)  # let a dying worker tell its own cause
        worker.kill()
        await _ended([worker])
        return await self._gone(seat, worker, request.call)

    async def _gone(self, seat: Seat, worker: Child, call: Raw) -> p.Gone:
        death = worker.death
        if death is None or worker.retired:
            return p.Gone()
        advice = ""
        if death.in_call and seat.recipe is not None and seat.recipe.control is None:
            paths = [journal.draft_of(self._store.journals, seat.session), *seat.journals]
            if command := await self._store.keep_crash(paths, p.decode_call(call).seq - 1, call, death.summary()):
                advice = f"\nTo reproduce it: {command}"
        return p.Gone(death.failure(advice=advice), death.in_call)

    async def _survey(self, peer: Peer, request: p.Survey) -> p.Listing:
        if request.episode_id is None:
            seats = [seat for seat in self._seats.by_episode.values() if not peer.guest or seat.owner == peer.owner]
        else:
            seats = [seat] if (seat := self._holder_of(peer, request.episode_id)) else []
        episodes = [self._describe(seat) for seat in seats]
        if request.memory:
            episodes = await asyncio.to_thread(lambda: [_with_memory(episode) for episode in episodes])
        return p.Listing(episodes, self._seats.taken, self._seats.capacity, [] if peer.guest else self._staffing.warm())

    def _describe(self, seat: Seat) -> Episode:
        worker, state = seat.worker, seat.state
        return Episode(
            seat.episode_id or "",
            "" if seat.recipe is None else seat.recipe.alias or seat.recipe.target,
            state,
            None if worker is None or state == "lost" else worker.pid,
            0 if worker is None else int(worker.cells[board.STEPS]),
            seat.seed if seat.traits is None or seat.traits.seedable else None,
            self._node,
            time.monotonic() - seat.began,
            client=seat.peer.name,
        )

    @contextlib.asynccontextmanager
    async def _working_on(self, peer: Peer, session: str) -> AsyncIterator[Seat]:
        """Yield the session's seat, once it has room. A newer request cancels the one before it."""
        seat = self._find(peer, session)
        if seat is None:
            if session in self._seats.by_session:
                raise EpisodeTaken("This session belongs to another client.")
            seat = self._seats.add(session, peer)
        if seat.task is not None:
            seat.task.cancel()
        seat.task = task = asyncio.current_task()
        was_seated = seat.seated
        try:
            await self._seats.seat(seat)
            yield seat
        except Exception:
            if not was_seated and self._seats.by_session.get(session) is seat:
                self.close(seat, "dropped")
            raise
        finally:
            if seat.task is task:
                seat.task = None

    def _finish(self, seat: Seat) -> None:
        for path in seat.journals:
            self._store.finish(path)

    def _find(self, peer: Peer, session: str) -> Seat | None:
        seat = self._seats.by_session.get(session)
        return seat if seat is not None and seat.peer is peer else None

    def _holder_of(self, peer: Peer, episode_id: str) -> Seat | None:
        """Each key has ids of its own. The broker's own user may reach everyone's."""
        seat = self._seats.by_episode.get((peer.owner, episode_id))
        if seat is None and not peer.guest:
            return next((seat for seat in self._seats.by_episode.values() if seat.episode_id == episode_id), None)
        return seat


def _same_build(one: p.Recipe | None, other: p.Recipe) -> bool:
    """A recovery may have widened the module path, which is no reason to drop a worker's state."""
    return one is not None and msgspec.structs.replace(one, path=other.path, cwd=other.cwd) == other


async def _ended(workers: list[Child | None]) -> None:
    if endings := [worker.ended for worker in workers if worker is not None]:
        await asyncio.wait(endings, timeout=15)


def _with_memory(episode: Episode) -> Episode:
    with contextlib.suppress(psutil.Error):
        if episode.pid is not None:
            return msgspec.structs.replace(episode, memory=psutil.Process(episode.pid).memory_full_info().pss)
    return episode
