"""The broker's table: which client holds which session, under which episode id, and who waits for room."""

from __future__ import annotations

import asyncio
import heapq
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from isolate._broker.folders import SessionFolder
from isolate._broker.processes.child import Child
from isolate._broker.processes.paused import PausedProcess
from isolate._broker.processes.templates import Template
from isolate._protocol import status_table
from isolate._protocol.messages import ID_IN_USE, Capabilities, EncodedSpec, Levels, Parent
from isolate.errors import AtCapacity, EpisodeExists

_MOST_WAITING = 4096  # for each client
_FORKS_AT_ONCE = 4  # for each client, so that a burst of opens doesn't queue ahead of everyone else's
_GENERATED = re.compile(r"(?:\A|/)[0-9a-f]{20}\Z")  # only such an id can be in use without our knowing


@dataclass(eq=False)
class Peer:
    """A client."""

    local: bool  # on a Unix socket, so of this machine and user
    guest: bool  # held to the operator's rules
    owner: str  # whose episodes it sees: "" for the broker's own user, else its key
    name: str | None = None  # what the list of clients calls its key
    sessions: set[SessionEntry] = field(default_factory=set)
    turn: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_FORKS_AT_ONCE))


@dataclass(eq=False)
class Place:
    """Room for paused processes, which counts as one session: a snapshot's, or a session's for its checkpoint."""

    peer: Peer
    needed: bool = False  # if not, it gives way to any that is
    is_standing: bool = False  # the place is kept while empty, since its session can't recover without it
    paused: list[PausedProcess] = field(default_factory=list)

    def keep(self, kept: Collection[PausedProcess] = ()) -> None:
        for each in self.paused:
            if each not in kept:
                each.end()
        self.paused = list(kept)


@dataclass(eq=False)
class SessionEntry:
    session: str
    peer: Peer
    owner: str
    checkpoints: Place
    admitted: bool = False  # counted against capacity
    slot: int = 0  # the value of ISOLATE_SLOT
    spec: EncodedSpec | None = None
    levels: Levels = field(default_factory=dict)
    template: Template | None = None
    worker: Child | None = None
    instance: object = None  # the same for all workers that go back to one construction
    folder: SessionFolder | None = None
    seen_folder: SessionFolder | None = None  # the one at whose path its worker sees that
    parent: Parent | None = None  # of its journal
    journal_file: str | None = None  # the name of the one that its worker writes
    capabilities: Capabilities | None = None  # None until the worker is ready
    episode_id: str | None = None  # as of the last `refresh`
    claimed: str | None = None  # the id of the reset that is to come
    seed: int | None = None
    began: float = field(default_factory=time.monotonic)
    task: asyncio.Task[Any] | None = None  # what the broker is doing for it

    @property
    def state(self) -> str:
        if self.worker is not None and self.worker.rests:
            return "warm"
        if self.worker is None or self.capabilities is None:
            return "starting" if self.task is not None else "lost"
        if self.worker.death is not None:
            return "lost"
        if self.worker.status[status_table.IN_CALL]:
            return "busy"
        return "over" if self.worker.status[status_table.OVER] else "idle"


class SessionTable:
    def __init__(self, capacity: int, share: int | None, wait: float) -> None:
        self.capacity = capacity
        self._share = share or capacity
        self._wait = wait
        self.by_session: dict[str, SessionEntry] = {}
        self._by_episode: dict[tuple[str, str], SessionEntry] = {}  # by its id, and by the one it has claimed
        self.taken = 0
        self.episodes_begun = 0
        self._held: dict[Peer, int] = {}
        self._waiting: dict[Peer, dict[SessionEntry, asyncio.Future[None]]] = {}
        self._places: dict[Place, None] = {}  # the least recently used first
        self._free_slots: list[int] = []
        self._slots = 0
        #: Closes a session whose warm worker has given way.
        self.on_evicted: Callable[[SessionEntry], object] = lambda entry: None
        #: Hears whether any session is waiting for room.
        self.on_crowded: Callable[[bool], object] = lambda crowded: None

    def add(self, session: str, peer: Peer, owner: str | None = None) -> SessionEntry:
        self.by_session[session] = entry = SessionEntry(
            session, peer, peer.owner if owner is None else owner, Place(peer)
        )
        peer.sessions.add(entry)
        return entry

    def move(self, entry: SessionEntry, session: str, peer: Peer) -> None:
        """Hand an entry to another session, so that its earlier holder is a stranger from here on."""
        if peer is not entry.peer and self._held.get(peer, 0) >= self._share:
            raise AtCapacity(f"This client is at its limit of {self._share} sessions. Close one first.")
        del self.by_session[entry.session]
        entry.peer.sessions.discard(entry)
        places = 1 + (entry.checkpoints in self._places)
        self._count(entry.peer, -places)
        entry.session, entry.peer, entry.checkpoints.peer = session, peer, peer
        self.by_session[session] = entry
        peer.sessions.add(entry)
        self._count(peer, places)
        self._admit_next()  # the earlier holder may have been waiting at its share

    def remove(self, entry: SessionEntry, worker: Child | None) -> None:
        self.name(entry, None)
        del self.by_session[entry.session]
        entry.peer.sessions.discard(entry)
        entry.checkpoints.is_standing = False
        self.free(entry.checkpoints)
        if entry.admitted:
            self._vacate(entry, worker)
            self._admit_next()

    def _vacate(self, entry: SessionEntry, worker: Child | None) -> None:
        entry.admitted = False
        self._count(entry.peer, -1)
        if worker is None or worker.death is not None:
            heapq.heappush(self._free_slots, entry.slot)
        else:  # the worker may hold its port until it has ended
            worker.ended.add_done_callback(lambda _: heapq.heappush(self._free_slots, entry.slot))

    # Warm workers. A client closes and reopens one with no word to the broker, so each stays in its session's entry.

    def warm(self) -> list[SessionEntry]:
        """Return the entries of the warm workers, the one that has rested longest first."""
        resting = []
        for entry in self.by_session.values():
            if entry.worker is not None and entry.task is None and entry.admitted and entry.worker.rests:
                resting.append((entry.worker.status[status_table.RESTS_UNTIL], entry))
        return [entry for _, entry in sorted(resting, key=lambda each: each[0])]

    def evict(self, entry: SessionEntry) -> bool:
        """End a warm worker, unless it has just been reopened."""
        if entry.worker is None or not entry.worker.evict():
            return False
        self._vacate(entry, entry.worker)
        self.on_evicted(entry)
        return True

    async def run(self) -> None:
        """End the warm workers whose time is up, and any that came to rest just as a session began to wait."""
        while True:
            await asyncio.sleep(1.0)
            for entry in self.warm():
                if entry.worker and (self._waiting or entry.worker.status[status_table.RESTS_UNTIL] < time.monotonic()):
                    self.evict(entry)
                    self._admit_next()

    # Episode ids. A worker begins most episodes with no word to the broker, and notes each in the status table.

    def refresh(self, entry: SessionEntry) -> None:
        """Catch up with the episodes that the worker has begun."""
        worker = entry.worker
        if worker is None or (namings := worker.status[status_table.NAMINGS]) == worker.namings_seen:
            return
        if (name := worker.read_name()) is None:
            return
        begun, claimed = worker.status[status_table.EPISODES], entry.claimed
        episode_id, seed, entry.journal_file = name
        if (rests := worker.status[status_table.RESTS]) != worker.rests_seen:
            worker.rests_seen, claimed = rests, None  # the session that claimed it has been closed
        if begun != worker.episodes_seen:
            self.episodes_begun += int(begun - worker.episodes_seen)
            entry.began, entry.seed = worker.status[status_table.BEGAN], seed
            claimed = None if episode_id in (claimed, None) else claimed  # the reset that it was for has come
        worker.episodes_seen, worker.namings_seen = begun, namings
        self._file(entry, episode_id, claimed)

    def current(self) -> list[SessionEntry]:
        """Return every session, brought up to date."""
        for entry in self.by_session.values():
            self.refresh(entry)
        return list(self.by_session.values())

    def holder(self, owner: str, episode_id: str, *, search: bool = True) -> SessionEntry | None:
        """Return the session that has this id, or has claimed it. An id that is known to be new needs no `search`."""
        if entry := self._by_episode.get((owner, episode_id)):
            self.refresh(entry)
        elif search and _GENERATED.search(episode_id):
            self.current()
        return self._by_episode.get((owner, episode_id))

    def claim(self, entry: SessionEntry, episode_id: str | None, *, search: bool = False) -> None:
        """Reserve an id for the session's next reset. It keeps its present one until then."""
        self.refresh(entry)
        if episode_id is not None and self.holder(entry.owner, episode_id, search=search) not in (None, entry):
            raise EpisodeExists(ID_IN_USE)
        self._file(entry, entry.episode_id, episode_id)

    def name(self, entry: SessionEntry, episode_id: str | None) -> None:
        self._file(entry, episode_id, None)

    def _file(self, entry: SessionEntry, episode_id: str | None, claimed: str | None) -> None:
        for old in filter(None, (entry.episode_id, entry.claimed)):
            if self._by_episode.get((entry.owner, old)) is entry:
                del self._by_episode[entry.owner, old]
        entry.episode_id, entry.claimed = episode_id, claimed
        for new in filter(None, (episode_id, claimed)):
            self._by_episode.setdefault((entry.owner, new), entry)

    # Capacity

    async def admit(self, entry: SessionEntry) -> None:
        """Wait for room, if this session has none yet."""
        if entry.admitted or self._try(entry):
            return
        queue, turn = self._waiting.setdefault(entry.peer, {}), asyncio.get_running_loop().create_future()
        try:
            if len(queue) >= _MOST_WAITING:
                raise TimeoutError
            queue[entry] = turn
            self.on_crowded(True)
            await asyncio.wait_for(turn, self._wait)
        except TimeoutError:
            raise self._full(f"none came free in {self._wait:g} s") from None
        finally:
            if queue.get(entry) is turn:  # or else a newer request of the session has taken its place
                del queue[entry]
            if not queue and self._waiting.get(entry.peer) is queue:
                del self._waiting[entry.peer]
            self.on_crowded(bool(self._waiting))

    def reserve(self, place: Place, what: str, *, evict: bool) -> None:
        """Count a place against capacity, or note that it has just been used."""
        if place not in self._places:
            if not self._has_room(place.peer, evict=evict):
                raise self._full(f"{what} counts as one")
            self._count(place.peer, 1)
        self._places.pop(place, None)
        self._places[place] = None

    def free(self, place: Place) -> None:
        place.keep()
        if place in self._places and not place.is_standing:
            del self._places[place]
            self._give_back(place.peer)

    def _give_back(self, giver: Peer) -> None:
        self._count(giver, -1)
        self._admit_next()

    def _admit_next(self) -> None:
        """The room goes to the waiting client that has least."""
        for peer in sorted(self._waiting, key=lambda peer: self._held.get(peer, 0)):
            for other, turn in self._waiting[peer].items():
                if not turn.done() and self._try(other):
                    if not turn.done():  # or else making room has led here again
                        turn.set_result(None)
                    return

    def _try(self, entry: SessionEntry) -> bool:
        if self._has_room(entry.peer, evict=True) and not entry.admitted:
            entry.admitted, entry.slot = True, heapq.heappop(self._free_slots) if self._free_slots else self._slots
            self._slots = max(self._slots, entry.slot + 1)
            self._count(entry.peer, 1)
        return entry.admitted

    def _has_room(self, peer: Peer, *, evict: bool) -> bool:
        within_share = self._held.get(peer, 0) < self._share
        if within_share and self.taken < self.capacity:
            return True
        for entry in self.warm():
            if (within_share or entry.peer is peer) and self.evict(entry):
                return True
        for other in self._places if evict else ():
            if not other.needed and (within_share or other.peer is peer):
                other.keep()
                del self._places[other]
                self._count(other.peer, -1)
                return True
        return False

    def _full(self, and_so: str) -> AtCapacity:
        full = self.taken >= self.capacity
        limit = f"{self.capacity} sessions" if full else f"{self._share} sessions for each client"
        setting = "max_sessions, and with it `ulimit -Hn` if need be" if full else "max_sessions_per_client"
        return AtCapacity(f"The broker is at its limit of {limit}, and {and_so}. Close some, or raise {setting}.")

    def _count(self, peer: Peer, change: int) -> None:
        self.taken += change
        self._held[peer] = self._held.get(peer, 0) + change
        if not self._held[peer]:
            del self._held[peer]
