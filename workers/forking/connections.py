"""Idle keep-alive connections of urllib3 and httpx. To a copy each looks closed by its server, so it opens another."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Collection, Iterator
from typing import Any

from isolate.plugins import Resource

from . import heap


class IdleConnections(Resource):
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
