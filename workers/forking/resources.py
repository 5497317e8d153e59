"""The resources that a paused process carries besides its files and threads."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import resource
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Collection, Iterator
from typing import Any

from isolate import _shell
from isolate._system import system
from isolate.errors import ConfigError
from isolate.plugins import Resource

from ..interpreter import heap
from ..interpreter.modules import replace_everywhere
from .blockers import Blocker

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)

_MOMENT = 0.25  # for one that has closed its output to end

_inherited: dict[int, int] = {}  # the status of each child that ended in the process that this is a copy of

_FIELDS = ("_parent_pid", "_creator_pid", "creator_pid", "process_identity")


class Alarms(Resource):
    """A pending `signal.alarm`, the other timers of `setitimer`, and blocked signals. A fork would lose them."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._left = {timer: signal.getitimer(timer) for timer in _TIMERS}
        self._pending = signal.sigpending()
        return ()

    def wake(self) -> None:
        for timer, (delay, interval) in self._left.items():
            if delay:
                signal.setitimer(timer, delay, interval)
        for signum in self._pending:
            os.kill(os.getpid(), signum)


class EndedChildren(Resource):
    """Child processes that have ended, and that nobody has waited for. A copy couldn't, as they aren't its own."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        deadline = time.monotonic() + _MOMENT
        while "running" in (states := list(map(system.state_of, system.children()))) and time.monotonic() < deadline:
            time.sleep(0.0005)
        self._statuses: dict[int, int] = {}
        if "ended" in states:
            vars(subprocess)["_cleanup"]()  # `subprocess` keeps dropped children, with their pipes
            for pid in system.children():
                if found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._statuses[pid] = found.si_status << 8 * (found.si_code == os.CLD_EXITED)
        started = [each._popen for each in getattr(sys.modules.get("multiprocessing.process"), "_dangling", ())]
        known = {*self._statuses, *_inherited}
        ended = [each for each in started if each and (each.returncode is not None or each.pid in known)]
        self._finalizers = [each.finalizer for each in ended if each.finalizer.still_active()]
        return [fd for each in self._finalizers for fd in each._args]  # pipes whose other ends have closed

    def wake(self) -> None:
        for finalizer in self._finalizers:
            finalizer._pid = os.getpid()
        if self._statuses:
            _inherited.update(self._statuses)
            _answer_for_inherited()


@functools.cache
def _answer_for_inherited() -> None:
    """Have each way to wait for a child find those that ended in the process that this is a copy of."""
    poll = vars(subprocess.Popen)["_internal_poll"]

    def wait4(pid: int, options: int) -> tuple[int, int, resource.struct_rusage]:
        known = next(iter(_inherited), pid) if pid == -1 else pid
        if known not in _inherited:
            return os.wait4(pid, options)
        return known, _inherited.pop(known), resource.struct_rusage([0] * 16)

    def poll_inherited(child: Any, *args: Any, **kwargs: Any) -> Any:
        if child.returncode is None and child.pid in _inherited:
            child._handle_exitstatus(_inherited.pop(child.pid))
        return poll(child, *args, **kwargs)

    stand_ins: dict[Any, Any] = {
        os.wait4: wait4,
        os.waitpid: lambda pid, options: wait4(pid, options)[:2],
        os.wait3: lambda options: wait4(-1, options),
        os.wait: lambda: wait4(-1, 0)[:2],
    }
    replace_everywhere(stand_ins)
    subprocess.Popen._internal_poll = poll_inherited  # type: ignore[attr-defined]


class IdleConnections(Resource):
    """Idle keep-alive connections of urllib3 and httpx. A copy takes each for closed, and opens another."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._fds = {each.fileno() for each in _idle_sockets()}.intersection(files) if files else set()
        return self._fds

    def pause(self) -> None:
        self.wake()  # or the server wouldn't see the worker close it

    def wake(self) -> None:
        for fd in self._fds:
            with socket.socket() as unconnected:
                unconnected.setblocking(os.get_blocking(fd))
                os.dup2(unconnected.fileno(), fd, inheritable=False)


def _idle_sockets() -> Iterator[Any]:
    if urllib3 := sys.modules.get("urllib3.connection"):
        for each in heap.instances(urllib3.HTTPConnection):
            response = each._HTTPConnection__response
            if each.sock and each._HTTPConnection__state == "Idle" and (response is None or response.isclosed()):
                yield each.sock
    for httpcore in filter(None, map(sys.modules.get, ("httpcore", "httpcore2"))):
        for each in heap.instances(httpcore.HTTP11Connection, httpcore.AsyncHTTP11Connection):
            if each.is_idle() and (found := each._network_stream.get_extra_info("socket")):
                yield found


class EventLoops(Resource):
    """asyncio's event loops, whose pairs of sockets and whose epolls forks would share."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._loops = _usable([self.adapter.loop], files)
        if set(files).difference(*map(_files_of, self._loops)):
            self._loops = _usable(heap.instances(BaseSelectorEventLoop), files)
        self._unread = {loop: _unread_signals(loop) for loop in self._loops}
        return [fd for loop in self._loops for fd in _files_of(loop)]

    def wake(self) -> None:
        for loop in self._loops:
            for old, new in zip((loop._ssock, loop._csock), socket.socketpair(), strict=True):
                with new:
                    new.setblocking(False)
                    os.dup2(new.fileno(), old.fileno(), inheritable=False)
            loop._csock.send(self._unread[loop])
            if hasattr(loop._selector, "fileno"):
                with select.epoll() as epoll:
                    for key in loop._selector.get_map().values():
                        reads, writes = key.events & selectors.EVENT_READ, key.events & selectors.EVENT_WRITE
                        epoll.register(key.fd, (reads and select.EPOLLIN) | (writes and select.EPOLLOUT))
                    os.dup2(epoll.fileno(), loop._selector.fileno(), inheritable=False)


def _usable(loops: list[Any], files: Collection[int]) -> list[Any]:
    """A loop that waits on anything but a poll or an epoll is left, and so keeps the worker from being paused."""
    known = (selectors.PollSelector, getattr(selectors, "EpollSelector", ()))
    open_ones = [each for each in loops if isinstance(each, BaseSelectorEventLoop) and not each.is_closed()]
    return [each for each in open_ones if isinstance(each._selector, known) and each._ssock.fileno() in files]  # type: ignore[attr-defined]


def _unread_signals(loop: Any) -> bytes:
    """A signal reaches a loop as a byte on its socket, and so does a call from another thread."""
    with contextlib.suppress(BlockingIOError):
        return bytes(loop._ssock.recv(4096, socket.MSG_PEEK))
    return b""


def _files_of(loop: Any) -> list[int]:
    return [each.fileno() for each in (loop._ssock, loop._csock, loop._selector) if hasattr(each, "fileno")]


class Owners(Resource):
    """Libraries that remember which process made a thing, and take any other for a child that mustn't use it."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._pid = os.getpid()
        return ()

    def wake(self) -> None:
        vars(threading.current_thread())["_native_id"] = threading.get_native_id()
        for each in (*getattr(sys.modules.get("multiprocessing.process"), "_dangling", ()), *_of_filelock()):
            for name in _FIELDS:
                value = getattr(each, name, None)
                if value == self._pid:
                    object.__setattr__(each, name, os.getpid())
                elif type(value) is tuple and value[:1] == (self._pid,):
                    object.__setattr__(each, name, (os.getpid(), *value[1:]))


def _of_filelock() -> list[Any]:
    if "filelock" not in sys.modules:
        return []
    modules = [module for name, module in sys.modules.items() if name.startswith("filelock.")]
    everything = gc.get_objects() + [each for module in modules for each in vars(module).values()]
    everything += [lock for module in modules for lock in vars(module).get("_FORK_OBJECTS", {}).values()]
    kinds = {kind for kind in set(map(type, everything)) if any(map(_is_filelocks, kind.__mro__))}
    return [each for each in everything if type(each) in kinds and not isinstance(each, type)]


def _is_filelocks(kind: type) -> bool:
    return str(kind.__module__).startswith("filelock.")


class Services(Resource):
    """The services of a `Shell`. They go on in the worker, and each process that is woken starts its own."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._running = _shell.running_services()
        return ()

    def wake(self) -> None:
        for service, is_listening in self._running:
            try:
                _shell.start_again(service, is_listening=is_listening)
            except (ConfigError, FileNotFoundError) as error:  # as when the agent has broken its source since
                raise Blocker(f"has a service that doesn't start again. {error}") from None

    def has(self, pid: int) -> bool:
        return _shell.is_of_a_service(pid)
