"""The asyncio client: the same names as `isolate`, with every call awaited."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isolate._client.awaited import Client, Runtime, Session, Snapshot, connect
from isolate._client.blocking import BaseClient
from isolate._objects.classes import isolated_class
from isolate._objects.rollouts import Rollouts
from isolate.aio import textarena

__all__ = ["Client", "Rollouts", "Runtime", "Session", "Snapshot", "connect", "isolated", "textarena"]


def isolated(cls: Callable[..., Any], *, runtime: BaseClient | None = None, **spec_fields: Any) -> Any:
    """Like `isolate.isolated`, but the constructor and every method are awaited, and nothing blocks the loop."""
    return isolated_class(cls, runtime, spec_fields, True)
