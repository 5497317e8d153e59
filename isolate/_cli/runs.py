"""`isolate ls`, `isolate show` and `isolate export`."""

from __future__ import annotations

import collections
import fnmatch
import gc
import itertools
import json
import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
from msgspec.structs import asdict

from isolate._cli import terminal
from isolate._cli.story import Story, short
from isolate._protocol.failures import printable
from isolate._runs import export as exporting
from isolate._runs.episodes import OUTCOMES, Run, StoredEpisode

_COLUMNS = ("episode", "target", "seed", "started", "steps", "reward", "outcome", "tags")
_WIDEST = 48  # a longer cell doesn't widen its column


def _filters(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--tag", "tags", multiple=True, callback=terminal.pairs, metavar="NAME=VALUE", help="Only these."),
        click.option("--target", metavar="PATTERN", help="Only these, such as 'textarena:*'."),
        click.option("--outcome", type=click.Choice(OUTCOMES), multiple=True, help="Only these."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("folder", metavar="DIR")
@_filters
@terminal.json_option
def ls(folder: str, as_data: bool, **filters: Any) -> None:
    """List the episodes of a state folder, oldest first, and sum them up."""
    gc.disable()  # every episode is kept to the end, so collecting would find nothing
    with terminal.progress("Reading") as show:
        episodes = sorted(_chosen(Run(folder, _report), show, **filters), key=lambda episode: episode.started)
    if as_data:
        print("[", ",\n".join(json.dumps(exporting.summary_of(episode)) for episode in episodes), "]", sep="\n")
        return
    rows = [_COLUMNS, *map(_row, episodes)]
    layout = "  ".join(f"{{:{min(_WIDEST, max(map(len, column)))}}}" for column in zip(*rows, strict=True))
    sys.stdout.writelines(f"{layout.format(*row).rstrip()}\n" for row in rows)
    print(f"\n{printable(_summary(episodes))}")


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("episode_id")
def show(folder: str, episode_id: str) -> None:
    """Print one episode: each action, and what was new to the agent after it."""
    logging.getLogger("isolate").setLevel(logging.ERROR)  # its note is printed below
    with terminal.progress("Looking for it"):
        episode = Run(folder, _report).find(episode_id)
    facts = dict(zip(_COLUMNS, _row(episode), strict=True)) | {"parent": terminal.one_line(episode.parent or "")}
    print("\n".join(f"{name}: {text}" for name, text in facts.items() if text not in ("", "-")))
    story, steps = Story(), itertools.count(1)
    for index, turn in enumerate(episode.transcript()):
        name = "failed" if turn.error or not index else f"step {next(steps)}"
        story.tell(f"{name}: action={short.repr(turn.action)}" if index else "reset", asdict(turn))
    if episode.note:
        print(f"\n{printable(episode.note)}")
    for crash in episode.crashes:
        print(printable(f"\nIts worker {crash.cause}. To reproduce it: {crash.command}"))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", required=True, metavar="FILE", help="Ending in .jsonl or .parquet.")
@_filters
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
def export(folder: str, out: str, force: bool, **filters: Any) -> None:
    """Write a row for each episode, with its transcript, for pandas or Hugging Face datasets."""
    logging.getLogger("isolate").setLevel(logging.ERROR)  # each row has its own note
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that the draft is removed
    notes: collections.Counter[str] = collections.Counter()

    def noted(episodes: Iterable[StoredEpisode]) -> Iterator[StoredEpisode]:
        for episode in episodes:
            yield episode
            notes.update([episode.note[:300]] if episode.note and len(notes) < 10 else [])

    with terminal.needing("parquet"), terminal.progress("Exporting") as show:
        rows = exporting.export(noted(_chosen(Run(folder, _report).in_order(), show, **filters)), out, overwrite=force)
    for note, count in notes.items():
        _report(f"For {count} of the episodes: {note}")
    print(printable(f"Wrote {rows} episodes to {out}."))


def _chosen(
    episodes: Iterable[StoredEpisode],
    show: Callable[[str], None],
    outcome: tuple[str, ...],
    target: str | None,
    tags: dict[str, str],
) -> Iterator[StoredEpisode]:
    shown_at = 0.0
    for count, episode in enumerate(episodes):
        if (now := time.monotonic()) > shown_at + 0.2:
            show(f"{count:,} episodes read")
            shown_at = now
        if outcome and episode.outcome not in outcome and not (episode.crashes and "crashed" in outcome):
            continue
        if target and not (target == episode.target or fnmatch.fnmatchcase(episode.target, target)):
            continue
        if all(name in episode.tags and _is_spelled(episode.tags[name], text) for name, text in tags.items()):
            yield episode


def _is_spelled(tag: Any, text: str) -> bool:
    value = text if isinstance(tag, str) else terminal.literal(text)
    return bool(tag == value) and isinstance(tag, bool) == isinstance(value, bool)


def _row(episode: StoredEpisode) -> tuple[str, ...]:
    tags = " ".join(f"{name}={value}" for name, value in episode.tags.items()) if episode.tags else ""
    return (
        terminal.one_line(episode.episode_id),
        terminal.one_line(episode.target),
        "-" if episode.seed is None else str(episode.seed),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(episode.started)),
        str(episode.steps),
        "-" if episode.reward is None else f"{episode.reward:g}",
        episode.outcome,
        tags and terminal.one_line(tags),
    )


def _summary(episodes: list[StoredEpisode]) -> str:
    outcomes = collections.Counter(episode.outcome for episode in episodes)
    lines = [f"{len(episodes):,} episodes: {', '.join(f'{outcomes[name]:,} {name}' for name in OUTCOMES)}."]  # type: ignore[index]
    if rewards := [each.reward for each in episodes if each.reward is not None and math.isfinite(each.reward)]:
        lines.append(f"Reward: mean {_mean(rewards)}, lowest {min(rewards):g}, highest {max(rewards):g}.")
        if part := len(rewards) // 4:
            lines[-1] += (
                f" The first quarter's mean is {_mean(rewards[:part])}, and the last's {_mean(rewards[-part:])}."
            )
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


def _mean(numbers: list[float]) -> str:
    return f"{sum(number / len(numbers) for number in numbers):.4g}"  # their own sum may overflow


def _report(problem: str) -> None:
    print(f"isolate: {printable(problem)}", file=sys.stderr)
