"""`isolate ls`."""

from __future__ import annotations

import collections
import gc
import json
import sys
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import click

from isolate._cli import runs, terminal
from isolate._protocol.failures import printable
from isolate._runs import summary
from isolate._runs.episodes import Run
from isolate._runs.export import Row, summary_of
from isolate._runs.listing import StoredEpisode

_OF_EPISODES = ("episode", "target", "seed", "started", "steps", "reward", "outcome", "crashes")
_OF_GROUPS = ("episodes", "reward", "spread", "crashes")
_WIDEST = 48  # a longer cell doesn't widen its column
_LONG = 40  # rows, past which a summary at the end would be all that a terminal shows


@click.command()
@click.argument("folder", metavar="DIR")
@runs.filters
@terminal.json_option
@click.option("--by", multiple=True, metavar="TAG", help="A row for each value of this tag, or of these together.")
@click.option("--max-spread", type=float, metavar="R", help="With --by: only groups whose rewards differ by no more.")
@click.option("--sort", metavar="FIELD", help="A column's name. With a leading minus, as in -reward, highest first.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Print only the first N rows.")
def ls(
    folder: str,
    as_data: bool,
    by: tuple[str, ...],
    max_spread: float | None,
    sort: str | None,
    limit: int | None,
    **filters: Any,
) -> None:
    """List the episodes of a state folder, oldest first, and sum them up."""
    fields, field = ("value", *_OF_GROUPS, *by) if by else _OF_EPISODES, sort and sort.removeprefix("-")
    if sort is not None and field not in fields:
        raise click.BadParameter(f"it is one of {', '.join(fields)}.", param_hint="--sort")
    if not by and max_spread is not None:
        raise click.UsageError("--max-spread chooses among groups, so it needs --by.")
    gc.disable()  # every episode is kept to the end, so collecting would find nothing
    with terminal.progress("Reading") as show:
        episodes = sorted(runs.chosen(Run(folder, runs.report), show, **filters), key=lambda episode: episode.started)
    if field == "reward" and filters["player"] is None and any(each.is_of_several for each in episodes):
        raise click.UsageError(runs.WHOSE)
    rows: list[Any] = _groups(episodes, by, max_spread) if by else episodes
    shown = (rows if sort is None else _sorted(rows, sort))[:limit]
    if as_data:
        print("[", ",\n".join(json.dumps(row if by else summary_of(row)) for row in shown), "]", sep="\n")
        return
    said = _summary(episodes) + f"\nThese are {len(shown):,} of {len(rows):,} rows." * (len(shown) < len(rows))
    if leads := sys.stdout.isatty() and len(shown) > _LONG:
        print(f"{printable(said)}\n")
    if by:
        names = ("player",) * any("player" in row for row in shown) + _OF_GROUPS
        values = ([*map(row["tags"].get, by), *map(row.get, names)] for row in shown)
        _print_rows([[*map(terminal.one_line, by), *names], *(list(map(_cell, each)) for each in values)])
    else:
        _print_rows([runs.COLUMNS, *map(runs.cells_of, shown)])
    if not leads:
        print(f"\n{printable(said)}")


def _groups(episodes: list[StoredEpisode], by: Sequence[str], max_spread: float | None) -> list[Row]:
    """A group is within `max_spread` only if it is for each seat."""
    runs.check_tags(episodes, by, "--by")
    rows: list[Row] = []
    for group in summary.grouped(episodes, by):
        tags, own = {tag: group[0].tags.get(tag) for tag in by}, summary.rows_of(group)
        if max_spread is None or all(row["spread"] is not None and row["spread"] <= max_spread for row in own):
            value = list(tags.values()) if len(tags) > 1 else tags[by[0]]
            rows += ({"value": value, "tags": tags, **row} for row in own)
    return rows


def _sorted(rows: list[Any], sort: str) -> list[Any]:
    """Rows with no such value come last, either way."""
    field = sort.removeprefix("-")

    def key(row: Any) -> tuple[int, Any] | None:
        if isinstance(row, dict):
            value = row[field] if field in ("value", *_OF_GROUPS) else row["tags"][field]
        else:
            value = len(row.crashes) if field == "crashes" else getattr(row, field.replace("episode", "episode_id"))
        if value is None or value != value:
            return None
        return (0, value) if isinstance(value, int | float) else (1, str(value))

    keyed = [(key(row), row) for row in rows]
    known = sorted((pair for pair in keyed if pair[0]), key=itemgetter(0), reverse=field != sort)
    return [row for _, row in known] + [row for value, row in keyed if not value]


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else terminal.one_line(str(value))


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    layout = "  ".join(f"{{:{min(_WIDEST, max(map(len, column)))}}}" for column in zip(*rows, strict=True))
    sys.stdout.writelines(f"{layout.format(*row).rstrip()}\n" for row in rows)


def _summary(episodes: list[StoredEpisode]) -> str:
    lines = list(map(terminal.one_line, summary.lines(episodes)))
    causes: dict[str, list[str]] = collections.defaultdict(list)
    for episode in episodes:
        for crash in episode.crashes:
            causes[f"a worker of {terminal.one_line(episode.target)} {crash.cause}"].append(crash.command)
    for cause, commands in sorted(causes.items(), key=lambda item: -len(item[1])):
        lines.append(f"Crashes ({len(commands):,}): {cause}. To reproduce one:\n  {commands[0]}")
    return "\n".join(lines)
