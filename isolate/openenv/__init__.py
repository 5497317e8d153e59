"""The backend of an OpenEnv server: each session's environment gets a process of its own."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from isolate._client.shell import ClientView
from isolate._spec import EnvLike, as_spec
from isolate._wire.classes import name_of
from isolate.openenv._native import NativeProxy
from isolate.openenv._proxy import Proxy
from isolate.openenv._textarena import TextArenaProxy

__all__ = ["isolated"]


def isolated(env: EnvLike, *, runtime: ClientView | None = None, **options: Any) -> type[Proxy]:
    """Return a class to hand to OpenEnv's `create_app` in place of the environment's own.

    `env` is a class, a factory, a target or a `Spec`; `options` are fields of `Spec`, such as `reuse_worker`.
    The environment is built once here, so a broken one stops the server as it starts. The result has
    `action_cls` and `observation_cls`.
    """
    spec = dataclasses.replace(as_spec(env), **options)
    name = getattr(spec.target, "__name__", None)
    if isinstance(spec.target, type) and (path := name_of(spec.target)):
        spec = dataclasses.replace(spec, target=f"openenv:{path}")  # a name also crosses TCP
    family = spec.target.partition(":")[0] if isinstance(spec.target, str) else ""
    base: type[Proxy] = TextArenaProxy if family == "textarena" else NativeProxy
    if family == "gym":
        from isolate.openenv._gym import GymProxy  # Gymnasium is another extra

        base = GymProxy
    proxy: type[Proxy] = type(name or base.__name__, (base,), {"_spec": spec, "_runtime": runtime})
    # A worker that imports the module of an `app.py` comes through here too, and mustn't start a runtime.
    if "ISOLATE_WORKER" not in os.environ:
        with proxy._open_blocking() as session:
            proxy._learn(session)
        proxy.__name__ = name or proxy._name
    return proxy
