"""Snapshots: each is a place in a journal, with a paused process for as long as there is room for one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from isolate._broker.folders import SessionFolder
from isolate._broker.processes.paused import PausedProcess
from isolate._broker.processes.templates import Template
from isolate._broker.provisioning import Provisioning
from isolate._broker.session_table import Peer, Place, SessionEntry, SessionTable
from isolate._broker.store import Store
from isolate._protocol.failures import error_of
from isolate._protocol.messages import Capabilities, EncodedSpec, Failure, Levels, Parent, Point
from isolate._protocol.supervisor_messages import Destination, Paused, Report
from isolate.errors import AtCapacity, EpisodeOver, NotReplayable

MOST_SNAPSHOTS = 100_000  # for each client


@dataclass(eq=False)
class KeptSnapshot:
    owner: str
    episode_id: str | None
    spec: EncodedSpec
    template: Template
    capabilities: Capabilities
    levels: Levels
    seen_folder: SessionFolder | None
    place: Place
    destination: Destination
    parent: Parent | None = None

    @property
    def replayable(self) -> bool:
        """With no call yet there is nothing to execute again."""
        return self.capabilities.replayable or not self.destination.seq


class Snapshots:
    def __init__(self, sessions: SessionTable, provisioning: Provisioning, store: Store) -> None:
        self._sessions = sessions
        self._provisioning = provisioning
        self._store = store
        self._by_peer: dict[Peer, dict[str, KeptSnapshot | Point | None]] = {}  # a point is one of an earlier broker's

    async def take(self, entry: SessionEntry, seq: int, name: str | None) -> KeptSnapshot | None:
        """Return None if the worker has gone. One with no `name` is for a fork, and takes no room."""
        self._sessions.refresh(entry)
        if entry.state in ("lost", "starting") or not (entry.capabilities and entry.spec and entry.template):
            return None
        named = self._by_peer.setdefault(entry.peer, {}) if name else {}
        if len(named) >= MOST_SNAPSHOTS:
            raise AtCapacity(f"This client is at its limit of {MOST_SNAPSHOTS:,} snapshots. Close some.")
        seen, session = entry.seen_folder and entry.seen_folder.hold(), entry.session
        about = entry.owner, entry.episode_id, entry.spec, entry.template.hold(), entry.capabilities, entry.levels
        snapshot = KeptSnapshot(*about, seen, Place(entry.peer), Destination(seq, folder=seen.path if seen else None))
        try:
            named[name or ""] = None
            report = await self._pause(entry, snapshot, counted=name is not None)
            if self._sessions.by_session.get(session) is not entry or (name or "") not in named:
                raise EpisodeOver("It was closed, or attached elsewhere, while it was being copied.")
            if report is not None:
                if report.blocker is not None and not snapshot.replayable:
                    raise self._not_replayable(snapshot, report.blocker)
                named[name or ""] = snapshot
                return snapshot
        finally:
            if named.get(name or "") is not snapshot:
                named.pop(name or "", None)
                self.end(snapshot)
        return None

    def find(self, peer: Peer, name: str) -> KeptSnapshot | None:
        if not isinstance(snapshot := self._by_peer.get(peer, {}).get(name), KeptSnapshot):
            return None
        if snapshot.place.paused:
            self._sessions.reserve(snapshot.place, "a snapshot", evict=False)  # a snapshot in use gives way last
        return snapshot

    def lend(self, snapshot: KeptSnapshot, entry: SessionEntry) -> list[PausedProcess]:
        """Make the session one of the snapshot's environment, and return the paused process if there is one."""
        paused = snapshot.place.paused
        entry.spec = entry.spec or snapshot.spec
        self._provisioning.take_folder(entry, paused[0].folder.path if paused else snapshot.destination.folder)
        if paused and paused[0].copy_blocker and paused[0].folder is not entry.folder and not snapshot.replayable:
            raise self._not_replayable(snapshot, paused[0].copy_blocker)
        if entry.template is not None:
            entry.template.release()
        entry.spec, entry.template = snapshot.spec, snapshot.template.hold()
        entry.levels = entry.levels or snapshot.levels
        return paused

    def retain(self, peer: Peer, points: list[Point]) -> None:
        for point in points[:MOST_SNAPSHOTS]:
            self._by_peer.setdefault(peer, {}).setdefault(point.snapshot, point)

    def parents(self) -> Iterator[Parent | None]:
        return (each.parent for named in self._by_peer.values() for each in named.values() if each is not None)

    def close(self, peer: Peer, name: str) -> None:
        if isinstance(snapshot := self._by_peer.get(peer, {}).pop(name, None), KeptSnapshot):
            self.end(snapshot)

    def close_all(self, peer: Peer) -> None:
        for name in list(self._by_peer.get(peer, ())):
            self.close(peer, name)
        self._by_peer.pop(peer, None)

    def end(self, snapshot: KeptSnapshot) -> None:
        self._sessions.free(snapshot.place)
        snapshot.template.release()
        if snapshot.seen_folder is not None:
            snapshot.seen_folder.release()
        self._store.changed.set()

    async def _pause(self, entry: SessionEntry, snapshot: KeptSnapshot, *, counted: bool) -> Paused | None:
        place, destination = snapshot.place, snapshot.destination
        place.needed = not snapshot.replayable
        if counted and place.needed:
            self._sessions.reserve(place, "a snapshot", evict=True)
        reported: asyncio.Future[Report | None] = asyncio.get_running_loop().create_future()
        place.paused.append(
            self._provisioning.pause(entry, lambda each: None if reported.done() else reported.set_result(each))
        )
        if isinstance(report := await reported, Failure):
            raise error_of(report)
        if not isinstance(report, Paused):
            return None
        if report.seq != destination.seq:
            raise EpisodeOver("It went on while it was being copied.")
        snapshot.capabilities = replace(snapshot.capabilities, built_under=report.built_under)
        if report.parent is not None:
            snapshot.parent = report.parent
            destination.journal, destination.size = self._store.parent(report.parent), report.parent.size
        kept = report.blocker is None
        if counted and kept:
            kept = False
            with contextlib.suppress(AtCapacity):
                self._sessions.reserve(place, "a snapshot", evict=True)
                kept = True
        if not kept:
            self._sessions.free(place)
        return report

    def _not_replayable(self, snapshot: KeptSnapshot, blocker: str) -> NotReplayable:
        why_not = "its spec forbids that. End or close that first, or pass replayable=True if its calls may be repeated"
        if not (snapshot.capabilities.seedable and self._store.keeps_journals):
            why_not = "journals are off" if snapshot.capabilities.seedable else "it forbids seeding"
        return NotReplayable(f"It can't be forked live, as the environment {blocker}. Nor by replay, as {why_not}.")
