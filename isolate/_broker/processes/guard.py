"""Decides on each signal and connection of a sandboxed session. Its processes wait until that has been done."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import ipaddress
import os
import select
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from isolate._broker.processes.child import Child
from isolate._protocol.supervisor_messages import Guarded
from isolate._system import seccomp, system
from isolate._system.ports import listens
from isolate._system.seccomp import Request
from isolate._system.trees import is_within

_FAMILIES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
#: What a client may have set on a socket before it connects.
_OPTIONS = (
    *((socket.SOL_SOCKET, each) for each in (socket.SO_KEEPALIVE, socket.SO_LINGER, socket.SO_BROADCAST)),
    *((socket.SOL_SOCKET, each) for each in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO, socket.SO_REUSEADDR)),
    *((socket.IPPROTO_TCP, each) for each in (1, 4, 5, 6, 18)),  # no delay, three of keep-alive, and its timeout
    (socket.IPPROTO_IP, socket.IP_TOS),
    (socket.IPPROTO_IP, 11),  # report errors, as a resolver asks
    (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY),
)
_NETWORK_OF_SOCKET = 71
_OWNER_IS_A_GROUP = 2

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Guard:
    def __init__(self, by_pid: Mapping[int, Child]) -> None:
        #: The broker's own TCP ports.
        self.ports: set[int] = set()
        self._by_pid = by_pid
        self._bound: dict[int, Child | None] = {}  # by port, where sessions share the machine's
        self._loop = asyncio.get_running_loop()

    def watch(self, listener: int, rules: Guarded) -> None:
        """One listener serves a worker, its copies and all that they start, and is closed after the last of them."""
        poll = select.poll()
        poll.register(listener, select.POLLIN)

        def on_readable() -> None:
            for _, events in poll.poll(0):
                if events & select.POLLIN:
                    with contextlib.suppress(OSError):  # the caller has been killed or interrupted
                        request = Request.receive(listener)
                        request.answer(self._decide(request, rules))
                else:
                    self._loop.remove_reader(listener)
                    os.close(listener)

        self._loop.add_reader(listener, on_readable)

    def _decide(self, request: Request, rules: Guarded) -> int:
        """Return the error that the call is to fail with, or 0."""
        try:
            if request.name in seccomp.ON_PROCESSES:
                return 0 if self._may_reach(request.thread, _target_of(request)) else errno.EPERM
            return self._on_address(request, rules)
        except FileNotFoundError:
            return errno.ESRCH
        except OSError as error:
            return error.errno or errno.EPERM
        except (ValueError, OverflowError, IndexError, struct.error):
            return errno.EINVAL

    def _may_reach(self, sender: int, target: int) -> bool:
        """A negative target is a group, as for `kill`."""
        if target in (0, sender) or (target < -1 and -target == os.getpgid(sender)):
            return True
        if target == -1 or (worker := self._worker_of(sender)) is None:
            return False
        if target > 0:
            return self._worker_of(target) is worker
        family = [worker.pid or 0, *system.descendants(worker.pid or 0)]
        if any(_group_of(pid) == -target for pid in family) or -target in family:
            return True
        os.killpg(-target, 0)  # which says so if there is no such group
        return False

    def _worker_of(self, pid: int) -> Child | None:
        """A worker adopts its orphans, so all that its session has started lies below it."""
        pid = _process_of(pid)
        while pid > 1 and pid not in self._by_pid:
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return self._by_pid.get(pid)

    def _on_address(self, request: Request, rules: Guarded) -> int:
        place = 4 if request.name == "sendto" else 1
        data = request.memory(request.arguments[place], min(max(request.integer(place + 1), 2), 128))
        (family,) = struct.unpack_from("H", data)
        if family == socket.AF_UNIX and request.name == "connect" and (name := data[2:].partition(b"\0")[0]):
            path = os.path.realpath(os.path.join(os.readlink(f"/proc/{request.thread}/cwd"), os.fsdecode(name)))
            return errno.EACCES if is_within(path, rules.hidden) and not is_within(path, rules.own) else 0
        if family not in _FAMILIES or rules.network == "none":
            return 0
        address, port = ipaddress.ip_address(data[_FAMILIES[family]]), int.from_bytes(data[2:4])
        address = getattr(address, "ipv4_mapped", None) or address
        is_local = address.is_loopback or address.is_unspecified
        if request.name == "bind":
            if port and (self._holder_of(port) is None or not listens(request.thread, port)):
                self._bound[port] = self._worker_of(request.thread)
            return 0
        if rules.network == "own" and is_local and listens(request.thread, port, udp=_is_udp(request)):
            return 0
        if port in self.ports and (is_local or _is_ours(address)):
            return errno.ECONNREFUSED
        if rules.network == "own":
            _put_on_host(request)
        elif is_local and self._holder_of(port) not in (None, self._worker_of(request.thread)):
            return errno.ECONNREFUSED  # the caller would take another session's server for its own
        return 0

    def _holder_of(self, port: int) -> Child | None:
        holder = self._bound.get(port)
        return holder if holder is not None and holder.death is None else None


def _target_of(request: Request) -> int:
    if request.name == "setpgid":
        return -request.integer(1)
    if request.name == "pidfd_send_signal":
        return int(_field(f"/proc/{request.thread}/fdinfo/{request.integer(0)}", b"Pid"))
    if request.name == "ptrace":
        return request.integer(1)
    if request.name != "fcntl":
        return request.integer(0)
    if request.integer(1) == seccomp.SET_OWNER:
        return request.integer(2)
    kind, pid = struct.unpack("ii", request.memory(request.arguments[2], 8))
    return int(-pid if kind == _OWNER_IS_A_GROUP else pid)


def _put_on_host(request: Request) -> None:
    """Put a socket of the host's network in the place of the session's own."""
    fd = request.integer(0)
    with _socket_of(request) as theirs, socket.socket(theirs.family, theirs.type, theirs.proto) as ours:
        networks = {each.getsockopt(socket.SOL_SOCKET, _NETWORK_OF_SOCKET, 8) for each in (theirs, ours)}
        is_server = request.name == "sendto" and listens(request.thread, theirs.getsockname()[1], udp=True)
        if len(networks) == 1 or (is_server and _has_fixed_port(theirs)):
            return
        for level, option in _OPTIONS:
            with contextlib.suppress(OSError):  # the option is for another kind of socket
                ours.setsockopt(level, option, theirs.getsockopt(level, option, 16))
        flags = int(_field(f"/proc/{request.thread}/fdinfo/{fd}", b"flags"), 8)
        ours.setblocking(not flags & os.O_NONBLOCK)
        request.replace_file(fd, ours.fileno(), flags & os.O_CLOEXEC)


def _has_fixed_port(server: socket.socket) -> bool:
    """A server that answers a client which has gone is to keep its port."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    return bool(0 < server.getsockname()[1] < lowest)


def _is_udp(request: Request) -> bool:
    with _socket_of(request) as theirs:
        return theirs.type == socket.SOCK_DGRAM


def _socket_of(request: Request) -> socket.socket:
    if (pidfd := system.exit_descriptor(_process_of(request.thread))) is None:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    try:
        fd = request.file(pidfd, request.integer(0))
    finally:
        os.close(pidfd)
    try:
        return socket.socket(fileno=fd)
    except OSError:
        os.close(fd)
        raise


def _is_ours(address: Address) -> bool:
    with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
        with contextlib.suppress(OSError):
            probe.bind((str(address), 0))
            return True
        return False


def _process_of(thread: int) -> int:
    return int(_field(f"/proc/{thread}/status", b"Tgid"))


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None


def _field(path: str, name: bytes) -> bytes:
    return Path(path).read_bytes().split(b"\n" + name + b":")[1].split()[0]
