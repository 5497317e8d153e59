"""Gathers what an environment logs and warns of, to go to the host with the next answer."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from typing import Any

from isolate._protocol.failures import as_unicode
from isolate._protocol.framing import frame
from isolate._protocol.messages import Levels, Logged, Notices, Warned
from isolate._values.classes import dotted

MOST_PER_CALL = 200
_LONGEST = 8 << 10
_USUAL = {*vars(logging.makeLogRecord({})), "message", "asctime"}  # of a record's attributes. The rest are `extra`

#: None while there is nothing to tell, which is all that a quiet step looks at.
waiting: Notices | None = None
#: A file that has the records which are still waiting. If their call kills the worker, the supervisor reads it.
spare_copy: int | None = None
_dropped = 0
_levels: Levels = {"": logging.WARNING}
_own_levels: dict[str, int] = {}  # of the loggers that we have lowered to the host's


def listen() -> None:
    """Adding a handler would disable the environment's own `basicConfig`, so listen ahead of the handlers."""
    call_handlers, show = logging.Logger.callHandlers, warnings.showwarning

    def overhear(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= _host_level(record.name) and _has_room():
            with contextlib.suppress(Exception):  # the handlers report a message that can't be formatted
                trace = record.exc_info and _short(logging.Formatter().formatException(record.exc_info))
                text, file = _short(record.getMessage()), _short(record.pathname)
                extra = {_short(name): _scalar(value) for name, value in vars(record).items() if name not in _USUAL}
                entry = Logged(_short(record.name), record.levelno, text, file, record.lineno, trace or None, extra)
                pending().logged.append(entry)
                if spare_copy is not None:
                    os.write(spare_copy, frame(entry))
        call_handlers(logger, record)

    def showwarning(message: Any, category: type[Warning], filename: str, lineno: int, *more: Any) -> None:
        if _has_room():
            kinds = [dotted(kind) for kind in category.__mro__[:-1]]
            pending().warned.append(Warned(kinds, _short(str(message)), _short(filename), lineno))
        if not issubclass(category, DeprecationWarning):  # which would crowd the output that an error quotes
            show(message, category, filename, lineno, *more)

    logging.Logger.callHandlers = overhear  # type: ignore[method-assign, assignment]
    warnings.showwarning = showwarning  # type: ignore[assignment]


def hear_deprecations() -> None:
    """Python ignores them by default, and that is for the host's filters to decide."""
    filters: Any = warnings.filters
    with contextlib.suppress(ValueError):
        filters.remove(("ignore", None, DeprecationWarning, None, 0))


def set_levels(levels: Levels) -> None:
    """Let through whatever the host would log. The environment's own handlers still get what it asked for."""
    global _levels
    if levels:  # even if they are the same, since a constructor's `basicConfig` may have raised them
        _levels = levels
        while _own_levels:
            name, level = _own_levels.popitem()
            logging.getLogger(name).setLevel(level)
        for name, level in sorted(levels.items()):
            if level < (logger := logging.getLogger(name)).getEffectiveLevel():
                _own_levels[name] = logger.level
                logger.setLevel(level)


def pending() -> Notices:
    global waiting
    waiting = waiting or Notices()
    return waiting


def take() -> Notices | None:
    global waiting, _dropped
    notices, waiting = waiting, None
    if notices is not None and notices.logged and spare_copy is not None:
        with contextlib.suppress(OSError):
            os.ftruncate(spare_copy, 0)
    if notices is not None and _dropped:
        text = f"{_dropped} more log records and warnings were dropped: one call may bring {MOST_PER_CALL}."
        notices.logged.append(Logged("isolate", logging.WARNING, text))
    _dropped = 0
    return notices


def _has_room() -> bool:
    global _dropped
    full = waiting is not None and len(waiting.logged) + len(waiting.warned) >= MOST_PER_CALL
    _dropped += full
    return not full


def _host_level(name: str) -> int:
    while name and name not in _levels:
        name = name.rpartition(".")[0]
    return _levels.get(name, logging.WARNING)


def _scalar(value: object) -> Any:
    plain = value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)
    return value if plain else _short(str(value))


def _short(text: str) -> str:
    return as_unicode(text if len(text) <= _LONGEST else f"{text[:_LONGEST]} [...]")
