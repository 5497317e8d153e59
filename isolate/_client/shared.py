"""The runtime that the faces share when they are given none."""

from __future__ import annotations

import os

from isolate._client.hub import EmbeddedHub, Hub
from isolate._client.shell import ClientView
from isolate._files.settings import Settings
from isolate.errors import ConfigError

_by_process: dict[int, Hub] = {}


def hub_of(runtime: ClientView | None) -> Hub:
    """Return the hub of any client, blocking or asyncio. The shared one starts at its first call."""
    if runtime is None:
        return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), EmbeddedHub(Settings()))
    if not isinstance(runtime, ClientView):
        raise ConfigError(f"runtime must come from isolate.Runtime or isolate.connect, not be {runtime!r}.")
    return runtime._hub
