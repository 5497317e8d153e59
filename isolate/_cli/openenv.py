"""`isolate openenv`."""

from __future__ import annotations

import os
from typing import Any

import click

from isolate._cli import terminal
from isolate._client.lowlevel import Client, Runtime, connect
from isolate._files.settings import MAX_SESSIONS, integer_variable
from isolate._spec import STEP_TIMEOUT, Spec
from isolate._values import classes
from isolate.errors import ConfigError, SpecError

_KW = "TEXTARENA_KW_"


@click.command()
@click.argument("target", required=False)
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@click.option(
    "--max-sessions",
    type=click.IntRange(1, MAX_SESSIONS - 64),
    help="[default: MAX_CONCURRENT_ENVS, or 1024]",
)
@terminal.kwarg_option
@click.option("--step-timeout", type=float, default=STEP_TIMEOUT, metavar="SECONDS")
@click.option("--memory-limit", type=int, metavar="BYTES", help="For each session.")
@click.option("--prebuild", is_flag=True, default=None, help="Construct once, and fork from that.")
@click.option("--reuse-worker", is_flag=True, help="Keep a session's environment across resets.")
@click.option("--name", help="The environment's name in the task routes.")
@click.option("--action-class", metavar="MODULE:CLASS", help="If it can't be found from annotations.")
@click.option("--observation-class", metavar="MODULE:CLASS", help="Likewise.")
@click.option("--state-class", metavar="MODULE:CLASS", help="For /schema and /state.")
@click.option("--state-dir", metavar="DIR", help="Keep the journals here.")
@click.option("--broker", metavar="ADDRESS", help="Use this running broker.")
@click.option("--key", metavar="FILE", help="The key for --broker.")
@click.option("--ray", metavar="ADDRESS", help="Use this Ray cluster.")
@click.option("--renew", is_flag=True, default=None, help="Keep each worker, and give each episode a new environment.")
def openenv(target: str | None, host: str, port: int, kwargs: dict[str, Any], **flags: Any) -> None:
    """Serve TARGET as an OpenEnv server, with a worker for each session.

    With no TARGET, it is the TextArena game that TEXTARENA_ENV_ID names.
    """
    with terminal.needing("openenv"):
        import uvicorn
        from openenv.core.env_server.http_server import create_app

        from isolate.openenv import isolated

    if target in (None, "textarena:"):
        if not (game := os.environ.get("TEXTARENA_ENV_ID", "").strip()):
            raise ConfigError("Name a target, such as textarena:Wordle-v0, or set TEXTARENA_ENV_ID.")
        target = f"textarena:{game}"
    assert target is not None
    if target.startswith("textarena:"):
        settings = {name[len(_KW) :].lower(): text for name, text in os.environ.items() if name.startswith(_KW)}
        kwargs = {name: terminal.literal(text) for name, text in settings.items()} | kwargs
    options = {name: flags[name] for name in ("step_timeout", "memory_limit", "prebuild", "reuse_worker", "renew")}
    spec, capacity = (
        Spec(target, kwargs, **options),
        flags["max_sessions"] or integer_variable("MAX_CONCURRENT_ENVS"),
    )
    with _client(flags) as client:
        with terminal.progress(f"Starting {target}"):
            proxy = isolated(spec, runtime=client)
        action, observation = (_model(flags, kind, getattr(proxy, f"{kind}_cls")) for kind in ("action", "observation"))
        state = {"state_cls": _model(flags, "state", None)} if flags["state_class"] else {}
        app = create_app(proxy, action, observation, flags["name"], max_concurrent_envs=capacity or 1024, **state)
        # A client whose model is thinking may not answer a ping for a long while.
        uvicorn.run(app, host=host, port=port, ws_ping_timeout=3600, timeout_graceful_shutdown=10, access_log=False)


def _client(flags: dict[str, Any]) -> Client:
    if flags["broker"] and (flags["ray"] or flags["state_dir"]):
        raise ConfigError("--broker goes with neither --ray nor --state-dir: that broker has its own settings.")
    if flags["broker"]:
        return connect(flags["broker"], flags["key"])
    if flags["ray"]:
        with terminal.needing("ray"):
            import isolate.ray
        return isolate.ray.Runtime(flags["state_dir"], address=flags["ray"])
    return Runtime(flags["state_dir"])


def _model(flags: dict[str, Any], kind: str, found: object) -> Any:
    if name := flags[f"{kind}_class"]:
        try:
            return classes.find(name, may_import=True)
        except (ImportError, AttributeError, ValueError) as error:
            raise SpecError(f"--{kind}-class {name} can't be imported: {error}.") from None
    if found is None or (kind == "action" and found.__module__ == "openenv.core.env_server.types"):
        raise SpecError(f"The environment's {kind} class can't be found. Annotate step(), or pass --{kind}-class.")
    return found
