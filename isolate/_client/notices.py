"""Passes what an environment logged or warned of to the host's own `logging` and `warnings`."""

from __future__ import annotations

import contextlib
import logging
import warnings
from typing import Any

from isolate._protocol import messages as p
from isolate._protocol.failures import about, describe, printable
from isolate._values import classes, exceptions
from isolate._values.codec import Codec

log = logging.getLogger("isolate")

_MOST_REMEMBERED = 4096
_CODEC = Codec(local=True)
# `logging` empties this whenever any logger's level changes.
_answers: dict[int, bool] = vars(logging.getLogger("isolate.levels"))["_cache"]
_levels: p.Levels = {}
_warned: dict[Any, Any] = {}


def levels() -> p.Levels:
    """Return the levels of the host's loggers: the same object, until one of them changes."""
    global _levels
    if not _answers:
        _answers[logging.CRITICAL] = True
        loggers = list(logging.root.manager.loggerDict.items())
        now = {name: each.level for name, each in loggers if isinstance(each, logging.Logger) and each.level}
        if (now := {"": logging.root.level, **now}) != _levels:
            _levels = now
    return _levels


def pass_on_warning(reply: p.Reply | None) -> None:
    if isinstance(reply, p.Done) and reply.warning:
        log.warning("%s", printable(reply.warning))


def unreached(target: str, generator: str) -> str:
    return (
        f"The seed has no effect on the generator `{generator}` of {target}, so each new environment draws the same "
        "numbers from it. Have its reset seed that generator, make it in the constructor with no seed, or let it run "
        "on with reuse_worker=True."
    )


class LogForwarder:
    """Passes on what workers log. A client has one, so that it hears each piece of advice once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._starts: dict[tuple[str, int], int | None] = {}  # the seed under which each was first seen

    def read(self, notices: p.Notices, target: str, episode_id: str | None, seed: int | None) -> None:
        for entry in notices.logged:
            _log(entry, episode_id)
        for advice in notices.advice:
            self.advise(advice)
        if notices.unreached is not None:
            if len(self._starts) >= _MOST_REMEMBERED:
                self._starts.clear()
            name, start = notices.unreached
            if self._starts.setdefault((target, start), seed) != seed:
                self.advise(unreached(target, name))
        for warning in notices.warned:
            try:
                text = printable(warning.text)
                warnings.warn_explicit(text, _category(warning), warning.file, warning.line, registry=_warned)
            except Warning as raised:  # this process takes warnings for errors, as it would the environment's own
                error = exceptions.as_env_error(f"The environment warned: {describe(raised)}", raised, _CODEC)
                raise about(exceptions.as_both(error, _CODEC), episode_id) from None

    def advise(self, advice: str) -> None:
        """The first line of the advice says what it is about. The rest may have figures that vary."""
        if (subject := advice.partition("\n")[0]) not in self._given and len(self._given) < _MOST_REMEMBERED:
            self._given.add(subject)
            log.warning("%s", printable(advice.replace("\n", " ")))


def _log(entry: p.Logged, episode_id: str | None) -> None:
    logger = logging.getLogger(entry.logger)
    if logger.isEnabledFor(entry.level):
        text = printable(entry.text if episode_id is None else f"Episode {episode_id!r}: {entry.text}")
        record = logger.makeRecord(logger.name, entry.level, entry.file, entry.line, text, (), None)
        for name, value in entry.extra.items():
            if not hasattr(record, name):
                setattr(record, name, printable(value) if isinstance(value, str) else value)
        record.episode_id, record.exc_text = episode_id, entry.trace and printable(entry.trace)
        logger.handle(record)


def _category(warning: p.Warned) -> type[Warning]:
    """Return the warning's own class, or the nearest base that this process has."""
    for name in warning.categories:
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            if issubclass(found := classes.find(name, may_import=False), Warning):
                return found  # type: ignore[no-any-return]
    return UserWarning
