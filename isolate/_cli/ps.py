"""`isolate ps`."""

from __future__ import annotations

import contextlib
import json
import sys
import time

import click
import msgspec
from rich.live import Live

from isolate._cli import terminal
from isolate._client.lowlevel import Client, connect
from isolate._spec import Episode
from isolate.errors import BrokerUnavailable, ConfigError

_COLUMNS = ("episode", "target", "state", "steps", "age", "memory", "pid", "node", "client")


@click.command()
@click.option("--broker", "--address", "address", metavar="ADDRESS", help="[default: ISOLATE_ADDRESS, or your own]")
@click.option("--key", metavar="FILE", help="[default: ISOLATE_KEY]")
@click.option("--ray", metavar="ADDRESS", help="List a Ray cluster's episodes instead.")
@click.option("--watch", is_flag=True, help="Refresh each second, until Ctrl-C.")
@terminal.json_option
def ps(address: str | None, key: str | None, ray: str | None, watch: bool, as_data: bool) -> None:
    """List the live episodes."""
    with _client(address, key, ray) as client, contextlib.ExitStack() as stack:
        out = terminal.console()
        live = stack.enter_context(Live(console=out)) if watch and out.is_terminal and not as_data else None
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        while True:
            try:
                episodes = client.episodes(memory=True)
            except BrokerUnavailable as error:
                if not watch:
                    raise
                print(error, file=sys.stderr)  # the broker may be restarting
                time.sleep(1)
                continue
            if as_data:
                print(json.dumps(msgspec.to_builtins(episodes), indent=None if watch else 2))
            elif live is not None:
                live.update(terminal.table(_COLUMNS, map(_row, episodes)))
            else:
                terminal.print_table(_COLUMNS, map(_row, episodes))
            if not watch:
                return
            out.file.flush()
            time.sleep(1)


def _client(address: str | None, key: str | None, ray: str | None) -> Client:
    if ray is None:
        return connect(address, key, timeout=3)
    if address is not None:
        raise ConfigError("Pass --broker or --ray, not both.")
    with terminal.needing("ray"):
        from isolate.ray import _borrow
    return _borrow(None, ray)


def _row(episode: Episode) -> tuple[object, ...]:
    minutes, seconds = divmod(int(episode.age), 60)
    age, memory = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", terminal.mebibytes(episode.memory)
    return (
        episode.episode_id,
        episode.target,
        episode.state,
        episode.steps,
        age,
        memory,
        episode.pid,
        episode.node[:16],
        episode.client,
    )
