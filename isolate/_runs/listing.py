"""Sums up the episodes of one journal. What many branches begin with is gone through once for them all."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from isolate import _journal as journal
from isolate._journal import Executed, Fatal
from isolate._protocol import messages as p
from isolate._protocol.failures import printable
from isolate._runs import seats, transcript
from isolate._runs.seats import Player
from isolate._values import class_data, inert
from isolate.errors import JournalError

log = logging.getLogger("isolate")

_STRIDE = 32  # records between the places that are kept of a journal which many branches leave

#: A list as its last item and the list before that, so that those with the same start share it.
Chain = tuple[Any, "Chain"] | None


class Crash(Struct, frozen=True):
    cause: str
    command: str  # that reproduces it


class Branch(Struct, frozen=True):
    """Where an episode, or one that it descends from, left its parent."""

    parent: str
    step: int


class StoredEpisode(Struct):
    """An episode of a run. `started` is in seconds since 1970, and `reward` is None unless the run was recorded.

    A game of several players has no `reward`, but `rewards`.
    """

    episode_id: str
    target: str
    seed: int | None
    started: float
    playback: transcript.Playback
    calls: range  # which of the journal's are its own
    place: int = 0  # the size of the journal before its reset
    tags: dict[str, Any] = {}
    parent: str | None = None  # the episode that it was forked from
    steps: int = 0
    reward: float | None = None
    outcome: Literal["done", "unfinished", "crashed"] = "unfinished"
    errors: tuple[str, ...] = ()  # the names of the exceptions that its calls raised
    crashes: tuple[Crash, ...] = ()
    fatal_calls: tuple[tuple[int, Fatal], ...] = ()  # each with the number of calls before it
    note: str | None = None  # why `transcript` had only the actions
    rewards: dict[Player, float] | None = None  # of each player
    is_of_several: bool = False
    moves: dict[Player, int] = {}  # how many each player has made
    forfeits: tuple[Player, ...] = ()  # the players whose invalid move has ended it
    branched: Chain = None
    ancestors: Chain = None  # each as its id and its start, with the number of calls at which it was left
    fatal_calls_of: Mapping[tuple[str, float], Sequence[tuple[int, Fatal]]] = {}  # the run's, by id and start
    recorded: bool = False
    began: bool = False  # the reset worked
    is_a_rollout: bool = False
    has_own_key: bool = False  # as a rollout, and not from the one that it is a branch of
    reset_with: bytes = b"\x80"  # the reset's keywords, still encoded, since most readers don't look at them
    step_method: str | None = None  # of an object, if only one of its methods is the agent's
    fault_reward: float | None = None  # what its trainer gives for a crash, if the run was recorded
    lost: bool = False  # the last call killed the worker
    finished: bool = False  # a trainer has taken its reward

    @property
    def branches(self) -> tuple[Branch, ...]:
        return tuple(unchained(self.branched))

    @property
    def task(self) -> dict[str, Any]:
        """The keywords of its `reset`, but for the seed and the id."""
        given = inert.decode(self.reset_with)
        if self.playback.is_object:
            given = given.get("task") or self.playback.by_name("reset", given.get("args", ()), given.get("kwargs", {}))
        return {name: value for name, value in given.items() if name not in ("seed", "episode_id")}

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of its constructor, which may hold keys. A large one is only said to be that."""
        with self.playback.open() as reader:
            spec = reader.header.spec
        given = {name: data for name, data in spec.kwargs.items() if name != class_data.ARGUMENT}
        return {name: "<large>" if name in spec.stored else inert.decode(data) for name, data in given.items()}

    @property
    def journal(self) -> str:
        return self.playback.path

    def transcript(self) -> Iterator[transcript.Turn]:
        """Yield the reset and each step. Unless they were recorded, this replays the episode where that is allowed."""

        def on_note(note: str) -> None:
            self.note = note
            log.warning("Episode %r: %s", self.episode_id, printable(note))

        fatal = list(self.fatal_calls)
        for ancestor, calls in unchained(self.ancestors):
            fatal += (each for each in self.fatal_calls_of.get(ancestor, ()) if each[0] < calls)
        return self.playback.turns(self.calls, self.place, fatal, self.step_method, on_note)


class Listing(Struct):
    """What the records so far come to. An episode's tags and tables are replaced, and never changed."""

    latest: StoredEpisode | None = None
    earlier: Chain = None  # the episodes of a continued environment that have ended
    name: str = ""
    resets: int = 0
    calls: int = 0
    size: int = 0
    sealed: bool = False
    first_started: float | None = None
    to_move: Player | None = None  # in a game whose players take turns
    is_of_pettingzoo: bool = False

    def __copy__(self) -> Listing:
        return replace(self, latest=copy.copy(self.latest))

    def episodes(self, reader: journal.Reader, playback: transcript.Playback) -> list[StoredEpisode]:
        playback.calls, playback.started = self.calls, self.first_started
        found = [replace(each, playback=playback) for each in unchained(self.earlier)]
        if self.latest is not None:
            self.latest.calls, self.latest.playback = range(self.latest.calls.start, self.calls), playback
            found.append(self.latest)
        for episode in found:
            episode.started = episode.started or modified(reader)
            if episode.is_of_several:
                episode.reward = None
        return found

    def add(self, record: journal.Record, end: int, reader: journal.Reader, playback: transcript.Playback) -> None:
        episode, start, self.size = self.latest, self.size, end
        if type(record) is Executed or type(record) is Fatal:
            kind, self.calls = type(call := record.call), self.calls + 1
            if kind is not p.StepCall and isinstance(call, p.RESETS):
                episode = self._begin(record, call, playback)
                episode.place = start
            if episode is None:
                return
            if type(record) is Executed and type(outcome := record.outcome) is tuple:
                episode.steps += kind is p.StepCall
                if is_over := outcome[3] or outcome[4]:
                    episode.outcome = "done"
                if (seen := record.recorded) is not None and not playback.is_object:  # whose reset has no reward
                    episode.reward = (episode.reward or 0.0) + _reward_in(bytes(seen.reward))
                    if self.to_move is not None or self.is_of_pettingzoo:
                        is_move = kind is p.StepCall and not (self.is_of_pettingzoo and _is_none(call))
                        self._count_move(episode, seen, is_step=is_move, is_over=is_over)
            else:
                _count_other(episode, record, self.calls - 1, reader)
        elif type(record) is journal.NewHolder and episode is not None and record.episode_id not in ("", self.name):
            episode.ancestors = ((episode.episode_id, episode.started), self.calls), episode.ancestors
            episode.parent, episode.started, episode.has_own_key = episode.episode_id, record.started or 0.0, False
            episode.branched = Branch(episode.parent, episode.steps), episode.branched
            episode.episode_id = self.name = record.episode_id
            self.earlier, self.resets = None, 1  # a fork's journal begins with its parent's past
        elif type(record) is journal.Tagged and episode is not None:
            _note_tags(episode, inert.decode(record.tags))
        else:
            self.sealed |= type(record) is journal.Sealed

    def _begin(
        self, record: Executed | Fatal, call: p.Reset | p.UnseededReset, playback: transcript.Playback
    ) -> StoredEpisode:
        if self.latest is not None:
            self.latest.calls = range(self.latest.calls.start, self.calls - 1)
            self.earlier = self.latest, self.earlier
        seed, self.resets = None, self.resets + 1
        if isinstance(call, p.Reset):
            seed, self.name, self.resets = call.seed if call.reseed else None, call.episode_id, 1
        started, seen = getattr(record, "started", None), getattr(record, "recorded", None)
        self.first_started = self.first_started or started
        name = self.name if self.resets == 1 else f"{self.name}#{self.resets}"
        self.latest = episode = StoredEpisode(
            name, playback.target, seed, started or 0.0, playback, range(self.calls - 1, self.calls)
        )
        episode.reset_with, episode.recorded = bytes(call.kwargs), seen is not None
        episode.began = type(getattr(record, "outcome", None)) is tuple
        if playback.is_object and b"fault_reward" in episode.reset_with:  # a trainer's integration has begun it
            about = inert.decode(episode.reset_with)
            episode.step_method, episode.is_a_rollout = about.get("step_method"), True
            _note_tags(episode, about.get("tags", {}))
            if playback.parameters:  # which only a recorded run has, as it alone has rewards
                episode.fault_reward = about.get("fault_reward")
        info = None if seen is None else _info_in(bytes(seen.info))
        self.to_move, self.is_of_pettingzoo = seats.to_move(info), seats.is_of_pettingzoo(info)
        if self.to_move is not None and b"num_players" in episode.reset_with:
            episode.is_of_several = episode.task.get("num_players") not in (None, 1)
        return episode

    def _count_move(
        self, episode: StoredEpisode, seen: journal.RecordedResult, *, is_step: bool, is_over: bool
    ) -> None:
        """Most of a TextArena game's steps needn't be decoded, since a recording's stream is its player."""
        info = inert.decode(seen.info) if is_over or self.is_of_pettingzoo else None
        if is_step and (mover := self.to_move) is not None:
            episode.moves = {**episode.moves, mover: episode.moves.get(mover, 0) + 1}
        to_move = seats.to_move(info) if self.is_of_pettingzoo else seen.stream
        episode.is_of_several |= is_step and to_move != self.to_move and not is_over
        self.to_move = to_move
        if info is not None and (gained := seats.rewards_in(info)) is not None:
            so_far = episode.rewards or {}
            episode.rewards = so_far | {
                player: so_far.get(player, 0.0) + transcript.as_number(each) for player, each in gained.items()
            }
            episode.forfeits = seats.forfeits_in(info)
            episode.is_of_several |= len(episode.rewards) > 1


class Beginnings:
    """The listings of the places at which journals leave their parents."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[int, Listing]]] = {}  # of each parent, by size

    def of(self, reader: journal.Reader, playback: transcript.Playback) -> Listing:
        """Return the listing that this journal's own records go on from."""
        unknown: list[p.Parent] = []
        parent = reader.header.parent
        while parent is not None:
            unknown.append(parent)
            if parent.name in self._known:
                break
            with contextlib.closing(journal.File(path := reader.path_of(parent))) as file:
                if (parent := file.header.parent) is not None and parent.size >= unknown[-1].size:
                    raise JournalError(f"The journal {path!r} is damaged: it begins with itself.")
        listing = Listing()
        for parent in reversed(unknown):
            listing = self._at(parent, listing, reader, playback)
        return listing

    def _at(self, parent: p.Parent, start: Listing, reader: journal.Reader, playback: transcript.Playback) -> Listing:
        with contextlib.closing(journal.File(path := reader.path_of(parent))) as file:
            is_popular = parent.name in self._known
            places = self._known.setdefault(parent.name, [(file.first, start)])
            at = max(1, bisect.bisect_right(places, parent.size, key=lambda place: place[0]))
            size, listing = places[at - 1][0], copy.copy(places[at - 1][1])
            records, new = enumerate(file.records(size), 1), []
            while size < parent.size:
                if (found := next(records, None)) is None:
                    raise JournalError(f"The journal {path!r}, with which {reader.path!r} begins, is cut short.")
                count, (record, size) = found
                listing.add(record, size, reader, playback)
                if size >= parent.size or (is_popular and not count % _STRIDE):
                    new.append((size, copy.copy(listing)))
            places[at:at] = new
            return listing


def unchained(chain: Chain) -> list[Any]:
    items = []
    while chain is not None:
        item, chain = chain
        items.append(item)
    return items[::-1]


def modified(reader: journal.Reader) -> float:
    """Journals of format 1 have no times, and nor has a reset that crashed."""
    return os.fstat(reader.file.fd).st_mtime


def _count_other(
    episode: StoredEpisode, record: journal.Executed | Fatal, calls_before: int, reader: journal.Reader
) -> None:
    """Take account of a call that gave no step's result."""
    call, is_object = record.call, reader.header.is_object
    if isinstance(record, Fatal):
        episode.outcome, episode.fatal_calls = "crashed", ((calls_before, record),)
        episode.crashes = (Crash(record.reason, journal.replay_command(reader.path, reader.header)),)
    elif isinstance(record.outcome, str):
        episode.errors += (record.outcome,) * (record.outcome not in episode.errors)
    elif isinstance(call, p.Tag):
        _note_tags(episode, inert.decode(call.tags))
    elif transcript.is_step(record, is_object, episode.step_method):
        episode.steps += 1
        if episode.step_method and record.recorded and isinstance(step := inert.decode(_value_of(record)), dict):
            episode.reward = (episode.reward or 0.0) + transcript.as_number(step.get("reward"))
            episode.outcome = "done" if step.get("done") else episode.outcome
    elif is_object and transcript.method_of(call) == transcript.REWARD_METHOD:
        episode.outcome, episode.finished = "done", True
        if record.recorded is not None and _value_of(record) != bytes(p.NOTHING):
            episode.reward = _reward_in(_value_of(record))


def _note_tags(episode: StoredEpisode, tags: dict[str, Any]) -> None:
    if journal.SHOWN in tags:
        return
    episode.tags = episode.tags | tags
    episode.has_own_key |= "key" in tags
    if journal.GIVEN_REWARD in episode.tags:
        given, episode.finished = episode.tags.pop(journal.GIVEN_REWARD), True
        if given is not None and episode.playback.parameters:  # which only a recorded run of an object has
            episode.reward, episode.outcome = given, "done"


def _is_none(call: p.AnyCall) -> bool:
    return isinstance(call, p.StepCall) and call.action == p.NOTHING


def _value_of(record: Any) -> bytes:
    """A method's result is stored whole."""
    return b"".join(record.recorded.pieces)


@functools.lru_cache(maxsize=64)  # most rewards are one of a few
def _reward_in(encoded: bytes) -> float:
    return transcript.as_number(inert.decode(encoded))


@functools.lru_cache(maxsize=16)
def _info_in(encoded: bytes) -> Any:
    return inert.decode(encoded) if b"player_id" in encoded or b"standing" in encoded else None
