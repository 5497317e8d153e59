"""`isolate mcp`."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from typing import Any

import click

from isolate._cli import terminal
from isolate._client.lowlevel import Runtime
from isolate._files.settings import MAX_SESSIONS
from isolate._files.text import read_text
from isolate._objects.rollouts import Rollouts
from isolate._protocol.failures import describe
from isolate._spec import Spec
from isolate._values import classes
from isolate.errors import ConfigError, SpecError


@click.command()
@click.argument("target", metavar="MODULE:CLASS")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@click.option("--token-file", metavar="FILE", help="Holds the token for the trainer's routes.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name that it may be reached by.")
@click.option("--stdio", is_flag=True, help="Serve one episode on standard input and output.")
@click.option("--seed", type=terminal.SEED, help="For --stdio.  [default: derived from the row]")
@click.option("--row", multiple=True, callback=terminal.assignments, metavar="NAME=VALUE", help="For --stdio's reset.")
@terminal.kwarg_option
@terminal.spec_option
@click.option("--fault-reward", type=float, default=0.0, help="For an episode that a fault has ended.")
@click.option("--idle-seconds", type=float, default=1800.0, help="An episode with no call for so long is closed.")
@click.option("--max-sessions", type=click.IntRange(1, MAX_SESSIONS), default=1024, help="Past this it answers 503.")
@click.option("--state-dir", metavar="DIR", help="Keep the journals here.")
@click.option("--record", is_flag=True, help="Also store what agents saw, in --state-dir.")
def mcp(target: str, host: str, port: int, stdio: bool, **flags: Any) -> None:
    """Serve the methods of a class as MCP tools, with a process for each episode.

    It may also be a function that builds an object, or a game such as textarena:Wordle-v0.
    """
    with terminal.needing("mcp"):
        import uvicorn

        from isolate.mcp import app, is_loopback, serve_stdio

    token = None if flags["token_file"] is None else read_text(flags["token_file"]).strip()
    if token is None and not (stdio or is_loopback(host)):
        raise ConfigError(f"Anyone who can reach {host!r} could start episodes. Pass --token-file.")
    if not stdio and (flags["row"] or flags["seed"] is not None):
        raise ConfigError("--seed and --row are for --stdio. Over HTTP, each episode's POST has its own.")
    spec = Spec(_find(target), flags["kwargs"])
    options = {name: flags[name] for name in ("fault_reward", "idle_seconds")} | flags["options"]
    with Runtime(flags["state_dir"], flags["max_sessions"], capacity_wait=0, record=flags["record"]) as runtime:
        if stdio:
            seed = flags["row"].pop("seed", None) if flags["seed"] is None else flags["seed"]
            reward = asyncio.run(serve_stdio(Rollouts(spec, runtime=runtime, **options), seed, flags["row"]))
            print(f"The episode's reward is {reward:g}.", file=sys.stderr)
            return
        served = app(spec, token, hosts=flags["hosts"], runtime=runtime, **options)
        with _listen(host, port) as listener:
            shown = f"[{host}]" if ":" in host else host
            print(f"Listening on http://{shown}:{listener.getsockname()[1]}", flush=True)
            # An access log would hold each episode's URL, which is a secret.
            config = uvicorn.Config(served, log_level="warning", access_log=False, timeout_graceful_shutdown=10)
            uvicorn.Server(config).run([listener])


def _find(target: str) -> Any:
    if target.startswith("textarena:"):
        return target
    if not all(target.partition(":")):
        raise SpecError(f"{target!r} doesn't name a class: write it as package.module:Class.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # which may be the protocol's
            return classes.find(target, may_import=True)
    except Exception as error:
        raise SpecError(f"{target} can't be imported: {describe(error)}") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))  # with its protocol named, asyncio sends each answer at once
        listener.listen(2048)
    except OSError as error:
        raise ConfigError(f"Port {port} of {host!r} can't be listened on: {error.strerror}.") from None
    return listener
