"""Saves the files of a session's folder, and puts them back, touching only those that differ.

Contents go into packs, which never change. Beside the folder is its store: an index of what each file held when it
was last looked at, as git keeps one, and the packs for that. A paused process has hard links to the packs that it
needs, so the file system frees a pack when the last one that needs it has ended.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Collection
from typing import BinaryIO

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from isolate._system import system
from isolate._system.trees import is_untouched, remove_tree
from isolate.errors import EpisodeOver

from ..confining.folders import empty
from ..seeding.entropy import real_seed
from .blockers import Blocker

MOST_FILES = 200_000
MOST_BYTES = 4 << 30
_LONGEST_PATH = 3500  # which leaves room, in what the system takes, for the folder's own path and one more name
_SMALL = 64 << 10  # a larger file gets a pack of its own, so that it is freed by itself
_BLOCK = 1 << 20
_OPAQUE = "user.overlay.opaque"

#: A file's mode, its time of modification, its size, the digest of its content or the target of its link, and the
#: path that it is a hard link to.
Entry = tuple[int, int, int, bytes, bytes]
#: A file's inode and time of change. While they stay the same, so does the file.
Stamp = tuple[int, int] | None


class _Index(msgspec.Struct, array_like=True):
    entries: dict[bytes, Entry] = {}  # by path, each folder ahead of what it holds
    stamps: dict[bytes, Stamp] = {}
    places: dict[bytes, tuple[str, int]] = {}  # the pack and the offset of each content


_decode_index = msgspec.msgpack.Decoder(_Index).decode


class SavedFiles:
    def __init__(self, folder: str, packs: str, mapped: Collection[bytes]) -> None:
        """Save the folder, with links in `packs`. A write to a `mapped` path may leave no trace in its times."""
        self._packs = packs
        self._index = _Index()
        #: The status of each file as it was saved.
        self.found: dict[bytes, os.stat_result] = {}
        if is_untouched(folder):
            return
        store = _Store(folder)
        with contextlib.ExitStack() as stack, contextlib.closing(store):
            found = _look_at(folder, lambda path, mode: stack.callback(os.chmod, path, mode), 0o500, limited=True)
            inodes = {found[path].st_ino for path in mapped if path in found}
            entries, stamps, known, stamped = self._index.entries, self._index.stamps, store.index, store.index.stamps
            for path, status in found.items():
                is_known = (stamp := store.stamp_of(status)) is not None and stamp == stamped.get(path)
                if is_known and status.st_nlink == 1 and not known.entries[path][4]:
                    entries[path] = known.entries[path]
                else:
                    content = known.entries[path][3] if is_known else store.add(path, status)
                    entries[path] = _entry(status, content)
                stamps[path] = None if status.st_ctime_ns >= store.now or status.st_ino in inodes else stamp
            for path, first in _hard_links(found).items():
                entries[path] = (*entries[path][:4], first)
        self._index.places = {each[3]: known.places[each[3]] for each in entries.values() if stat.S_ISREG(each[0])}
        self.found = found
        store.replace_index(self._index)
        _link_packs(self._index, store.path, packs)

    def restore(self, folder: str) -> None:
        """Make the folder as it was, whatever it holds now. It may be another, or one that is half restored."""
        if not self._index.entries:
            empty(folder)
            return
        store, wanted, root = _Store(folder), self._index.entries, os.fsencode(f"{folder}/")
        found = _look_at(folder, lambda path, mode: None, 0o700)  # every folder gets its mode at the end
        kept = self._unchanged(found, store)
        for path in _linked_from_outside(found):
            if path in wanted and path not in kept and store.content_of(path, found[path]) != wanted[path][3]:
                raise EpisodeOver(
                    f"It can't go back: it has changed {os.fsdecode(path)!r}, which is a hard link to a file outside "
                    "its folder. Copy such a file, or pass its folder as private_cwd. Call reset()."
                )
        for path, status in reversed(found.items()):
            if path not in kept:
                os.rmdir(root + path) if stat.S_ISDIR(status.st_mode) else os.unlink(root + path)
        for path in sorted((path for path in wanted if path not in kept), key=lambda path: bool(wanted[path][4])):
            self._make(root, path)
        self._put_in_order(root)
        for path, (mode, modified, _, content, _) in reversed(wanted.items()):
            if stat.S_ISDIR(mode) and content != _opacity(root + path):
                os.setxattr(root + path, _OPAQUE, content) if content else os.removexattr(root + path, _OPAQUE)
            if stat.S_ISDIR(mode) and ((now := os.lstat(root + path)).st_mode, now.st_mtime_ns) != (mode, modified):
                os.utime(root + path, ns=(modified, modified))
                os.chmod(root + path, stat.S_IMODE(mode))
        _link_packs(self._index, self._packs, store.path)
        store.replace_index(_Index(wanted, kept, self._index.places))

    def _unchanged(self, found: dict[bytes, os.stat_result], store: _Store) -> dict[bytes, Stamp]:
        """Return the paths that can stay."""
        kept: dict[bytes, Stamp] = {}
        wanted, known, links = self._index.entries, store.index, _hard_links(found)
        for path, status in found.items():
            if (entry := wanted.get(path)) is None:
                continue
            if (
                (stamp := store.stamp_of(status)) is not None
                and stamp == known.stamps.get(path)
                and known.entries[path] == entry
            ):
                kept[path] = stamp
            elif stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(entry[0]):
                kept[path] = None
            elif _entry(status, b"")[:3] == entry[:3] and store.content_of(path, status) == entry[3]:
                kept[path] = None if status.st_ctime_ns >= store.now else stamp
        for path in {*links, *(path for path, entry in wanted.items() if entry[4])} & kept.keys():
            if links.get(path) != wanted[path][4] or wanted[path][4] not in kept:
                del kept[path]
        return kept

    def _put_in_order(self, root: bytes) -> None:
        """On tmpfs, XFS and Btrfs, a folder lists its names by when they came, forwards or backwards."""
        folders = (path for path, entry in self._index.entries.items() if stat.S_ISDIR(entry[0]))
        listings: dict[bytes, list[bytes]] = {
            path: [] for path in folders if os.lstat(root + path).st_mtime_ns != self._index.entries[path][1]
        }
        for parent, _, name in (path.rpartition(b"/") for path in self._index.entries) if listings else ():
            if parent in listings:
                listings[parent].append(name)
        for path, names in listings.items():
            folder, aside = root + path + b"/", root + b"aside/"
            for order in (names[::-1], names):
                if os.listdir(folder) != names:
                    os.mkdir(aside)
                    for source, target in ((folder, aside), (aside, folder)):
                        for name in order:
                            os.rename(source + name, target + name)
                    os.rmdir(aside)

    def _make(self, root: bytes, path: bytes) -> None:
        mode, modified, size, content, first = self._index.entries[path]
        if stat.S_ISDIR(mode):
            os.mkdir(root + path, 0o700)
            return
        if first:
            os.link(root + first, root + path, follow_symlinks=False)
        elif stat.S_ISLNK(mode):
            os.symlink(content, root + path)
        else:
            if stat.S_ISREG(mode):
                name, offset = self._index.places[content]
                with open(f"{self._packs}/{name}", "rb", buffering=0) as pack, open(root + path, "xb") as file:
                    for start in range(0, size, _BLOCK):
                        file.write(os.pread(pack.fileno(), min(_BLOCK, size - start), offset + start))
            else:
                os.mknod(root + path, mode)
            os.chmod(root + path, stat.S_IMODE(mode))
        os.utime(root + path, ns=(modified, modified), follow_symlinks=False)


class _Store:
    def __init__(self, folder: str) -> None:
        self.path, self._root = f"{folder}.saved", os.fsencode(f"{folder}/")
        self._pack: BinaryIO | None = None  # for the small files of this save
        os.makedirs(self.path, exist_ok=True)
        os.utime(self.path)
        #: By the file system's own coarse clock. A file that changes again within this tick keeps its stamp.
        self.now = os.stat(self.path).st_ctime_ns
        self._is_in_memory = system.is_in_memory(self.path)
        self._keeps_reads = not os.statvfs(self.path).f_flag & getattr(os, "ST_NOATIME", 0)
        self.index = _Index()
        with contextlib.suppress(OSError, msgspec.DecodeError), open(f"{self.path}/index", "rb") as file:
            index = _decode_index(file.read())
            if {name for name, _ in index.places.values()} <= set(os.listdir(self.path)):  # a cleaner may have come
                self.index = index

    def stamp_of(self, status: os.stat_result) -> Stamp:
        """On tmpfs, a write through a mapping changes no time. Only the mapping itself counts, as a read."""
        may_be_mapped = self._is_in_memory and (status.st_atime_ns > status.st_ctime_ns or not self._keeps_reads)
        return None if may_be_mapped and stat.S_ISREG(status.st_mode) else (status.st_ino, status.st_ctime_ns)

    def content_of(self, path: bytes, status: os.stat_result) -> bytes:
        if stat.S_ISDIR(status.st_mode):
            return _opacity(self._root + path)
        if not stat.S_ISREG(status.st_mode):
            return os.readlink(self._root + path) if stat.S_ISLNK(status.st_mode) else b""
        digest = xxh3_128()
        with open(self._root + path, "rb", buffering=0, opener=_open_unseen) as file:
            while block := file.read(_BLOCK if status.st_size > _SMALL else _SMALL):
                digest.update(block)
        return digest.digest()

    def add(self, path: bytes, status: os.stat_result) -> bytes:
        """Return its content, which for a regular file is then in a pack."""
        if not stat.S_ISREG(status.st_mode):
            return self.content_of(path, status)
        with open(self._root + path, "rb", buffering=0, opener=_open_unseen) as file:
            data = file.read(status.st_size) if status.st_size <= _SMALL else None
            content = self.content_of(path, status) if data is None else xxh3_128_digest(data)
            if content not in self.index.places:
                with contextlib.ExitStack() as stack:
                    if data is None:
                        pack = stack.enter_context(self._new_pack())
                    else:
                        pack = self._pack = self._pack or self._new_pack()
                    self.index.places[content] = os.path.basename(pack.name), pack.tell()
                    shutil.copyfileobj(file, pack, _BLOCK) if data is None else pack.write(data)
        return content

    def replace_index(self, index: _Index) -> None:
        with open(draft := f"{self.path}/draft", "wb") as file:
            file.write(msgspec.msgpack.encode(index))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.path}/index")  # ext4 would answer a rename over it with a flush
        os.rename(draft, f"{self.path}/index")
        for name in set(os.listdir(self.path)).difference(["index"], (name for name, _ in index.places.values())):
            os.unlink(f"{self.path}/{name}")

    def close(self) -> None:
        if self._pack is not None:
            self._pack.close()

    def _new_pack(self) -> BinaryIO:
        return open(f"{self.path}/{real_seed():x}", "xb")


def open_anyway(path: str | bytes, flags: int) -> int:
    """Open a file of our own whatever its mode is, and follow no link."""
    try:
        return os.open(path, flags | os.O_NOFOLLOW)
    except PermissionError:
        mode = stat.S_IMODE(os.lstat(path).st_mode)
        os.chmod(path, mode | 0o600)
        try:
            return os.open(path, flags | os.O_NOFOLLOW)
        finally:
            os.chmod(path, mode)


def _open_unseen(path: str | bytes, flags: int) -> int:
    with contextlib.suppress(PermissionError):  # the file is another user's
        return open_anyway(path, flags | getattr(os, "O_NOATIME", 0))
    return open_anyway(path, flags)


def _look_at(
    folder: str, on_chmod: Callable[[bytes, int], object], rights: int, *, limited: bool = False
) -> dict[bytes, os.stat_result]:
    """Return the status of all that is in the folder. A folder in it that denies its owner these rights gets them."""
    root, found, size = os.fsencode(f"{folder}/"), dict[bytes, os.stat_result](), 0
    for parent in (pending := [b""]):
        with os.scandir(root + parent) as entries:
            for entry in entries:
                if len(path := parent + entry.name) > _LONGEST_PATH:
                    if limited:
                        raise Blocker(f"has a path in its folder that is past the limit of {_LONGEST_PATH:,} bytes")
                    remove_tree(os.fsdecode(entry.path))  # no snapshot has it
                    continue
                found[path] = status = entry.stat(follow_symlinks=False)
                size += status.st_size
                if stat.S_ISDIR(status.st_mode):
                    pending.append(path + b"/")
                    if ~status.st_mode & rights:
                        os.chmod(entry, status.st_mode | rights)
                        on_chmod(entry.path, stat.S_IMODE(status.st_mode))
        if limited and (len(found) > MOST_FILES or size > MOST_BYTES):
            raise Blocker(f"has more in its folder than the limit of {MOST_FILES:,} files and {MOST_BYTES >> 30} GiB")
    return found


def _entry(status: os.stat_result, content: bytes) -> Entry:
    return status.st_mode, status.st_mtime_ns, 0 if stat.S_ISDIR(status.st_mode) else status.st_size, content, b""


def _hard_links(found: dict[bytes, os.stat_result]) -> dict[bytes, bytes]:
    """Map each path to the first that has the same inode, if that is another."""
    firsts: dict[int, bytes] = {}
    shared = sorted(path for path, each in found.items() if each.st_nlink > 1 and not stat.S_ISDIR(each.st_mode))
    return {path: first for path in shared if (first := firsts.setdefault(found[path].st_ino, path)) != path}


def _linked_from_outside(found: dict[bytes, os.stat_result]) -> list[bytes]:
    linked = {path: each for path, each in found.items() if each.st_nlink > 1 and stat.S_ISREG(each.st_mode)}
    inside = collections.Counter(each.st_ino for each in linked.values())
    return [path for path, each in linked.items() if each.st_nlink > inside[each.st_ino]]


def _opacity(folder: bytes) -> bytes:
    """A view marks a folder that was removed and made again, so that the machine's files stay out of it."""
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(folder, _OPAQUE, follow_symlinks=False)
    return b""


def _link_packs(index: _Index, source: str, target: str) -> None:
    os.makedirs(target, exist_ok=True)
    for name in {name for name, _ in index.places.values()}.difference(os.listdir(target)):
        try:
            os.link(f"{source}/{name}", f"{target}/{name}")
        except OSError:  # the file system has no hard links
            os.rename(shutil.copyfile(f"{source}/{name}", f"{target}/draft"), f"{target}/{name}")
