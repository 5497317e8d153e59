"""The broker's table: which client holds which session, under which episode id, and who waits for room."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from isolate._broker.processes.child import Child
from isolate._broker.processes.templates import Template
from isolate._wire import board
from isolate._wire.protocol import Recipe, Traits
from isolate.errors import AtCapacity, EpisodeExists

_MOST_WAITING = 4096  # for each client
_FORKS_AT_ONCE = 4  # for each client, so that a burst of opens doesn't queue ahead of everyone else's


@dataclass(eq=False)
class Peer:
    """A client."""

    local: bool  # on a Unix socket, so of this machine and user
    guest: bool  # held to the operator's rules
    owner: str  # whose episodes it sees: "" for the broker's own user, else its key
    name: str | None = None  # its key's, in the list of clients
    seats: set[Seat] = field(default_factory=set)
    turn: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_FORKS_AT_ONCE))


@dataclass(eq=False)
class Seat:
    """A session."""

    session: str
    peer: Peer
    owner: str
    seated: bool = False  # counted against capacity
    recipe: Recipe | None = None
    template: Template | None = None
    worker: Child | None = None
    traits: Traits | None = None  # None until the worker is ready
    episode_id: str | None = None
    seed: int | None = None
    journals: list[str] = field(default_factory=list)  # where the worker's journal may be, likeliest first
    began: float = field(default_factory=time.monotonic)
    task: asyncio.Task[Any] | None = None  # what the broker is doing for it

    @property
    def state(self) -> str:
        if self.worker is None or self.traits is None:
            return "starting" if self.task is not None else "lost"
        if self.worker.death is not None:
            return "lost"
        if self.worker.cells[board.IN_CALL]:
            return "busy"
        return "over" if self.worker.cells[board.OVER] else "idle"


class Seats:
    def __init__(self, capacity: int, share: int | None, wait: float) -> None:
        self.capacity = capacity
        self._share = share or capacity
        self._wait = wait
        self.by_session: dict[str, Seat] = {}
        self.by_episode: dict[tuple[str, str], Seat] = {}
        self.taken = 0
        self._held: dict[Peer, int] = {}
        self._waiting: dict[Peer, dict[Seat, asyncio.Future[None]]] = {}

    def add(self, session: str, peer: Peer, owner: str | None = None) -> Seat:
        self.by_session[session] = seat = Seat(session, peer, peer.owner if owner is None else owner)
        peer.seats.add(seat)
        return seat

    async def seat(self, seat: Seat) -> None:
        """Wait for room, if this session has none yet."""
        if seat.seated or self._try(seat):
            return
        queue = self._waiting.setdefault(seat.peer, {})
        try:
            if len(queue) >= _MOST_WAITING:
                raise TimeoutError
            queue[seat] = turn = asyncio.get_running_loop().create_future()
            await asyncio.wait_for(turn, self._wait)
        except TimeoutError:
            full = self.taken >= self.capacity
            limit = f"{self.capacity} sessions" if full else f"{self._share} sessions for each client"
            raise AtCapacity(
                f"The broker is at its limit of {limit}, and none came free in {self._wait:g} s. Close some, "
                f"or raise max_sessions{'' if full else '_per_client'}."
            ) from None
        finally:
            queue.pop(seat, None)
            if not queue and self._waiting.get(seat.peer) is queue:
                del self._waiting[seat.peer]

    def move(self, seat: Seat, session: str, peer: Peer) -> None:
        """Hand a seat to another session, so that its earlier holder is a stranger from here on."""
        if peer is not seat.peer and self._held.get(peer, 0) >= self._share:
            raise AtCapacity(f"This client is at its limit of {self._share} sessions. Close one first.")
        del self.by_session[seat.session]
        seat.peer.seats.discard(seat)
        self._count(seat.peer, -1)
        seat.session, seat.peer = session, peer
        self.by_session[session] = seat
        peer.seats.add(seat)
        self._count(peer, 1)

    def check_free(self, seat: Seat, episode_id: str | None) -> None:
        if episode_id is not None and self.by_episode.get((seat.owner, episode_id), seat) is not seat:
            raise EpisodeExists("Another session has this id. Choose another, or attach() to that episode.")

    def name(self, seat: Seat, episode_id: str | None) -> None:
        self.check_free(seat, episode_id)
        if seat.episode_id is not None:
            del self.by_episode[seat.owner, seat.episode_id]
        if episode_id is not None:
            self.by_episode[seat.owner, episode_id] = seat
        seat.episode_id = episode_id

    def remove(self, seat: Seat) -> None:
        self.name(seat, None)
        del self.by_session[seat.session]
        seat.peer.seats.discard(seat)
        if seat.seated:
            seat.seated = False
            self._count(seat.peer, -1)
            # The room goes to the waiting client that has least.
            for peer in sorted(self._waiting, key=lambda peer: self._held.get(peer, 0)):
                for other, turn in self._waiting[peer].items():
                    if not turn.done() and self._try(other):
                        turn.set_result(None)
                        return

    def _try(self, seat: Seat) -> bool:
        if self.taken < self.capacity and self._held.get(seat.peer, 0) < self._share:
            seat.seated = True
            self._count(seat.peer, 1)
        return seat.seated

    def _count(self, peer: Peer, change: int) -> None:
        self.taken += change
        self._held[peer] = self._held.get(peer, 0) + change
        if not self._held[peer]:
            del self._held[peer]
