"""A process for every RL-environment session.

The same seed and actions give the same episode, whatever else is running, and a fault costs one session.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from isolate._installation import check_installation as _check_installation
from isolate._spec import Episode, Sandbox, Spec, Step
from isolate.errors import (
    AtCapacity,
    BrokerUnavailable,
    ConfigError,
    EncodeError,
    EnvError,
    EpisodeExists,
    EpisodeOver,
    EpisodeTaken,
    IsolateError,
    JournalError,
    NotAllowed,
    NotReplayable,
    ProtocolError,
    ReplayDiverged,
    SeedError,
    SpecError,
    StepTimeout,
    UnknownEpisode,
    WorkerDied,
)

if TYPE_CHECKING:
    from isolate import aio as aio
    from isolate import gym as gym
    from isolate import mcp as mcp
    from isolate import openenv as openenv
    from isolate import pettingzoo as pettingzoo
    from isolate import plugins as plugins
    from isolate import ray as ray
    from isolate import sb3 as sb3
    from isolate import skyrl as skyrl
    from isolate import textarena as textarena
    from isolate import trl as trl
    from isolate._audit.audit import check
    from isolate._audit.report import Finding, Report
    from isolate._client.blocking import Client, Runtime, connect
    from isolate._client.session import Session, Snapshot
    from isolate._objects.classes import isolated, session_of
    from isolate._runs.episodes import read_run
    from isolate._shell import Shell

__version__ = "0.1.0"

__all__ = [
    "AtCapacity",
    "BrokerUnavailable",
    "Client",
    "ConfigError",
    "EncodeError",
    "EnvError",
    "Episode",
    "EpisodeExists",
    "EpisodeOver",
    "EpisodeTaken",
    "Finding",
    "IsolateError",
    "JournalError",
    "NotAllowed",
    "NotReplayable",
    "ProtocolError",
    "ReplayDiverged",
    "Report",
    "Runtime",
    "Sandbox",
    "SeedError",
    "Session",
    "Shell",
    "Snapshot",
    "Spec",
    "SpecError",
    "Step",
    "StepTimeout",
    "UnknownEpisode",
    "WorkerDied",
    "check",
    "connect",
    "isolated",
    "read_run",
    "session_of",
]

# Workers import this package too, maybe in a virtualenv with no ZeroMQ, and each integration needs its own
# library. So everything above the low layers is imported on first use.
_SUBMODULES = ("aio", "gym", "mcp", "openenv", "pettingzoo", "plugins", "ray", "sb3", "skyrl", "textarena", "trl")
_HOMES = {
    **dict.fromkeys(("Client", "Runtime", "connect"), "_client.blocking"),
    **dict.fromkeys(("Session", "Snapshot"), "_client.session"),
    **dict.fromkeys(("Finding", "Report"), "_audit.report"),
    **dict.fromkeys(("isolated", "session_of"), "_objects.classes"),
    "Shell": "_shell",
    "check": "_audit.audit",
    "read_run": "_runs.episodes",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES or (name in _HOMES and name != "Shell"):  # a worker may have that
            _check_installation()
        if name in _SUBMODULES:
            try:
                return importlib.import_module(f"isolate.{name}")
            except ModuleNotFoundError as error:
                error.add_note(f"Install the extra, from isolate's folder: pip install '.[{name}]'")
                raise
        if name in _HOMES:
            return globals().setdefault(name, getattr(importlib.import_module(f"isolate.{_HOMES[name]}"), name))
        raise AttributeError(f"module 'isolate' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
