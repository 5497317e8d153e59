"""A filter that hands a process's signals and connections to a supervisor, and the supervisor's end of it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Collection
from typing import NamedTuple

from isolate._system.posix import checked, libc, syscall

#: The number of each call on x86-64 and on Arm.
_NUMBERS = {
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "setpgid": (109, 154),
    "prlimit": (302, 261),
    "ptrace": (101, 117),
    "fcntl": (72, 25),
    "connect": (42, 203),
    "sendto": (44, 206),
    "bind": (49, 200),
    "seccomp": (317, 277),
}
_MACHINES = {"x86_64": (0, 0xC000_003E), "aarch64": (1, 0xC000_00B7)}
_COLUMN, _ARCHITECTURE = _MACHINES.get(os.uname().machine, (0, 0))
_NAMES = {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items()}

ON_PROCESSES = tuple(_NUMBERS)[: list(_NUMBERS).index("connect")]
SET_OWNER, SET_OWNER_EXACTLY = 8, 15

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _ASK, _UNKNOWN = 0x7FFF_0000, 0x7FC0_0000, 0x5_0000 | errno.ENOSYS
_X32 = 0x4000_0000
_NO_NEW_PRIVILEGES = 38
_KEEP_SPECULATION, _NEW_LISTENER, _UNINTERRUPTED = 4, 8, 32
_RECEIVE, _ANSWER, _ADD_FILE = 0xC050_2100, 0xC018_2101, 0x4018_2103
_PIDFD_GETFD = 438

Instruction = tuple[int, int, int, int]


def renounce_privileges() -> None:
    checked(libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def install(names: Collection[str]) -> int:
    """Have these calls of this process, and of all that it starts, wait for whoever holds the returned descriptor."""
    if not _ARCHITECTURE:
        raise OSError(errno.ENOSYS, "isolate has no filter for this processor")
    program: list[Instruction] = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), (_RETURN, 0, 0, _UNKNOWN)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), (_RETURN, 0, 0, _UNKNOWN)]
    for name in names:
        body = _when_to_ask(name)
        program += [(_IF_EQUAL, 0, len(body), _NUMBERS[name][_COLUMN]), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    whole, flags = struct.pack("HP", len(program), ctypes.addressof(code)), _KEEP_SPECULATION | _NEW_LISTENER
    renounce_privileges()
    with contextlib.suppress(OSError):  # which takes Linux 5.19
        return syscall(_NUMBERS["seccomp"][_COLUMN], 1, flags | _UNINTERRUPTED, whole)
    return syscall(_NUMBERS["seccomp"][_COLUMN], 1, flags, whole)


def _when_to_ask(name: str) -> list[Instruction]:
    """Some calls are common, and concern another process or machine only with certain arguments."""
    ask, allow = (_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _ALLOW)
    if name == "fcntl":
        return [(_LOAD, 0, 0, 24), (_IF_EQUAL, 2, 0, SET_OWNER), (_IF_EQUAL, 1, 0, SET_OWNER_EXACTLY), allow, ask]
    if (argument := {"prlimit": 0, "setpgid": 1, "sendto": 5}.get(name)) is not None:
        return [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_EQUAL, 0, 1, 0), allow, ask]
    return [ask]


class Request(NamedTuple):
    """A call that waits. Each method raises `OSError` if its process has gone."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> Request:
        fcntl.ioctl(listener, _RECEIVE, data := bytearray(80))
        id, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", data)
        return cls(listener, id, thread, _NAMES[number], tuple(arguments))

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def file(self, pidfd: int, fd: int) -> int:
        """Return a descriptor of ours for one of its process's."""
        return syscall(_PIDFD_GETFD, pidfd, fd, 0)

    def replace_file(self, fd: int, ours: int, flags: int) -> None:
        fcntl.ioctl(self.listener, _ADD_FILE, struct.pack("QIIII", self.id, 1, ours, fd, flags))

    def answer(self, error: int) -> None:
        """With 0, the call goes ahead."""
        fcntl.ioctl(self.listener, _ANSWER, struct.pack("QqiI", self.id, 0, -error, not error))
