"""`isolate mcp`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import click

from isolate._cli import terminal
from isolate._client.lowlevel import Runtime
from isolate._files.settings import MAX_SESSIONS
from isolate._files.text import read_text
from isolate._protocol.addresses import state_home
from isolate._protocol.failures import describe
from isolate._spec import Implied, Sandbox, Spec
from isolate._values import classes
from isolate.errors import ConfigError, SpecError


@click.command()
@click.argument("target", metavar="MODULE:CLASS")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@click.option("--token-file", metavar="FILE", help="Holds the token for the trainer's routes.  [default: a new one]")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name that it may be reached by.")
@click.option("--stdio", is_flag=True, help="Serve one episode on standard input and output.")
@click.option("--seed", type=terminal.SEED, help="For --stdio.  [default: drawn]")
@click.option("--row", multiple=True, callback=terminal.assignments, metavar="NAME=VALUE", help="For --stdio's reset.")
@terminal.kwarg_option
@terminal.spec_option
@click.option("--fault-reward", type=float, help="For an episode that a fault has ended.  [default: none]")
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

        from isolate.mcp import McpRollouts, app, serve_stdio

    token = None if flags["token_file"] is None else read_text(flags["token_file"]).strip()
    if not stdio and (flags["row"] or flags["seed"] is not None):
        raise ConfigError("--seed and --row are for --stdio. Over HTTP, each episode's POST has its own.")
    spec = Spec(_find(target), flags["kwargs"])
    options = {name: flags[name] for name in ("fault_reward", "idle_seconds")} | flags["options"]
    if token is not None and options.get("sandbox") is not False and not target.startswith("textarena:"):
        options["sandbox"] = (Sandbox if options.get("sandbox") else Implied)(hidden=flags["token_file"])
    with Runtime(flags["state_dir"], flags["max_sessions"], capacity_wait=0, record=flags["record"]) as runtime:
        if stdio:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # the SDK's thread that reads the input can't be cancelled
            seed = flags["row"].pop("seed", None) if flags["seed"] is None else flags["seed"]
            reward = asyncio.run(serve_stdio(McpRollouts(spec, runtime=runtime, **options), seed, flags["row"]))
            print(
                "The episode has no reward." if reward is None else f"The episode's reward is {reward:g}.",
                file=sys.stderr,
            )
            return
        served = app(spec, token, hosts=flags["hosts"], runtime=runtime, **options)
        signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # uvicorn passes it on as it ends
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # which it isn't under nohup
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        own_file = _written(served.state.token) if token is None else contextlib.nullcontext()
        with _listen(host, port) as listener, own_file as token_file:
            shown = f"[{host}]" if ":" in host else host
            print(f"Listening on http://{shown}:{listener.getsockname()[1]}", flush=True)
            if token_file is not None:
                print(f"The token for the trainer's routes is in {token_file}", flush=True)
            # An access log would hold each episode's URL, which is a secret.
            config = uvicorn.Config(served, log_level="warning", access_log=False, timeout_graceful_shutdown=10)
            uvicorn.Server(config).run([listener])


@contextlib.contextmanager
def _written(token: str) -> Iterator[str]:
    """The file is in a folder that no sandbox shows."""
    os.makedirs(folder := state_home() / "tokens", 0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix="mcp-") as file:
        print(token, file=file, flush=True)
        yield file.name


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
