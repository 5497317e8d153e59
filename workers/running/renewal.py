"""Gives an episode a new environment in the old process, where that can be shown to equal a new process."""

from __future__ import annotations

import atexit
import builtins
import contextvars
import decimal
import gc
import locale
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from isolate._protocol.messages import Declined
from isolate.errors import EpisodeOver, IsolateError
from isolate.plugins import Adapter

from .builder import Builder
from .executor import Executor

_RENEWALS_PER_CHECK = 64  # where renewal is known to be safe
_MOST_GROWTH = (128 << 20) // (1 if sys.platform == "darwin" else 1024)  # in the units of `ru_maxrss`

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_HOOKS = ("stdin", "stdout", "stderr", "excepthook", "displayhook", "unraisablehook")


class Renewal:
    """A renewal is `clear` and then `build`. A warm worker rests between the two."""

    def __init__(self, builder: Builder, holds_anything: Callable[[], bool]) -> None:
        """Make this before the first environment is built."""
        self._builder = builder
        self._holds_anything = holds_anything
        self._state = ProcessState() if builder.spec.renew and builder.prebuilt is None else None
        self._count = 0
        self._first_size = 0
        self._renewable = self._unverified = False

    def note_first(self) -> None:
        """The first environment has been built."""
        self._first_size = _largest_size()
        self._renewable, self._unverified = self._builder.renewable, self._builder.renewal_unverified

    def clear(self, executor: Executor, close: Callable[[], bool]) -> Declined | None:
        """See that the environment leaves nothing behind. `close` closes it, and says whether that went well."""
        unverified, is_closed = self._unverified, type(executor.adapter) is Closed
        if not self._renewable or is_closed or (executor.may_have_changed_shared_state and not unverified):
            return Declined(executor.seq, closed=is_closed)
        self._count += 1
        if unverified:
            closed_well = close()
            give_up(executor)
            gc.collect()  # or its `__del__` would undo what the next constructor does
            if not (closed_well and self._state and self._state.restore()):
                return Declined(executor.seq, closed=True)
        is_due = unverified or not self._count % _RENEWALS_PER_CHECK
        if is_due and (self._holds_anything() or _largest_size() - self._first_size > _MOST_GROWTH):
            return Declined(executor.seq, closed=unverified)
        return None

    def build(self, executor: Executor, seed: int, *, reseeded: bool) -> Declined | None:
        """Put a new environment in the old one's place. If it is `reseeded`, a seeded reset comes next."""
        try:
            adapter = self._builder.build_again(seed, reseeded=reseeded)
        except IsolateError:  # a new worker will run into the same, and say so
            adapter = None
        if adapter is None:
            give_up(executor)  # the worker's modules may be half put back
            return Declined(executor.seq, closed=True)
        executor.start_afresh(adapter)
        return None


class Closed(Adapter):
    """What is left when the environment has gone and no other has come."""

    needs_close = False

    def attribute(self, name: str) -> None:
        raise EpisodeOver("Its environment has been closed. Call reset().")


def give_up(executor: Executor) -> None:
    standing = executor.seq, executor.episode_id, executor.seed
    executor.start_afresh(Closed(None))
    executor.seq, executor.episode_id, executor.seed = standing


def _largest_size() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class ProcessState:
    """What an episode may change in its process, outside any module of its own."""

    def __init__(self) -> None:
        self._cwd, self._environ = os.getcwd(), _environ()
        self._path, self._filters = list(sys.path), list(warnings.filters)
        self._rest, self._functions = self._the_rest(), _functions()

    def restore(self) -> bool:
        """Put back what programs often change, and return whether all the rest is as it was."""
        if _functions() != self._functions:
            return False
        try:
            os.chdir(self._cwd)
        except OSError:
            return False
        if (now := _environ()) != self._environ:
            for name in now.keys() - self._environ.keys():
                del os.environb[name]
            os.environb.update(self._environ)
        sys.path[:], tempfile.tempdir = self._path, None
        if warnings.filters != self._filters:
            warnings.resetwarnings()
            warnings.filters.extend(self._filters)  # type: ignore[attr-defined]
        return self._the_rest() == self._rest

    def _the_rest(self) -> list[Any]:
        os.umask(umask := os.umask(0))
        loggers: list[Any] = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = [each for logger in loggers for each in getattr(logger, "handlers", ())]
        context, torch = decimal.getcontext(), sys.modules.get("torch")
        return [
            (umask, os.getpriority(os.PRIO_PROCESS, 0), list(map(resource.getrlimit, _LIMITS))),
            (hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0), locale.setlocale(locale.LC_ALL)),
            (list(map(signal.getsignal, range(1, 32))), signal.pthread_sigmask(signal.SIG_BLOCK, ())),
            [signal.getitimer(timer)[0] > 0 for timer in _TIMERS],
            (sys.getrecursionlimit(), sys.getswitchinterval(), sys.get_int_max_str_digits(), atexit._ncallbacks()),
            (sys.gettrace(), sys.getprofile(), threading.excepthook, [getattr(sys, name) for name in _HOOKS]),
            (gc.isenabled(), gc.get_threshold(), socket.getdefaulttimeout(), dict(vars(builtins))),
            (logging.root.manager.disable, [each for each in handlers if not isinstance(each, logging.NullHandler)]),
            (context.prec, context.rounding, dict(context.traps), np.geterr(), np.get_printoptions()),
            [(name, id(value)) for name, value in contextvars.copy_context().items() if not _is_put_back(name)],
            torch and (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()),
        ]


def _is_put_back(variable: contextvars.ContextVar[Any]) -> bool:
    """Is it one that its library replaces and restores all the time, and whose content we compare?"""
    return variable.name in ("numpy.ufunc.extobj", "format_options", "decimal_context")


def _environ() -> dict[bytes, bytes]:
    return dict(os.environb)


def _functions() -> list[dict[str, Any]]:
    """Code graders disable these modules' functions."""
    return [dict(getattr(sys.modules[name], "__dict__", {})) for name in ("os", "posixpath", "shutil", "subprocess")]
