"""Lists a run's episodes, from its journals and the copies kept of its crashes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Container, Iterator
from typing import Any, Literal

from msgspec import Raw, Struct

from isolate import _journal as journal
from isolate._journal import Fatal
from isolate._protocol import messages as p
from isolate._protocol.failures import as_unicode, printable
from isolate._runs import transcript
from isolate._values import class_data, inert
from isolate.errors import ConfigError, EncodeError, JournalError, UnknownEpisode

log = logging.getLogger("isolate")

OUTCOMES = ("done", "unfinished", "crashed")
File = tuple[str, int]  # a path, and the inode that it had

_HEAD = 8192  # a branch's own first record is within so many bytes of its file's start
_SUFFIXES = (journal.SUFFIX, journal.SERIES)
_CALLS = (journal.Executed, Fatal)


class Crash(Struct, frozen=True):
    cause: str
    command: str  # that reproduces it


class Branch(Struct, frozen=True):
    """Where an episode, or one that it descends from, left its parent."""

    parent: str
    step: int


class StoredEpisode(Struct):
    """An episode of a run. `started` is in seconds since 1970, and `reward` is None unless the run was recorded."""

    episode_id: str
    target: str
    seed: int | None
    started: float
    playback: transcript.Playback
    calls: range  # which of the journal's are its own
    tags: dict[str, Any] = {}
    parent: str | None = None  # the episode that it was forked from
    steps: int = 0
    reward: float | None = None
    outcome: Literal["done", "unfinished", "crashed"] = "unfinished"
    errors: tuple[str, ...] = ()  # the names of the exceptions that its calls raised
    crashes: tuple[Crash, ...] = ()
    fatal_calls: tuple[tuple[int, Fatal], ...] = ()  # each with the number of calls before it
    note: str | None = None  # why `transcript` had only the actions
    branches: tuple[Branch, ...] = ()
    reset_with: bytes = b"\x80"  # its keywords, still encoded, since most readers don't look at them
    step_method: str | None = None  # of an object, if only one of its methods is the agent's
    fault_reward: float | None = None  # what its trainer gives for a crash, if the run was recorded
    lost: bool = False  # its last call killed its worker
    finished: bool = False  # a trainer has taken its reward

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

        return self.playback.turns(self.calls, self.fatal_calls, self.step_method, on_note)


def read_run(state_dir: str | os.PathLike[str]) -> Iterator[StoredEpisode]:
    """Yield each episode of a state folder, oldest journal first. A damaged journal is logged, and passed over."""
    return Run(state_dir).in_order()


class Run:
    def __init__(self, state_dir: str | os.PathLike[str], on_damage: Callable[[str], None] | None = None) -> None:
        self._root = root = os.path.abspath(os.path.expanduser(state_dir))
        if not os.path.isdir(os.path.join(root, "journals")):
            problem = "has no `journals` folder" if os.path.isdir(root) else "is not a folder"
            raise ConfigError(f"{os.fspath(state_dir)!r} {problem}. Name the folder that was the run's state_dir.")
        self._on_damage = functools.cache(on_damage or (lambda problem: log.warning("%s", printable(problem))))

    def __iter__(self) -> Iterator[StoredEpisode]:
        """Yield the episodes in any order, reading each file once."""
        return self._with_crashes(self._files("journals"))

    def in_order(self) -> Iterator[StoredEpisode]:
        """Only two times, an inode and a name are kept for each journal, however long the run."""
        folder = os.path.join(self._root, "journals", "")
        index = sorted(
            b"%020.6f%020.6f%020d%b" % (*_started(path, inode), inode, os.fsencode(path[len(folder) :]))
            for path, inode in self._files("journals")
        )
        yield from self._with_crashes((folder + os.fsdecode(entry[60:]), int(entry[40:60])) for entry in index)

    def find(self, episode_id: str) -> StoredEpisode:
        """Return the latest episode with this id, or else the one whose id starts so."""
        name = as_unicode(episode_id.partition("#")[0])
        likely = journal.path_of(os.path.join(self._root, "journals"), "", name)
        files = [(likely, 0)] * os.path.exists(likely)
        if os.path.exists(series := journal.series.series_of(os.path.dirname(likely), "", name)):
            files += self._in_series(series, 0, {os.path.basename(likely)})
        nearby = self._with_crashes(iter(files), orphans=False)
        found = [each for each in nearby if each.episode_id == episode_id]
        found = found or [each for each in self if each.episode_id.startswith(episode_id)]
        found = [each for each in found if each.episode_id == episode_id] or found
        if not found:
            raise UnknownEpisode(
                f"{self._root!r} has no episode {episode_id!r} that can be read. `isolate ls` lists them."
            )
        if len(ids := sorted({each.episode_id for each in found})) > 1:
            raise UnknownEpisode(f"{len(ids):,} episodes start with {episode_id!r}, such as {ids[0]!r} and {ids[1]!r}.")
        return max(found, key=lambda each: each.started)

    def _files(self, folder: str) -> Iterator[File]:
        """A listing can miss a file that is renamed meanwhile, or have it twice. So there are two, merged by inode."""
        root, inodes = os.path.join(self._root, folder), dict[str, int]()
        try:
            for _ in range(2):
                with os.scandir(root) as entries:
                    inodes |= {each.name: each.inode() for each in entries if each.name.endswith(_SUFFIXES)}
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"{error.filename!r} can't be read: {error.strerror}.") from None
        latest = {inode: name for name, inode in inodes.items()}
        for name, inode in inodes.items():
            if name.endswith(journal.SERIES):
                yield from self._in_series(f"{root}/{name}", inode, inodes)
            elif latest[inode] == name or os.path.lexists(f"{root}/{name}"):  # some file systems give all one number
                yield f"{root}/{name}", inode

    def _in_series(self, path: str, inode: int, listed: Container[str]) -> Iterator[File]:
        """Yield the address of each episode. One that has moved out since the files were `listed` is followed."""
        try:
            with contextlib.closing(journal.File(path)) as file:
                for episode_id, address, is_there in journal.series.episodes_in(file):
                    own = "" if is_there else journal.path_of(os.path.dirname(path), file.header.owner, episode_id)
                    if is_there:
                        yield address, inode
                    elif os.path.basename(own) not in listed and os.path.exists(own):
                        yield own, 0
        except JournalError as error:
            if os.path.lexists(path):  # or else a live run has just removed it
                self._on_damage(str(error))

    def _with_crashes(self, files: Iterator[File], *, orphans: bool = True) -> Iterator[StoredEpisode]:
        copies: dict[str, list[StoredEpisode]] = {}
        for file in sorted(self._files("crashes")):
            for copy in self._read(*file)[-1:]:
                copies.setdefault(copy.episode_id, []).append(copy)
        for file in files:
            for episode in self._read(*file):
                if episode.episode_id in copies:
                    _take_crashes(episode, copies[episode.episode_id])
                yield episode
        for left in copies.values() if orphans else ():  # its reset crashed, or its journal has been removed
            while left:
                _take_crashes(episode := left.pop(), left)
                yield episode

    def _read(self, path: str, inode: int) -> list[StoredEpisode]:
        episodes: list[StoredEpisode] = []
        try:
            with transcript.open_wherever(path, inode) as reader:
                if _list_episodes(reader, episodes):
                    self._on_damage(f"The journal {path!r} reached the limit of its size. What came later is missing.")
                if reader.cut_short:
                    self._on_damage(f"The journal {path!r} ends in the middle of a record. It is read up to there.")
                return episodes
        except (JournalError, EncodeError) as error:
            if os.path.lexists(journal.split_address(path)[0]):  # or else a live run has just removed it
                self._on_damage(str(error) if isinstance(error, JournalError) else f"The journal {path!r}: {error}")
            return episodes[:-1]  # those that had ended before the damage


def _list_episodes(reader: journal.Reader, episodes: list[StoredEpisode]) -> bool:
    """Add the journal's episodes, of which a continued environment has several. Return whether it was sealed."""
    header = reader.header
    target, inode = header.spec.alias or header.spec.target, os.fstat(reader.file.fd).st_ino
    playback = transcript.Playback(
        reader.path, inode, header.session, header.is_object, header.parameters, header.owner, header.replayable
    )
    episode: Any = None
    name, resets, calls, sealed = "", 0, 0, False
    for record in reader:
        if isinstance(record, _CALLS):
            kind, calls = type(call := record.call), calls + 1
            if kind is not p.StepCall and isinstance(call, p.RESETS):
                if episode is not None:
                    episode.calls, playback.calls = range(episode.calls.start, calls - 1), calls - 1
                seed, resets = None, resets + 1
                if isinstance(call, p.Reset):
                    seed, name, resets = call.seed if call.reseed else None, call.episode_id, 1
                started = getattr(record, "started", None) or _modified(reader)
                shown = name if resets == 1 else f"{name}#{resets}"
                episode = StoredEpisode(shown, target, seed, started, playback, range(calls - 1, calls))
                _note_reset(episode, call)
                episodes.append(episode)
            if episode is None:
                continue
            if type(record) is journal.Executed and type(outcome := record.outcome) is tuple:
                episode.steps += kind is p.StepCall
                if outcome[3] or outcome[4]:
                    episode.outcome = "done"
                if (seen := record.recorded) is not None and not playback.is_object:  # whose reset has no reward
                    episode.reward = (episode.reward or 0.0) + _reward_in(bytes(seen.reward))
            else:
                _count_other(episode, record, calls - 1, reader)
        elif isinstance(record, journal.NewHolder) and episode is not None and record.episode_id not in ("", name):
            episode.parent, episode.started = episode.episode_id, record.started or _modified(reader)
            episode.branches += (Branch(episode.parent, episode.steps),)
            episode.episode_id = name = record.episode_id
            episodes[:], resets = [episode], 1  # it is a fork, whose journal begins with its parent's past
        elif isinstance(record, journal.Tagged) and episode is not None:
            _note_tags(episode, record.tags)
        else:
            sealed |= isinstance(record, journal.Sealed)
    if episode is not None:
        episode.calls, playback.calls = range(episode.calls.start, calls), calls
    return sealed


def _note_reset(episode: StoredEpisode, call: p.Reset | p.UnseededReset) -> None:
    episode.reset_with = bytes(call.kwargs)
    if episode.playback.is_object and b"fault_reward" in episode.reset_with:  # a trainer's integration has begun it
        about = inert.decode(episode.reset_with)
        episode.step_method = about.get("step_method")
        if episode.playback.parameters:  # which only a recorded run has, as it alone has rewards
            episode.fault_reward = about.get("fault_reward")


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
        _note_tags(episode, call.tags)
    elif transcript.is_step(record, is_object, episode.step_method):
        episode.steps += 1
        if episode.step_method and record.recorded and isinstance(step := inert.decode(_value_of(record)), dict):
            episode.reward = (episode.reward or 0.0) + transcript.as_number(step.get("reward"))
            episode.outcome = "done" if step.get("done") else episode.outcome
    elif is_object and transcript.method_of(call) == transcript.REWARD_METHOD:
        episode.outcome, episode.finished = "done", True
        if record.recorded is not None and _value_of(record) != bytes(p.NOTHING):
            episode.reward = _reward_in(_value_of(record))


def _note_tags(episode: StoredEpisode, tags: Raw) -> None:
    episode.tags |= inert.decode(tags)
    episode.tags.pop(journal.SHOWN, None)
    if journal.GIVEN_REWARD in episode.tags:
        given, episode.finished = episode.tags.pop(journal.GIVEN_REWARD), True
        if given is not None and episode.playback.parameters:  # which only a recorded run of an object has
            episode.reward, episode.outcome = given, "done"


def _value_of(record: Any) -> bytes:
    """A method's result is stored whole."""
    return b"".join(record.recorded.pieces)


@functools.lru_cache(maxsize=64)  # most rewards are one of a few
def _reward_in(encoded: bytes) -> float:
    return transcript.as_number(inert.decode(encoded))


def _take_crashes(episode: StoredEpisode, copies: list[StoredEpisode]) -> None:
    """Move the crashes of these copies to the episode, unless they are of another that had the same id."""
    is_copy = bool(episode.fatal_calls)  # then its last call is the fatal one
    for copy in list(copies):
        timed = copy.started != os.path.getmtime(copy.journal) if os.path.exists(copy.journal) else True
        if not timed or copy.started == episode.started:
            copies.remove(copy)
            if not any(_is_retry(each, *copy.fatal_calls[:1]) for each in episode.fatal_calls):
                episode.crashes += copy.crashes
                episode.fatal_calls += copy.fatal_calls
            episode.outcome = "done" if episode.outcome == "done" else "crashed"
    episode.lost = episode.outcome == "crashed" and any(
        at >= episode.calls.stop - is_copy for at, _ in episode.fatal_calls
    )
    if episode.lost and episode.fault_reward is not None:
        episode.reward = (episode.reward or 0.0) + episode.fault_reward


def _is_retry(crash: tuple[int, Fatal], other: tuple[int, Fatal] | None = None) -> bool:
    """A vector that is stepped again after a fault sends the same step again."""
    steps = [
        (at, bytes(fatal.call.action)) for at, fatal in filter(None, (crash, other)) if type(fatal.call) is p.StepCall
    ]
    return len(steps) == 2 and steps[0] == steps[1]


def _modified(reader: journal.Reader) -> float:
    """Journals of format 1 have no times, and nor has a reset that crashed."""
    return os.fstat(reader.file.fd).st_mtime


def _started(path: str, inode: int) -> tuple[float, float]:
    """Return the time of its first reset, which branches share, and that at which it left its parent."""
    try:
        with transcript.open_wherever(path, inode) as reader:
            first = next(filter(None, (getattr(record, "started", None) for record in reader)), None)
            if reader.place:  # a branch is never in a series
                return first or _modified(reader), 0.0
            head = itertools.takewhile(
                lambda each: each[1] < reader.file.first + _HEAD, reader.file.records(reader.file.first)
            )
            holders = (record.started or 0.0 for record, _ in head if type(record) is journal.NewHolder)
            return first or _modified(reader), max(holders, default=0.0)
    except JournalError:
        return 0.0, 0.0  # it is reported when it is read
