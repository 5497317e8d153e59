"""Errors to `Failure` messages and back."""

from __future__ import annotations

import traceback

from isolate import errors
from isolate._protocol.messages import Failure

_DETAILS = (
    "signal",
    "exit_code",
    "stderr",
    "raised",
    "reason",
    "step",
    "field",
    "_exception",
    "_is_unknown_id",
    "_is_a_fault",
)
_MAX_TEXT = 32 << 10


class RemoteTraceback(Exception):
    """A traceback from another process, as the `__cause__` of the error raised in this one."""


def failure_of(error: errors.IsolateError) -> Failure:
    cause = error.__cause__
    if cause is None or isinstance(cause, RemoteTraceback):
        trace = str(cause or "")
    else:
        try:
            trace = "\n" + "".join(traceback.format_exception(cause)).rstrip()
        except Exception:  # the cause's `__getattr__` has raised something else than an `AttributeError`
            trace = f"\n{''.join(traceback.format_tb(cause.__traceback__))}{describe(cause)}"
    details = {
        name: _sendable(value) if isinstance(value, str) else value
        for name, value in vars(error).items()
        if name in _DETAILS
    }
    kind = next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    return Failure(kind, _sendable(str(error)), _sendable(trace), details)


def error_of(failure: Failure, episode_id: str | None = None, advice: str = "") -> errors.IsolateError:
    """Rebuild the error. `advice` goes after its first line, ahead of any quoted output."""
    cls = getattr(errors, failure.kind, None)
    if not (isinstance(cls, type) and issubclass(cls, errors.IsolateError)):
        cls = errors.IsolateError
    first, newline, rest = failure.message.partition("\n")
    error: errors.IsolateError = cls(f"{first} {advice}".rstrip() + newline + rest)
    error._plain = failure.message
    for name, value in failure.details.items():
        if name in _DETAILS:
            setattr(error, name, tuple(value) if isinstance(value, list) else value)
    if failure.trace:
        error.__cause__ = RemoteTraceback(failure.trace)
    return about(error, episode_id)


def about(error: errors.IsolateError, episode_id: str | None) -> errors.IsolateError:
    """Make `error` name its episode."""
    if episode_id is not None and error.episode_id is None:
        error.episode_id, error._plain = episode_id, plain_message(error)
        error.args = (f"Episode {episode_id!r}: {error}",)
    return error


def plain_message(error: errors.IsolateError) -> str:
    """Return what went wrong, without the episode's id or advice on what to call next."""
    return error._plain or str(error)


def unknown_id(message: str) -> errors.SpecError:
    error = errors.SpecError(message)
    error._is_unknown_id = True
    return error


def describe(error: BaseException) -> str:
    """Return `Kind: message`, even for an exception whose `__str__` raises."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def printable(text: str) -> str:
    """Escape what a terminal would act on, keeping line breaks and tabs."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else char.encode("unicode_escape").decode() for char in text
    )


def as_unicode(text: str) -> str:
    """Replace lone surrogates, which neither JSON nor MessagePack's own text can hold."""
    return text.encode(errors="replace").decode()


def _sendable(text: str) -> str:
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]} [...] {text[-_MAX_TEXT // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()
