"""`isolate ls`."""

from __future__ import annotations

import collections
import gc
import json
import math
import sys
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import click

from isolate._cli import runs, terminal
from isolate._protocol.failures import printable
from isolate._runs.episodes import OUTCOMES, Run, StoredEpisode
from isolate._runs.export import Row, summary_of

_OF_EPISODES = ("episode", "target", "seed", "started", "steps", "reward", "outcome", "crashes")
_OF_GROUPS = ("value", "episodes", "reward", "spread", "crashes")
_WIDEST = 48  # a longer cell doesn't widen its column
_LONG = 40  # rows, past which a summary at the end would be all that a terminal shows


@click.command()
@click.argument("folder", metavar="DIR")
@runs.filters
@terminal.json_option
@click.option("--by", metavar="TAG", help="A row for each value of this tag.")
@click.option("--max-spread", type=float, metavar="R", help="With --by: only groups whose rewards differ by no more.")
@click.option("--sort", metavar="FIELD", help="A column's name. With a leading minus, as in -reward, highest first.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Print only the first N rows.")
def ls(
    folder: str,
    as_data: bool,
    by: str | None,
    max_spread: float | None,
    sort: str | None,
    limit: int | None,
    **filters: Any,
) -> None:
    """List the episodes of a state folder, oldest first, and sum them up."""
    fields = _OF_EPISODES if by is None else (*_OF_GROUPS, by)
    if sort is not None and sort.removeprefix("-") not in fields:
        raise click.BadParameter(f"it is one of {', '.join(fields)}.", param_hint="--sort")
    if by is None and max_spread is not None:
        raise click.UsageError("--max-spread chooses among groups, so it needs --by.")
    gc.disable()  # every episode is kept to the end, so collecting would find nothing
    with terminal.progress("Reading") as show:
        episodes = sorted(runs.chosen(Run(folder, runs.report), show, **filters), key=lambda episode: episode.started)
    rows: list[Any] = episodes if by is None else _groups(episodes, by, max_spread)
    shown = (rows if sort is None else _sorted(rows, sort))[:limit]
    if as_data:
        print("[", ",\n".join(json.dumps(row if by else summary_of(row)) for row in shown), "]", sep="\n")
        return
    summary = _summary(episodes) + f"\nThese are {len(shown):,} of {len(rows):,} rows." * (len(shown) < len(rows))
    if leads := sys.stdout.isatty() and len(shown) > _LONG:
        print(f"{printable(summary)}\n")
    if by is None:
        _print_rows([runs.COLUMNS, *map(runs.cells_of, shown)])
    else:
        _print_rows(
            [(terminal.one_line(by), *_OF_GROUPS[1:]), *([_cell(row[name]) for name in _OF_GROUPS] for row in shown)]
        )
    if not leads:
        print(f"\n{printable(summary)}")


def _groups(episodes: list[StoredEpisode], tag: str, max_spread: float | None) -> list[Row]:
    """A group's spread is its highest reward less its lowest. At 0 it teaches GRPO nothing."""
    groups: dict[str, list[StoredEpisode]] = {}
    for episode in episodes:
        groups.setdefault(json.dumps(episode.tags.get(tag), sort_keys=True), []).append(episode)
    if list(groups) == ["null"]:
        known = ", ".join(sorted({name for episode in episodes for name in episode.tags})) or "none"
        raise click.BadParameter(printable(f"no episode has the tag {tag!r}. Their tags: {known}."), param_hint="--by")
    rows: list[Row] = [
        {
            "value": group[0].tags.get(tag),
            "episodes": len(group),
            "reward": _mean(rewards) if (rewards := _rewards(group)) else None,
            "spread": min(max(rewards) - min(rewards), sys.float_info.max) if rewards else None,
            "crashes": sum(len(episode.crashes) for episode in group),
        }
        for group in groups.values()
    ]
    return [row for row in rows if max_spread is None or (row["spread"] is not None and row["spread"] <= max_spread)]


def _sorted(rows: list[Any], sort: str) -> list[Any]:
    """Rows with no such value come last, either way."""
    field = sort.removeprefix("-")

    def key(row: Any) -> tuple[int, Any] | None:
        if isinstance(row, dict):
            value = row.get(field, row["value"])
        else:
            value = len(row.crashes) if field == "crashes" else getattr(row, field.replace("episode", "episode_id"))
        if value is None or value != value:
            return None
        return (0, value) if isinstance(value, int | float) else (1, str(value))

    keyed = [(key(row), row) for row in rows]
    known = sorted((pair for pair in keyed if pair[0]), key=itemgetter(0), reverse=field != sort)
    return [row for _, row in known] + [row for value, row in keyed if not value]


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else terminal.one_line(str(value))


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    layout = "  ".join(f"{{:{min(_WIDEST, max(map(len, column)))}}}" for column in zip(*rows, strict=True))
    sys.stdout.writelines(f"{layout.format(*row).rstrip()}\n" for row in rows)


def _rewards(episodes: list[StoredEpisode]) -> list[float]:
    return [each.reward for each in episodes if each.reward is not None and math.isfinite(each.reward)]


def _mean(numbers: list[float]) -> float:
    return math.fsum(number / len(numbers) for number in numbers)  # their own sum may overflow


def _summary(episodes: list[StoredEpisode]) -> str:
    outcomes = collections.Counter(episode.outcome for episode in episodes)
    lines = [f"{len(episodes):,} episodes: {', '.join(f'{outcomes[name]:,} {name}' for name in OUTCOMES)}."]  # type: ignore[index]
    if rewards := _rewards(episodes):
        lines.append(f"Reward: mean {_mean(rewards):.4g}, lowest {min(rewards):g}, highest {max(rewards):g}.")
        if part := len(rewards) // 4:
            first, last = _mean(rewards[:part]), _mean(rewards[-part:])
            lines[-1] += f" The first quarter's mean is {first:.4g}, and the last's {last:.4g}."
    if odd := sum(each.reward is not None for each in episodes) - len(rewards):
        lines.append(f"Reward: {odd:,} episodes are left out, as theirs isn't a finite number.")
    elif episodes and not rewards:
        lines.append("Reward: not recorded. That takes record=True or --record, and an object needs a get_reward.")
    raised: dict[tuple[str, str], list[str]] = {}
    for episode in episodes:
        for error in episode.errors:
            raised.setdefault((episode.target, error), []).append(episode.episode_id)
    for (target, error), ids in sorted(raised.items(), key=lambda item: -len(item[1])):
        lines.append(terminal.one_line(f"Errors ({len(ids):,}): {target} raised {error}, as in the episode {ids[0]}"))
    causes: dict[str, list[str]] = {}
    for episode in episodes:
        for crash in episode.crashes:
            causes.setdefault(f"a worker of {terminal.one_line(episode.target)} {crash.cause}", []).append(
                crash.command
            )
    for cause, commands in sorted(causes.items(), key=lambda item: -len(item[1])):
        lines.append(f"Crashes ({len(commands):,}): {cause}. To reproduce one:\n  {commands[0]}")
    return "\n".join(lines)
