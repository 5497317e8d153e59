"""Everything that isolate raises, ordered by what the caller can do next."""

from __future__ import annotations


class IsolateError(Exception):
    """The base of every error. `episode_id` names the episode, where there is one."""

    episode_id: str | None = None
    _plain: str | None = None  # the message, from before it was given an episode and advice


# The request was wrong. Nothing changed: mend it and call again.


class SpecError(IsolateError):
    """The environment can't be built: an unknown id, a missing package or data, a failed constructor."""

    _is_unknown_id = False
    _is_a_fault = False  # the constructor crashed or hung, as it may for one rollout alone


class SeedError(IsolateError):
    """The seed is not an integer from 0 to 2**64 - 1, or the environment can't honour a seed."""


class EpisodeExists(IsolateError):
    """Another live session holds this episode id."""


class UnknownEpisode(IsolateError):
    """No live episode and no journal has this id."""


class NotReplayable(IsolateError):
    """The call needs the episode's actions executed again, which its spec forbids."""

    #: The effect that a replay would have repeated, if one was tried.
    reason: str | None = None


class NotAllowed(IsolateError):
    """The broker's operator doesn't permit this to a TCP client."""


class ConfigError(IsolateError, ValueError):
    """An argument, setting or key is wrong, or another broker has the address or state folder."""


class ProtocolError(IsolateError):
    """A message was malformed, or the two ends speak different versions."""


# The call failed, and the session is alive.


class EnvError(IsolateError):
    """The environment raised. Its traceback is the `__cause__`; its random streams go on from there."""

    #: The names of the raised exception's class and of its bases, nearest first.
    raised: tuple[str, ...] = ()
    #: The raised exception's own message.
    reason: str = ""
    _exception: bytes = b""  # for the integrations that raise it again as it was


class EncodeError(IsolateError):
    """A value can't cross between processes, or is past the size or depth limit."""


class JournalError(IsolateError):
    """A journal can't be written (the episode stays at its last good step) or can't be read."""


# The worker is gone. A replayable episode stands at its last good step; otherwise `reset` works.


class StepTimeout(IsolateError, TimeoutError):
    """The worker was killed at its deadline."""


class WorkerDied(IsolateError):
    """The worker was ended by a signal, an exit or its memory limit."""

    signal: int | None = None
    exit_code: int | None = None
    #: The end of what the worker printed.
    stderr: str = ""


# The session has no episode to step. `reset` works.


class EpisodeOver(IsolateError):
    """A step came before `reset`, after the end of the episode, or after `close`."""


class EpisodeTaken(IsolateError):
    """Another session has attached to this episode."""


class ReplayDiverged(IsolateError):
    """A replay gave another result than the journal's, at `step`, in `field`."""

    step: int | None = None
    field: str | None = None


# The broker can't serve the call now. Try again later.


class AtCapacity(IsolateError):
    """No session came free in time, or the system has run out of something. The message names it."""


class BrokerUnavailable(IsolateError):
    """The broker doesn't answer, refuses this key, or has been closed."""
