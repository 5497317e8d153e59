"""`isolate serve` and `isolate keygen`."""

from __future__ import annotations

import asyncio
from typing import Any

import click

from isolate._files import keys, settings
from isolate._protocol import addresses
from isolate._system import run_folder


@click.command()
@click.option("--config", metavar="FILE", help="A TOML file of settings, which these flags override.")
@click.option(
    "--bind",
    multiple=True,
    metavar="ADDRESS",
    help="tcp://HOST:PORT or ipc://PATH.  [default: your own ipc address]",
)
@click.option("--state-dir", metavar="DIR", help="Keep journals here, so that episodes outlive a restart.")
@click.option("--allow", multiple=True, metavar="TARGET", help="What a TCP client may open, such as 'textarena:*'.")
@click.option("--allow-kwargs", multiple=True, metavar="NAME", help="Constructor arguments that it may pass.")
@click.option("--allow-get", multiple=True, metavar="PATH", help="What else it may get.")
@click.option("--allow-set", multiple=True, metavar="PATH", help="What else it may set.")
@click.option("--allow-call", multiple=True, metavar="PATH", help="What else it may call.")
@click.option("--allow-external", multiple=True, metavar="NAME", help="Functions that it may name in `external`.")
@click.option("--tools", multiple=True, metavar="MODULE:CLASS", help="A class that it may open, and call the tools of.")
@click.option("--sandbox", is_flag=True, help="Give each of its sessions a sandbox, which it can't weaken.")
@click.option("--keys", metavar="DIR", help="The folder from `isolate keygen`. TCP clients then need a key.")
@click.option("--insecure", is_flag=True, help="Listen past loopback with no keys.")
@click.option("--max-sessions", type=int, help=f"[default: {settings.MAX_SESSIONS}]")
@click.option("--max-sessions-per-client", type=int)
@click.option("--capacity-wait", type=float, metavar="SECONDS", help="How long an open waits for room.")
@click.option("--lease", type=float, metavar="SECONDS", help="How long a vanished client keeps its workers.")
@click.option("--step-timeout", type=float, metavar="SECONDS", help="The most that a TCP client may ask for.")
@click.option("--reset-timeout", type=float, metavar="SECONDS", help="Likewise.")
@click.option("--memory-limit", type=int, metavar="BYTES", help="Likewise.")
@click.option("--fsync", is_flag=True, help="Have each step on disk before it is answered.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve /metrics and /health here.")
@click.option("--record", is_flag=True, help="Also store what agents saw, in --state-dir.")
def serve(config: str | None, **flags: Any) -> None:
    """Run a broker for many clients, until SIGTERM."""
    from isolate._broker import service

    given = {name: flag for name, flag in flags.items() if flag is not False and flag != ()}
    chosen = settings.load(config, **given)
    if not chosen.bind:
        chosen = settings.load(config, **given, bind=[addresses.default_address()])
    folder = run_folder.RunFolder()
    try:
        asyncio.run(
            service.serve(chosen, folder.path, folder.sockets, lambda bound: print("Listening on", *bound, flush=True))
        )
    finally:
        folder.remove()


@click.command()
@click.argument("names", nargs=-1)
@click.option("--dir", "folder", default="keys", metavar="DIR", help="The broker's folder of keys.")
def keygen(names: tuple[str, ...], folder: str) -> None:
    """Make the broker's key if it is missing, and a key for each named client."""
    made = keys.generate(folder, list(names or ["client"]))
    print(f"For the broker:  isolate serve --bind tcp://0.0.0.0:5555 --keys {folder} --allow 'textarena:*'")
    for path in made:
        print(f"For one client, to be kept secret:  isolate.connect(address, key={str(path)!r})")
