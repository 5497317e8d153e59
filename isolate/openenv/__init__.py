"""The backend of an OpenEnv server: each session's environment gets a process of its own."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from isolate._client.lowlevel import BaseClient, Driver, Session, client_of, driver_of, wait
from isolate._spec import EnvLike, as_spec, for_a_model
from isolate._values.classes import name_of
from isolate.errors import SpecError
from isolate.openenv._native import NativeProxy
from isolate.openenv._proxy import Proxy
from isolate.openenv._textarena import TextArenaProxy

__all__ = ["isolated"]


def isolated(env: EnvLike, *, runtime: BaseClient | None = None, **options: Any) -> type[Proxy]:
    """Return a class to hand to OpenEnv's `create_app` in place of the environment's own.

    `env` is a class, a factory, a target or a `Spec`; `options` are fields of `Spec`, such as `reuse_worker`.
    The environment is built once here, so a broken one stops the server as it starts. The result has
    `action_cls` and `observation_cls`.
    """
    spec = for_a_model(dataclasses.replace(as_spec(env), **options))
    name = getattr(spec.target, "__name__", None)
    if isinstance(spec.target, type) and (path := name_of(spec.target)):
        spec = dataclasses.replace(spec, target=f"openenv:{path}")  # a name also crosses TCP
    fields = {"_spec": spec, "_runtime": runtime}
    # A worker that imports the module of an `app.py` comes through here too, and mustn't start a runtime.
    if "ISOLATE_WORKER" in os.environ:
        return type(name or "Proxy", (NativeProxy,), fields)
    with client_of(runtime).open(spec) as session:
        proxy: type[Proxy] = type("Proxy", (_format_of(session),), fields)
        proxy._learn(session)
    proxy.__name__ = name or proxy._name
    return proxy


def _format_of(session: Session) -> type[Proxy]:
    """Tell by the adapter's services, since a callable or an operator's name for a spec shows no family."""

    def offers(service: str) -> bool:
        return wait(session, Driver.probe, service)[0] == "callable"

    if offers("@task"):
        return NativeProxy
    if offers("@snapshot"):
        return TextArenaProxy
    if not offers("@describe"):
        raise SpecError(f"{driver_of(session).target} builds no OpenEnv, TextArena or Gymnasium environment.")
    from isolate.openenv._gym import GymProxy  # Gymnasium is another extra

    return GymProxy
