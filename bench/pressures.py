"""What a container or a scheduler does to a job. Each holds for the length of a `with` block."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import isolate

_FLAG = "scarce"  # in the run's folder, this makes its processes' forks fail


class Scarce:
    """An environment that prints, and whose processes can be denied a fork, which root otherwise never is."""

    def reset(self, seed: int) -> tuple[float, dict[str, Any]]:
        return self.step(None)[0], {}

    def step(self, action: Any) -> tuple[float, float, bool, bool, dict[str, Any]]:
        self.chat()
        return random.random(), 0.0, False, False, {}

    def chat(self) -> bool:
        print("stepping")
        return True


def _fork_unless_flagged(fork: Callable[[], int]) -> int:
    if any((folder / _FLAG).exists() for folder in Path(os.environ["TMPDIR"]).parents):
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return fork()


if (_process := sys.modules.get("_isolate_workers.process")) is not None:  # a worker doesn't use our `os.fork`
    for _name in ("fork_unnoticed", "_fork_of_a_template"):
        setattr(_process, _name, functools.partial(_fork_unless_flagged, getattr(_process, _name)))


def _run_folder(runtime: isolate.Runtime) -> Path:
    return Path(runtime.address.removeprefix("ipc://")).parent


def _processes(runtime: isolate.Runtime) -> list[psutil.Process]:
    return [broker := psutil.Process(runtime.broker_pid), *broker.children(recursive=True)]


@contextlib.contextmanager
def _limited(processes: list[psutil.Process], kind: int, limit: int) -> Iterator[None]:
    before = resource.getrlimit(kind)

    def apply(soft: int) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.rlimit(kind, (soft, before[1]))

    apply(limit)
    try:
        yield
    finally:
        apply(before[0])


@contextlib.contextmanager
def no_processes(runtime: isolate.Runtime) -> Iterator[None]:
    (flag := _run_folder(runtime) / _FLAG).touch()
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)


def no_files(runtime: isolate.Runtime) -> contextlib.AbstractContextManager[None]:
    return _limited(_processes(runtime)[:1], resource.RLIMIT_NOFILE, 3)


@contextlib.contextmanager
def no_room_to_print(runtime: isolate.Runtime) -> Iterator[None]:
    """Each output file is made larger than its process may write to, while journals still have room."""
    limit = 512 << 10  # below the size at which the supervisor trims them
    for output in _run_folder(runtime).glob("*/*.out"):
        with contextlib.suppress(OSError):
            os.truncate(output, limit)
    with _limited(_processes(runtime)[1:], resource.RLIMIT_FSIZE, limit):
        yield


@contextlib.contextmanager
def cleaner(runtime: isolate.Runtime) -> Iterator[None]:
    shutil.rmtree(_run_folder(runtime), ignore_errors=True)
    yield


@contextlib.contextmanager
def suspension(runtime: isolate.Runtime, seconds: float = 0.3) -> Iterator[None]:
    processes = _processes(runtime)
    try:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        time.sleep(seconds)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()
    yield


PRESSURES = {
    "processes": no_processes,
    "file descriptors": no_files,
    "room to print": no_room_to_print,
    "a cleaner": cleaner,
    "suspension": suspension,
}
