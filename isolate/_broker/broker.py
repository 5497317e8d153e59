"""Answers each request of the protocol. It never runs an environment, and never waits on the loop for one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from isolate import _journal as journal
from isolate._broker import resuming
from isolate._broker.access import Access
from isolate._broker.monitor import Monitor
from isolate._broker.processes.child import DYING_TIMEOUT, Child, Death
from isolate._broker.provisioning import Provisioning
from isolate._broker.retention import Live
from isolate._broker.session_table import Peer, SessionEntry, SessionTable
from isolate._broker.snapshots import KeptSnapshot, Snapshots
from isolate._broker.store import Store, remove
from isolate._protocol import messages as p
from isolate._protocol import status_table
from isolate._protocol.failures import error_of
from isolate._protocol.supervisor_messages import Destination
from isolate._spec import Episode
from isolate._system import system
from isolate.errors import (
    AtCapacity,
    EpisodeOver,
    EpisodeTaken,
    JournalError,
    NotAllowed,
    NotReplayable,
    UnknownEpisode,
)

_MOST_RELAYED = 8  # of calls that may be large


class Broker:
    def __init__(
        self,
        node: str,
        lease: float,
        sessions: SessionTable,
        access: Access,
        provisioning: Provisioning,
        snapshots: Snapshots,
        store: Store,
        monitor: Monitor,
    ) -> None:
        self._node = node
        self._lease = lease
        self._sessions = sessions
        self._access = access
        self._provisioning = provisioning
        self._snapshots = snapshots
        self._store = store
        self._monitor = monitor
        self._attaching: set[tuple[Peer, str]] = set()  # sessions that wait for an entry, so don't have it yet
        self._retained: dict[Peer, dict[str, str]] = {}  # the ids of sessions that an earlier broker had
        sessions.on_evicted = lambda entry: self._close_entry(entry, "closed")

    async def handle(self, peer: Peer, request: p.Request) -> p.Reply:
        match request:
            case p.Begin():
                return await self._begin(peer, request)
            case p.Claim():
                return self._claim(peer, request.session, request.episode_id)
            case p.TakeSnapshot():
                return await self._take_snapshot(peer, request)
            case p.CloseSnapshot():
                self._snapshots.close(peer, request.snapshot)
            case p.Restore():
                return await (self._restore if request.point is None else self._branch)(peer, request)
            case p.Attach():
                return await self._attach(peer, request)
            case p.Fork():
                return await self._fork(peer, request)
            case p.ExplainDeath():
                return await self._explain_death(peer, request)
            case p.ListEpisodes():
                return await self._list_episodes(peer, request)
            case p.Tail():
                entry = self._find(peer, request.session)
                return p.Printed("" if entry is None or entry.worker is None else entry.worker.printed())
            case p.ShowJournal():
                return p.Printed(await self._store.file_to_show(peer.owner, request.episode_id))
            case p.TagClosed():
                if self._sessions.holder(peer.owner, request.episode_id) is not None:
                    raise EpisodeTaken("Another session has taken its id, or has attached to it.")
                await self._store.tag_closed(peer.owner, request)
            case p.FindResumable():
                journals = self._store.journals
                return p.Resumables(await asyncio.to_thread(resuming.resumable, journals, peer.owner, request))
            case p.LocateCall():
                return await self._store.locate_call(peer.owner, request)
            case p.Deposit():
                await asyncio.to_thread(self._store.deposit, peer.owner, request.data)
            case p.Retain():
                episodes = request.episodes[: self._sessions.capacity]
                self._retained[peer] = {session: name for session, name in episodes if not self._find(peer, session)}
                self._snapshots.retain(peer, request.snapshots)
            case p.Close():
                return _done(await self._close(peer, request))
            case p.Leave():
                return _done(await _ended(self.close_all(peer, "closed")))
            case p.Hello():
                return p.Welcome(os.getpid(), self._node)
        return p.Done()

    def relay(
        self, peer: Peer, request: p.Relay, reply: Callable[[p.Reply | Coroutine[Any, Any, p.Reply]], None]
    ) -> None:
        """Pass a call to the worker. This is a TCP client's every step, so it makes no task."""
        entry = self._find(peer, request.session)
        if entry is None or entry.worker is None or entry.capabilities is None or entry.spec is None:
            reply(p.Gone())
            return
        worker, spec, call = entry.worker, entry.spec, p.decode_call(request.call)
        if isinstance(call, p.SetLevels):
            raise NotAllowed("A relay carries the levels in a field of its own.")
        if peer.guest:
            self._access.reach.check(call, spec, entry.capabilities)
        if worker.backlog > (p.MAX_PENDING if isinstance(call, p.GetPosition) else _MOST_RELAYED):
            raise AtCapacity(p.TOO_MANY_PENDING)
        if isinstance(call, p.Reset):
            self._sessions.claim(entry, call.episode_id)
        if request.levels is not None and request.levels != worker.levels:
            entry.levels = worker.levels = request.levels
            worker.send(p.SetLevels(0, None, request.levels))

        def on_answer(data: memoryview | None) -> None:
            if data is None:
                reply(self._gone(entry, worker, request.call))
            else:
                reply(p.Relayed(self._access.reach.screen(call, spec, data) if peer.guest else Raw(data)))

        worker.set_deadline(call.timeout)
        worker.send(request.call, on_answer)

    def close_all(self, peer: Peer, event: Literal["closed", "abandoned"]) -> list[Child | None]:
        self._retained.pop(peer, None)
        self._snapshots.close_all(peer)
        return [self._close_entry(entry, event) for entry in list(peer.sessions)]

    def live(self) -> Live:
        """Return the files that retention must leave."""
        entries, store = self._sessions.current(), self._store
        journals = {store.journal_of(entry.owner, entry.episode_id, entry.session) for entry in entries}
        episodes = [(entry.owner, entry.episode_id) for entry in entries if entry.episode_id]
        episodes += [(peer.owner, name) for peer, held in self._retained.items() for name in held.values()]
        journals |= {path for each in episodes for path in (store.path(*each), store.series(*each))}
        specs = [*(entry.spec for entry in entries if entry.spec), *self._access.named.values()]
        arguments = {f"{each.stored_in}/{name}" for each in specs for name in each.stored.values()}
        parents = filter(None, [*(entry.parent for entry in entries), *self._snapshots.parents(), *store.located()])
        return Live(journals, arguments, set(map(store.parent, parents)))

    def _close_entry(
        self, entry: SessionEntry, event: Literal["closed", "abandoned", "dropped"], *, replaced: bool = False
    ) -> Child | None:
        """Free the session. If its lease ran out or its request failed, the journal stays, to be attached."""
        if entry.task is not None and entry.task is not asyncio.current_task():
            entry.task.cancel()
        worker = self._provisioning.end_worker(entry, replaced=replaced)
        self._monitor.event(event, entry)
        self._provisioning.assign(entry, None)
        self._provisioning.release_folders(entry, worker)
        if event == "closed" or entry.episode_id is None:
            self._finish(entry)
        self._sessions.remove(entry, worker)
        return worker

    async def _close(self, peer: Peer, request: p.Close) -> list[Child]:
        self._attaching.discard((peer, request.session))
        self._retained.get(peer, {}).pop(request.session, None)
        entry = self._find(peer, request.session)
        if entry is None:
            return []
        if request.abandon and entry.capabilities is not None and not entry.capabilities.replayable:
            # The worker is all there is of the episode, so it stays for a lease, in which it can be attached.
            asyncio.get_running_loop().call_later(self._lease, self._expire, peer, request.session)
            return []
        paused = [each.process for each in entry.checkpoints.paused]
        return await _ended(
            [self._close_entry(entry, "dropped" if request.abandon else "closed", replaced=request.replaced), *paused]
        )

    def _expire(self, peer: Peer, session: str) -> None:
        if (entry := self._find(peer, session)) is not None:
            self._close_entry(entry, "abandoned")

    async def _begin(self, peer: Peer, request: p.Begin) -> p.WorkerAssigned | p.Missing:
        known = self._find(peer, request.session)
        spec = self._access.admit(request.spec, peer, peer.owner if known is None else known.owner)
        if spec is None:
            return p.Missing()
        async with self._working_on(peer, request.session) as entry:
            if spec.stored and self._access.admit(request.spec, peer, entry.owner) is None:
                return p.Missing()  # retention has removed an argument while this waited for room
            self._sessions.claim(entry, request.episode_id, search=request.chosen)
            if request.episode_id is None:  # an `open` gets today's source, even in place of a warm worker
                self._provisioning.assign(entry, None)
            self._provisioning.assign(entry, spec)

            def commit() -> None:
                self._finish(entry)
                self._sessions.name(entry, None)
                self._sessions.claim(entry, request.episode_id)
                entry.seed, entry.began, entry.levels = request.seed, time.monotonic(), request.levels
                self._monitor.event("began" if request.episode_id else "opened", entry)

            try:
                return await self._provisioning.build(entry, request.seed, commit)
            except Death as death:
                subject = f"{spec.target} can't be built: its worker"
                failure = death.failure(subject, None if request.episode_id else "SpecError")
                failure.details["_is_a_fault"] = True
                raise error_of(failure) from None
            except AtCapacity:
                self._sessions.claim(entry, None)
                if entry.worker is None and known is not None:  # room ran out only after the earlier worker was ended
                    raise EpisodeOver("Its reset ran out of room halfway. Call reset() again.")  # noqa: B904
                raise

    def _claim(self, peer: Peer, session: str, episode_id: str) -> p.Done | p.Gone:
        if (entry := self._find(peer, session)) is None:
            return p.Gone()
        self._sessions.claim(entry, episode_id, search=True)
        self._monitor.event("began", entry)
        return p.Done()

    async def _restore(self, peer: Peer, request: p.Restore) -> p.WorkerAssigned:
        known = self._find(peer, request.session)
        owner = peer.owner if known is None else known.owner
        if request.episode_id and self._sessions.holder(owner, request.episode_id) not in (None, known):
            raise EpisodeTaken("Another session has attached to it. attach() takes it back, or reset().")
        async with self._working_on(peer, request.session) as entry:
            names = [request.episode_id, *filter(None, [request.renamed])]  # a reset renames a continued journal
            paths = [await self._store.own_file(owner, name, request.session) for name in names]
            source = next(filter(os.path.exists, paths), paths[0])
            assigned = await self._revive(
                entry, request.episode_id, source, request.context, request.seq, request.session
            )
            if source != paths[0]:
                remove(source)
            return assigned

    async def _attach(self, peer: Peer, request: p.Attach) -> p.WorkerAssigned:
        self._attaching.add(waiter := (peer, request.session))
        while (entry := self._holder_of(peer, request.episode_id)) is not None and entry.task is not None:
            await asyncio.wait([entry.task])
        if waiter not in self._attaching:
            raise EpisodeOver("The session was closed while it waited to attach.")
        self._attaching.remove(waiter)
        if entry is not None and entry.episode_id != request.episode_id:
            raise UnknownEpisode("Its reset hasn't begun yet. Attach when that has returned.")
        earlier = entry and (entry.session, entry.peer)
        if entry is not None and request.session not in self._sessions.by_session:
            self._sessions.move(entry, request.session, peer)
        async with self._working_on(peer, request.session) as entry:
            assigned = None
            if earlier and entry.worker is not None and entry.state not in ("lost", "starting"):
                remove(entry.worker.socket_for(earlier[0]))
                try:
                    with contextlib.suppress(Death):
                        assigned = await self._provisioning.change_holder(entry)
                except UnknownEpisode:  # the episode's holder has just begun another, and keeps that
                    self._sessions.move(entry, *earlier)
                    raise
            try:
                if assigned is None:
                    source = await self._store.own_file(entry.owner, request.episode_id, request.session)
                    assigned = await self._revive(entry, request.episode_id, source, request.context, None, None)
            except Exception:
                self._close_entry(entry, "dropped")
                raise
            assert entry.spec is not None
            self._monitor.event("attached", entry)
            return replace(assigned, spec=self._access.shown(entry.spec, peer))

    async def _revive(
        self,
        entry: SessionEntry,
        episode_id: str | None,
        source: str,
        context: p.EncodedSpec | None,
        seq: int | None,
        expect: str | None,
    ) -> p.WorkerAssigned:
        """Go on from a checkpoint, or else from the start of the journal."""
        self._sessions.refresh(entry)
        self._sessions.name(entry, episode_id)
        try:
            replayable = entry.capabilities is not None and entry.capabilities.replayable
            destination = Destination(seq, source if self._store.keeps_journals and seq != 0 else None, None, expect)
            destination.folder = entry.seen_folder.path if entry.seen_folder else None
            paused = entry.checkpoints.paused
            if self._provisioning.nearest(entry, seq, paused, replayable=replayable):
                self._monitor.event("resumed", entry)
            else:
                replayable, destination = True, await self._from_journal(entry, source, destination, context)
                self._monitor.event("replaying", entry)
            return await self._provisioning.go_to(entry, destination, paused, replayable=replayable)
        except Death as death:
            raise error_of(death.failure("The worker that was replaying it")) from None
        except EpisodeTaken:
            self._sessions.name(entry, None)
            raise

    async def _from_journal(
        self, entry: SessionEntry, path: str, destination: Destination, context: p.EncodedSpec | None
    ) -> Destination:
        """Check that the journal may be replayed, and learn from it what this broker doesn't know of the episode."""
        if not os.path.exists(path):
            raise UnknownEpisode("It isn't live here and has no journal. episodes() lists the live ones.")
        with journal.Reader(path) as reader:
            header = reader.header
            if header.owner != entry.owner and entry.peer.guest:
                raise UnknownEpisode("It isn't live here and has no journal. episodes() lists the live ones.")
            if destination.folder is None or not header.replayable:
                extent = await asyncio.to_thread(reader.extent, destination.seq)
                if destination.holder not in (None, extent.session) and not header.replayable:
                    raise EpisodeTaken("Another session has taken its id. Call reset().")  # or else a worker says so
                destination = replace(destination, folder=extent.folder)
        if not header.replayable:
            raise NotReplayable("Its worker is gone, and it isn't replayable, so it is never executed again.")
        self._provisioning.assign(entry, entry.spec or self._access.readmit(header.spec, context, entry))
        return destination

    async def _take_snapshot(self, peer: Peer, request: p.TakeSnapshot) -> p.Point | p.Gone:
        entry = self._find(peer, request.session)
        snapshot = entry and await self._snapshots.take(entry, request.seq, request.snapshot)
        return p.Point(request.snapshot, request.seq, snapshot.parent) if snapshot else p.Gone()

    async def _branch(self, peer: Peer, request: p.Restore) -> p.WorkerAssigned:
        """Restore a snapshot, in a session old or new."""
        point = request.point
        assert point is not None
        if (
            snapshot := self._snapshots.find(peer, point.snapshot)
        ) and request.session not in self._sessions.by_session:
            self._sessions.add(request.session, peer, snapshot.owner)
        async with self._working_on(peer, request.session) as entry:
            if snapshot is not None:
                return await self._start_branch(entry, request.episode_id, snapshot)
            if point.parent is None:
                raise NotReplayable("The snapshot has been closed, or its broker has died, and it has no journal.")
            path = self._store.parent(point.parent)
            destination = Destination(point.seq, path, point.parent.size, recall=point.recall)
            destination = await self._from_journal(entry, path, destination, request.context)
            return await self._go_to_branch(entry, request.episode_id, destination, [], replayable=True)

    async def _start_branch(
        self, entry: SessionEntry, episode_id: str | None, origin: KeptSnapshot
    ) -> p.WorkerAssigned:
        paused = self._snapshots.lend(origin, entry)
        how = {"replayable": origin.replayable, "seed": origin.capabilities.built_under}
        return await self._go_to_branch(entry, episode_id, origin.destination, paused, **how)

    async def _go_to_branch(
        self, entry: SessionEntry, episode_id: str | None, destination: Destination, paused: Any, **how: Any
    ) -> p.WorkerAssigned:
        def commit() -> None:
            self._finish(entry)
            self._sessions.free(entry.checkpoints)
            self._sessions.name(entry, episode_id)
            entry.began = time.monotonic()

        self._sessions.claim(entry, episode_id)
        try:
            return await self._provisioning.go_to(entry, destination, paused, on_commit=commit, **how)
        except Death as death:
            raise error_of(death.failure("The worker that was replaying it")) from None
        finally:
            self._sessions.claim(entry, None)

    async def _fork(self, peer: Peer, request: p.Fork) -> p.WorkersAssigned | p.Gone:
        """A fork is a snapshot that nobody keeps, restored in new sessions."""
        if (parent := self._find(peer, request.session)) is None:
            return p.Gone()
        if len(request.children) >= self._sessions.capacity:
            raise AtCapacity(f"That many forks can't fit in the broker's {self._sessions.capacity} sessions.")

        async def fork(origin: KeptSnapshot, session: str, episode_id: str) -> p.WorkerAssigned:
            if self._find(peer, session) is None:
                raise EpisodeOver("The fork was closed before it was made.")
            async with self._working_on(peer, session) as entry:
                assigned = await self._start_branch(entry, episode_id if origin.episode_id else None, origin)
                self._monitor.event("forked", entry, parent=origin.episode_id)
                return assigned

        # Now, so that a `Close` right behind this request finds them.
        by_session = self._sessions.by_session
        added = [self._sessions.add(name, peer, parent.owner) for name, _ in request.children if name not in by_session]
        tasks, origin = [], None
        try:
            if origin := await self._snapshots.take(parent, request.seq, None):
                tasks = [asyncio.ensure_future(fork(origin, *child)) for child in request.children]
                forks, added = await asyncio.gather(*tasks), []
                return p.WorkersAssigned(forks)
            return p.Gone()
        finally:
            for task in tasks:
                task.cancel()
            for entry in added:
                if by_session.get(entry.session) is entry:
                    self._close_entry(entry, "closed")
            if origin:
                self._snapshots.end(origin)

    async def _explain_death(self, peer: Peer, request: p.ExplainDeath) -> p.Gone | p.Relayed:
        entry = self._find(peer, request.session)
        if entry is None or (worker := entry.worker) is None:
            return p.Gone()
        if peer.guest:  # or this would be a way to have a call executed unchecked
            raise NotAllowed("An inquest is for a client that calls its worker directly.")
        if request.silent and worker.status[status_table.DEADLINE] > time.monotonic():  # a checkpoint takes its time
            answer: asyncio.Future[memoryview | None] = asyncio.get_running_loop().create_future()
            worker.send(request.call, lambda data: None if answer.done() else answer.set_result(data))
            if (data := await answer) is not None:
                return p.Relayed(Raw(data))
        elif request.silent and worker.death is None:
            worker.timed_out = True
            worker.status[status_table.LIMIT] = p.decode_call(request.call).timeout or 0.0
        else:
            await asyncio.wait([worker.ended], timeout=0.5)  # let a dying worker tell its own cause
        worker.kill()
        await _ended([worker])
        return await self._gone(entry, worker, request.call)

    async def _gone(self, entry: SessionEntry, worker: Child, call: Raw) -> p.Gone:
        death = worker.death
        if death is None or worker.retired:
            return p.Gone()
        asked, advice = p.decode_call(call), ""
        if death.in_call and entry.spec and entry.spec.baseline is None and not isinstance(asked, p.Rest | p.Reopen):
            self._sessions.refresh(entry)
            with contextlib.suppress(JournalError):  # the death is what its caller has to hear of
                path = await self._store.own_file(entry.owner, entry.episode_id, entry.session)
                if command := await self._store.keep_crash(path, journal.Fatal(asked, death.summary())):
                    advice = f"\nTo reproduce it: {command}"
        # A call that was executed, and whose answer was lost, is sent again only if it may be repeated.
        replayable = entry.capabilities is not None and entry.capabilities.replayable
        executed = not isinstance(asked, p.Renew) and 0 < asked.seq == worker.status[status_table.CALLS]
        return p.Gone(death.failure(advice=advice), death.in_call or (executed and not replayable), death.notices)

    async def _list_episodes(self, peer: Peer, request: p.ListEpisodes) -> p.Listing:
        if request.episode_id is None:
            entries = [each for each in self._sessions.current() if not peer.guest or each.owner == peer.owner]
        else:
            entries = [entry] if (entry := self._holder_of(peer, request.episode_id, everyones=False)) else []
        episodes = [self._describe(entry) for entry in entries if entry.episode_id or entry.claimed]
        if request.memory:
            episodes = await asyncio.to_thread(
                lambda: [replace(each, memory=each.pid and system.memory_of(each.pid)) for each in episodes]
            )
        warm = [] if peer.guest else self._provisioning.warm()
        return p.Listing(episodes, self._sessions.taken - len(self._sessions.warm()), self._sessions.capacity, warm)

    def _describe(self, entry: SessionEntry) -> Episode:
        worker, state = entry.worker, entry.state
        return Episode(
            entry.episode_id or entry.claimed or "",
            "" if entry.spec is None else entry.spec.alias or entry.spec.target,
            state,
            None if worker is None or state == "lost" else worker.pid,
            0 if worker is None else int(worker.status[status_table.STEPS]),
            entry.seed if entry.capabilities is None or entry.capabilities.seedable else None,
            self._node,
            time.monotonic() - entry.began,
            client=entry.peer.name,
        )

    @contextlib.asynccontextmanager
    async def _working_on(self, peer: Peer, session: str) -> AsyncIterator[SessionEntry]:
        """Yield the session's entry, once it has room. A newer request cancels the one before it."""
        entry = self._find(peer, session)
        if entry is None:
            if session in self._sessions.by_session:
                raise EpisodeTaken("This session belongs to another client.")
            entry = self._sessions.add(session, peer)
        if entry.task is not None:
            entry.task.cancel()
        entry.task = task = asyncio.current_task()
        was_admitted = entry.admitted
        try:
            await self._sessions.admit(entry)
            yield entry
            self._retained.get(peer, {}).pop(session, None)
        except Exception:
            if not was_admitted and self._sessions.by_session.get(session) is entry:
                self._close_entry(entry, "dropped")
            raise
        finally:
            if entry.task is task:
                entry.task = None

    def _finish(self, entry: SessionEntry) -> None:
        path = self._store.journal_of(entry.owner, entry.episode_id, entry.session)
        if self._store.temporary or entry.episode_id is None:
            remove(path)
        if self._store.temporary and (entry.journal_file or "").endswith(journal.SERIES):
            remove(f"{self._store.journals}/{entry.journal_file}")
        self._store.changed.set()

    def _find(self, peer: Peer, session: str) -> SessionEntry | None:
        entry = self._sessions.by_session.get(session)
        return entry if entry is not None and entry.peer is peer else None

    def _holder_of(self, peer: Peer, episode_id: str, *, everyones: bool = True) -> SessionEntry | None:
        """Each key has ids of its own. The broker's own user may reach everyone's."""
        entry = self._sessions.holder(peer.owner, episode_id)
        if entry is None and everyones and not peer.guest:
            return next((each for each in self._sessions.current() if each.episode_id == episode_id), None)
        return entry


async def _ended(workers: list[Child | None]) -> list[Child]:
    if ending := [worker for worker in workers if worker is not None]:
        patience = 3 * DYING_TIMEOUT + max(worker.close_timeout for worker in ending)
        await asyncio.wait([worker.ended for worker in ending], timeout=patience)
    return ending


def _done(closed: list[Child]) -> p.Done:
    troubled = next((worker for worker in closed if worker.close_problem), None)
    return p.Done() if troubled is None else p.Done(troubled.close_problem, troubled.timed_out)
