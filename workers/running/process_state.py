"""What an episode may change in its process, outside any module of its own."""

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
from typing import Any

import numpy as np

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_HOOKS = ("stdin", "stdout", "stderr", "excepthook", "displayhook", "unraisablehook")


class ProcessState:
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
