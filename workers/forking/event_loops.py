"""asyncio's event loops. Each wakes itself through a pair of sockets and may have an epoll, which forks would share."""

from __future__ import annotations

import os
import select
import selectors
import socket
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Collection
from typing import Any

from isolate.plugins import Resource

from . import heap


class EventLoops(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._loops = _usable([self.adapter.loop], files)
        if set(files).difference(*map(_files_of, self._loops)):
            self._loops = _usable(heap.instances(BaseSelectorEventLoop), files)
        return [fd for loop in self._loops for fd in _files_of(loop)]

    def wake(self) -> None:
        for loop in self._loops:
            for old, new in zip((loop._ssock, loop._csock), socket.socketpair(), strict=True):
                with new:
                    new.setblocking(False)
                    os.dup2(new.fileno(), old.fileno(), inheritable=False)
            loop._write_to_self()  # in case it had been woken
            if hasattr(loop._selector, "fileno"):
                with select.epoll() as epoll:
                    for key in loop._selector.get_map().values():
                        reads, writes = key.events & selectors.EVENT_READ, key.events & selectors.EVENT_WRITE
                        epoll.register(key.fd, (reads and select.EPOLLIN) | (writes and select.EPOLLOUT))
                    os.dup2(epoll.fileno(), loop._selector.fileno(), inheritable=False)


def _usable(loops: list[Any], files: Collection[int]) -> list[Any]:
    """One that waits on anything but a poll or an epoll is left, and so keeps the worker from being paused."""
    known = (selectors.PollSelector, getattr(selectors, "EpollSelector", ()))
    open_ones = [each for each in loops if isinstance(each, BaseSelectorEventLoop) and not each.is_closed()]
    return [each for each in open_ones if isinstance(each._selector, known) and each._ssock.fileno() in files]  # type: ignore[attr-defined]


def _files_of(loop: Any) -> list[int]:
    return [each.fileno() for each in (loop._ssock, loop._csock, loop._selector) if hasattr(each, "fileno")]
