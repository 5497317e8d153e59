"""Lists a run's episodes, from its journals and the copies kept of its crashes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Container, Iterator

from isolate import _journal as journal
from isolate._journal import Fatal
from isolate._protocol import messages as p
from isolate._protocol.failures import as_unicode, printable
from isolate._runs import transcript
from isolate._runs.listing import Beginnings, StoredEpisode, modified
from isolate.errors import ConfigError, EncodeError, JournalError, UnknownEpisode

log = logging.getLogger("isolate")

OUTCOMES = ("done", "unfinished", "crashed")
File = tuple[str, int]  # a path, and the inode that it had

_HEAD = 8192  # a branch's own first record is within so many bytes of its file's start
_SUFFIXES = (journal.SUFFIX, journal.SERIES)


def read_run(state_dir: str | os.PathLike[str], *, replay: bool = False) -> Iterator[StoredEpisode]:
    """Yield each episode of a state folder, oldest journal first. A damaged journal is logged, and passed over.

    With `replay`, a transcript that wasn't recorded is played again with no sandbox.
    """
    return Run(state_dir, replay=replay).in_order()


class Run:
    def __init__(
        self, state_dir: str | os.PathLike[str], on_damage: Callable[[str], None] | None = None, *, replay: bool = False
    ) -> None:
        self._replay, self._beginnings = replay, Beginnings()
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
            b"%020.6f%020.6f%020d%b" % (*self._started(path, inode), inode, os.fsencode(path[len(folder) :]))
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
        fatal_calls: dict[tuple[str, float], list[tuple[int, Fatal]]] = {}
        for file in sorted(self._files("crashes")):
            for copy in self._read(*file)[-1:]:
                copies.setdefault(copy.episode_id, []).append(copy)
                fatal_calls.setdefault((copy.episode_id, copy.started), []).extend(copy.fatal_calls)
        for file in files:
            for episode in self._read(*file):
                episode.fatal_calls_of = fatal_calls
                if episode.episode_id in copies:
                    _take_crashes(episode, copies[episode.episode_id])
                yield episode
        for left in copies.values() if orphans else ():  # the episode's reset crashed, or its journal is gone
            while left:
                _take_crashes(episode := left.pop(), left)
                yield episode

    def _read(self, path: str, inode: int) -> list[StoredEpisode]:
        episodes: list[StoredEpisode] = []
        try:
            with transcript.open_wherever(path, inode) as reader:
                listing = self._beginnings.of(reader, playback := transcript.Playback.of(reader, replay=self._replay))
                try:
                    for record in reader.own_records():
                        listing.add(record, reader.position, reader, playback)
                finally:
                    episodes = listing.episodes(reader, playback)
                if listing.sealed:
                    self._on_damage(f"The journal {path!r} reached the limit of its size. What came later is missing.")
                if reader.cut_short:
                    self._on_damage(f"The journal {path!r} ends in the middle of a record. It is read up to there.")
                return episodes
        except (JournalError, EncodeError) as error:
            if os.path.lexists(journal.split_address(path)[0]):  # or else a live run has just removed it
                self._on_damage(str(error) if isinstance(error, JournalError) else f"The journal {path!r}: {error}")
            return episodes[:-1]  # those that had ended before the damage

    def _started(self, path: str, inode: int) -> tuple[float, float]:
        """Return the time of its first reset, which branches share, and that at which it left its parent."""
        try:
            with transcript.open_wherever(path, inode) as reader:
                first = (
                    reader.header.parent and self._beginnings.of(reader, transcript.Playback.of(reader)).first_started
                )
                first = first or transcript.first_start(reader.own_records()) or modified(reader)
                if reader.place:  # a branch is never in a series
                    return first, 0.0
                head = itertools.takewhile(
                    lambda each: each[1] < reader.file.first + _HEAD, reader.file.records(reader.file.first)
                )
                return first, max(
                    (each.started or 0.0 for each, _ in head if type(each) is journal.NewHolder), default=0.0
                )
        except (JournalError, EncodeError):
            return 0.0, 0.0  # the damage is reported when the journal is read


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
    elif episode.lost and episode.is_a_rollout:
        episode.reward = None


def _is_retry(crash: tuple[int, Fatal], other: tuple[int, Fatal] | None = None) -> bool:
    """A vector that is stepped again after a fault sends the same step again."""
    steps = [
        (at, bytes(fatal.call.action)) for at, fatal in filter(None, (crash, other)) if type(fatal.call) is p.StepCall
    ]
    return len(steps) == 2 and steps[0] == steps[1]
