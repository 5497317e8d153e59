"""A series: one file in which a renewed worker's short episodes follow each other, so that each costs one record.

The ids of a series differ only in their count, so an id says where its episode is. An episode to which anything
unusual happens is first moved out, into the file of its own that any other episode has.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from isolate._journal.reader import File, Reader
from isolate._journal.records import GONE, SERIES, SUFFIX, Episode, copies_of, draft_of, path_of
from isolate._journal.writer import Writer, new_name

#: The most episodes in a series, and the bytes past which one of them is moved out.
MOST_EPISODES = 256
LONGEST_EPISODE = 64 << 10
#: So many characters at the end of an id are the same in all of a series.
KEY_LENGTH = 18


class Ids:
    """Makes ids that no other episode has, for one worker."""

    def __init__(self) -> None:
        self._key, self._count = "", MOST_EPISODES

    def new(self) -> str:
        if self._count >= MOST_EPISODES:
            self._key, self._count = os.urandom(KEY_LENGTH // 2).hex(), 0
        self._count += 1
        return f"{self._count - 1:02x}{self._key}"


def series_of(folder: str, owner: str, episode_id: str) -> str:
    """Return the path of the series that has this episode, if any has."""
    return path_of(folder, owner, episode_id[-KEY_LENGTH:]).removesuffix(SUFFIX) + SERIES


def episodes_in(file: File) -> Iterator[tuple[str, str, bool]]:
    """Yield the id of each episode, the address at which a `Reader` reads it, and whether it is still there."""
    start = file.first
    for record, end in file.records(start):
        if type(record) is Episode:
            yield record.episode_id, f"{file.path}#{start}", file.state != GONE
        start = end


def move_out(reader: Reader, path: str, *, fsync: bool) -> Writer:
    """Copy an episode of a series to this path, note in the series that it has gone, and return its new writer."""
    writer = _copy(reader, path, fsync=fsync)
    with contextlib.suppress(FileNotFoundError), open(reader.file.path, "r+b", buffering=0) as series:
        os.pwrite(series.fileno(), bytes([GONE]), reader.place)
    return writer


def own_file(folder: str, owner: str, episode_id: str, *, fsync: bool) -> str:
    """Return the path of an episode's own file, having moved it there if it was in a series. No worker may have it."""
    path = path_of(folder, owner, episode_id)
    if address := _address_of(folder, owner, episode_id):
        with Reader(address) as reader:
            move_out(reader, path, fsync=fsync).close()
    return path


def file_to_show(folder: str, owner: str, episode_id: str) -> str:
    """Return the path of a file that has this episode alone: its own, or else a copy of it as far as it has come."""
    path = path_of(folder, owner, episode_id)
    if address := _address_of(folder, owner, episode_id):
        os.makedirs(copies_of(folder), mode=0o700, exist_ok=True)
        path = os.path.join(copies_of(folder), os.path.basename(path))
        with Reader(address) as reader:
            _copy(reader, path, fsync=False).close()
    return path


def _address_of(folder: str, owner: str, episode_id: str) -> str | None:
    series = series_of(folder, owner, episode_id)
    if os.path.exists(series) and not os.path.exists(path_of(folder, owner, episode_id)):
        with contextlib.closing(File(series)) as file:
            for found, address, is_there in episodes_in(file):
                if found == episode_id and is_there:
                    return address
    return None


def _copy(reader: Reader, path: str, *, fsync: bool) -> Writer:
    """The copy gets its name only once it is whole."""
    writer = Writer(draft_of(os.path.dirname(path), f"{reader.header.session}.{new_name()}"), fsync=fsync)
    try:
        writer.start_as_copy(reader)
        writer.move(path)
    except BaseException:
        writer.discard()
        raise
    return writer
