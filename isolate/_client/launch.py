"""Starts an embedded broker, starts another if it dies, and stops it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
from multiprocess.connection import Pipe

from isolate._files import keys
from isolate._files.settings import Embedding, Settings
from isolate._installation import check_installation
from isolate._protocol.failures import error_of
from isolate._protocol.messages import Failure
from isolate._system import run_folder, worker_environ
from isolate._system.shortage import shortage
from isolate.errors import BrokerUnavailable

_SCRIPT = str(Path(__file__).resolve().parents[1] / "_broker" / "embedded.py")
_START_TIMEOUT = 60.0
_STOP_TIMEOUT = 20.0
_ATTEMPTS = 3


class EmbeddedBroker:
    def __init__(
        self,
        settings: Settings,
        node: str | None = None,
        cluster_keys: tuple[keys.BrokerKey, str] | None = None,
    ) -> None:
        """On a Ray node, `cluster_keys` are the broker's key and the public key that all clients share."""
        check_installation()
        self.folder = run_folder.RunFolder()
        if cluster_keys is not None:
            keys.install(self.folder.path, *cluster_keys)
            settings = msgspec.structs.replace(settings, keys=self.folder.path)
        self.addresses = [f"ipc://{self.folder.sockets}/broker", *settings.bind]
        self._embedding = Embedding(settings, os.getpid(), self.folder.path, self.folder.sockets, _host_path(), node)
        self._environ = dict(os.environ)
        self._lock = threading.RLock()
        #: The longest that one of its environments may take to close.
        self.close_timeout = 0.0
        self._pid = 0
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._start()
        except BaseException as error:
            self.stop()
            raise shortage(error) or error from None

    @property
    def pid(self) -> int:
        self.revive()
        return self._pid

    def revive(self) -> None:
        with self._lock:
            if self._process is not None and self._embedding.host == os.getpid() and self._process.poll() is not None:
                run_folder.end_strays(self.folder.path)
                self._embedding.revived = True
                with contextlib.suppress(OSError):  # something has run out, and the next call tries again
                    self._start()

    def stop(self) -> None:
        if self._embedding.host != os.getpid():
            return  # a fork of the host has no say
        with self._lock:
            process, self._process = self._process, None
            if process is not None:
                process.terminate()
                try:
                    process.wait(_STOP_TIMEOUT + self.close_timeout)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
                if process.returncode:
                    run_folder.end_strays(self.folder.path)
            self.folder.remove()

    def _start(self) -> None:
        """Exec, never fork: the host may have threads that hold locks, and a `__main__` with no guard."""
        settings = msgspec.structs.replace(self._embedding.settings, bind=self.addresses, drain=0.0)
        for _ in range(_ATTEMPTS):
            ours, theirs = Pipe()
            with ours, theirs:
                self._process = process = subprocess.Popen(
                    [sys.executable, "-P", _SCRIPT, str(theirs.fileno())],
                    env={
                        **self._environ,
                        "OPENBLAS_NUM_THREADS": self._environ.get("OPENBLAS_NUM_THREADS", "1"),
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # out of reach of Ctrl-C, so that it can clean up after the host
                )
                theirs.close()
                try:
                    ours.send_bytes(msgspec.msgpack.encode(msgspec.structs.replace(self._embedding, settings=settings)))
                    if not ours.poll(_START_TIMEOUT):
                        raise BrokerUnavailable(f"The broker didn't start in {_START_TIMEOUT:g} s.")
                    report = msgspec.msgpack.decode(ours.recv_bytes(), type=list[str] | Failure)
                except (EOFError, OSError):
                    if process.wait(_STOP_TIMEOUT) == -signal.SIGKILL:
                        continue
                    break
            if isinstance(report, Failure):
                raise error_of(report)
            self.addresses, self._pid = report, process.pid
            return
        raise BrokerUnavailable(f"The broker ended as it started (status {process.returncode}). See its output above.")


def _host_path() -> list[str]:
    return list(worker_environ.module_path(sys.path, foreign=False))
