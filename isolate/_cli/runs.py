"""`isolate show`, `export` and `view`, and the filters and columns that `ls` shares with them."""

from __future__ import annotations

import collections
import fnmatch
import gc
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
from msgspec.structs import asdict

from isolate._cli import terminal
from isolate._cli.terminal import Story, as_call, short
from isolate._protocol.failures import printable
from isolate._runs import export as exporting
from isolate._runs import seats
from isolate._runs.episodes import OUTCOMES, Run
from isolate._runs.export import written_whole
from isolate._runs.listing import Branch, StoredEpisode
from isolate._runs.transcript import REWARD_METHOD
from isolate._values.plain import as_json

COLUMNS = ("episode", "target", "seed", "started", "steps", "reward", "outcome", "tags")

WHOSE = "The run has games of several players, whose rewards can't be compared across seats. Choose one with --player."

replay_option = click.option("--replay", is_flag=True, help="Play what wasn't recorded again, with no sandbox.")
_arguments_option = click.option("--arguments", is_flag=True, help="Add the constructor's, which may hold keys.")


def filters(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--player", metavar="N", help="Take this seat's reward, in a game of several."),
        click.option("--error", metavar="PATTERN", help="Only those in which a call raised this, or with '*' any."),
        click.option("--max-reward", type=float, metavar="R", help="Only these."),
        click.option("--min-reward", type=float, metavar="R", help="Only these."),
        click.option("--tag", "tags", multiple=True, callback=terminal.pairs, metavar="NAME=VALUE", help="Only these."),
        click.option("--target", metavar="PATTERN", help="Only these, such as 'textarena:*'."),
        click.option("--outcome", type=click.Choice(OUTCOMES), multiple=True, help="Only these."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("episode_id")
@_arguments_option
@replay_option
def show(folder: str, episode_id: str, arguments: bool, replay: bool) -> None:
    """Print one episode: each action, and what was new to the agent after it. The start of its id will do."""
    logging.getLogger("isolate").setLevel(logging.ERROR)  # the episode's note is printed below
    with terminal.progress("Looking for it"):
        episode = Run(folder, report, replay=replay).find(episode_id)
    facts = dict(zip(COLUMNS, cells_of(episode), strict=True)) | {"parent": terminal.one_line(episode.parent or "")}
    facts["task"] = _named(episode.task)
    facts["journal"] = terminal.one_line(episode.journal)
    facts["arguments"] = _named(episode.arguments()) if arguments else ""
    print("\n".join(f"{name}: {text}" for name, text in facts.items() if text not in ("", "-")))
    story, steps, branches = Story(), 0, collections.deque(episode.branches)
    for index, turn in enumerate(episode.transcript()):
        while index and branches and branches[0].step <= steps:
            _print_branch(branches.popleft())
        is_call = episode.playback.is_object and turn.action is not None
        counts = index and not turn.error and not (is_call and turn.action["method"] == REWARD_METHOD)
        name = f"step {(steps := steps + 1)}" if counts else "failed" if turn.error else "end"
        asked = as_call(**turn.action) if is_call else f"action={short.repr(turn.action)}"
        who = (
            f", player {turn.player}"
            if turn.player is not None and (episode.is_of_several or not episode.recorded)
            else ""
        )
        story.tell(f"{name}{who}: {asked}" if index else "reset", asdict(turn))
    for branch in branches:
        _print_branch(branch)
    if episode.note:
        print(f"\n{printable(episode.note)}")
    for crash in episode.crashes:
        print(printable(f"\nIts worker {crash.cause}. To reproduce it: {crash.command}"))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", required=True, metavar="FILE", help="Ending in .jsonl or .parquet.")
@filters
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@click.option("--messages", is_flag=True, help="Add each player's chat, with its tools and their calls.")
@_arguments_option
@replay_option
def export(
    folder: str, out: str, force: bool, messages: bool, arguments: bool, replay: bool, **conditions: Any
) -> None:
    """Write a row for each episode, with its transcript, for pandas or Hugging Face datasets."""
    logging.getLogger("isolate").setLevel(logging.ERROR)  # each row has its own note
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that the draft is removed
    notes: collections.Counter[str] = collections.Counter()

    def noted(episodes: Iterable[StoredEpisode]) -> Iterator[StoredEpisode]:
        for episode in episodes:
            yield episode
            notes.update([episode.note[:300]] if episode.note and len(notes) < 10 else [])

    with terminal.needing("parquet"), terminal.progress("Exporting") as show:
        rows = exporting.export(
            noted(chosen(Run(folder, report, replay=replay).in_order(), show, **conditions)),
            out,
            report,
            overwrite=force,
            messages=messages,
            arguments=arguments,
            player=conditions["player"],
        )
    for note, count in notes.items():
        report(f"For {count} of the episodes: {note}")
    print(printable(f"Wrote {rows} episodes to {out}."))


def chosen(
    episodes: Iterable[StoredEpisode],
    show: Callable[[str], None],
    outcome: tuple[str, ...],
    target: str | None,
    tags: dict[str, str],
    min_reward: float | None,
    max_reward: float | None,
    error: str | None,
    player: str | None,
) -> Iterator[StoredEpisode]:
    """With a `player`, a game of several has that seat's reward for its own."""
    shown_at, known, unrecorded, has_solo = 0.0, set[str](), 0, False
    for count, episode in enumerate(episodes):
        if (now := time.monotonic()) > shown_at + 0.2:
            show(f"{count:,} episodes read")
            shown_at = now
        if outcome and episode.outcome not in outcome and not (episode.crashes and "crashed" in outcome):
            continue
        if target and not (target == episode.target or fnmatch.fnmatchcase(episode.target, target)):
            continue
        if not all(name in episode.tags and _is_spelled(episode.tags[name], text) for name, text in tags.items()):
            continue
        if episode.is_of_several and player is not None:
            known.update(rewards := {str(seat): each for seat, each in (episode.rewards or {}).items()})
            episode.reward, episode.rewards = rewards.get(player), episode.rewards if player in rewards else None
        elif player is not None and episode.recorded:
            has_solo = True
            continue
        elif episode.is_of_several and (min_reward, max_reward) != (None, None):
            raise click.UsageError(WHOSE)
        reward = math.nan if episode.reward is None else episode.reward
        if not ((min_reward is None or reward >= min_reward) and (max_reward is None or reward <= max_reward)):
            unrecorded += episode.began and not episode.recorded
            continue
        if error is None or fnmatch.filter(episode.errors, error):
            yield episode
    if unrecorded:
        report(f"{unrecorded:,} episodes are left out, since only a recorded run can be chosen from by reward.")
    if (known or has_solo) and player not in known:
        players = ", ".join(sorted(known, key=seats.order)) or "none"
        said = f"no game of several has the player {player!r}. Their players: {players}."
        raise click.BadParameter(printable(said), param_hint="--player")


def check_tags(episodes: list[StoredEpisode], names: Iterable[str], flag: str) -> None:
    known = {name for episode in episodes for name in episode.tags}
    for name in names:
        if episodes and name not in known:
            said = f"none of these episodes has the tag {name!r}. Their tags: {', '.join(sorted(known)) or 'none'}."
            raise click.BadParameter(printable(said), param_hint=flag)


def _print_branch(branch: Branch) -> None:
    print(f"\n--- Here, after step {branch.step}, it leaves {terminal.one_line(branch.parent)} ---")


def _named(values: dict[str, Any]) -> str:
    return terminal.one_line(", ".join(f"{name}={short.repr(value)}" for name, value in as_json(values).items()))


def _is_spelled(tag: object, text: str) -> bool:
    value = text if isinstance(tag, str) else terminal.literal(text)
    return bool(tag == value) and isinstance(tag, bool) == isinstance(value, bool)


def cells_of(episode: StoredEpisode) -> tuple[str, ...]:
    tags = " ".join(f"{name}={value}" for name, value in episode.tags.items()) if episode.tags else ""
    return (
        terminal.one_line(episode.episode_id),
        terminal.one_line(episode.target),
        "-" if episode.seed is None else str(episode.seed),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(episode.started)),
        str(episode.steps),
        terminal.one_line(seats.as_text(episode.rewards or {}) or "-")
        if episode.reward is None
        else f"{episode.reward:g}",
        episode.outcome,
        tags and terminal.one_line(tags),
    )


def report(problem: str) -> None:
    print(f"isolate: {printable(problem)}", file=sys.stderr)


# `isolate view`.


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", required=True, metavar="FILE", help="The page to write, such as run.html.")
@filters
@click.option("--x", metavar="TAG", help="What the curves run over.  [default: the order of the episodes]")
@click.option("--group", multiple=True, metavar="TAG", help="What makes a group.  [default: the target and the seed]")
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@replay_option
def view(
    folder: str, out: str, x: str | None, group: tuple[str, ...], force: bool, replay: bool, **filters: Any
) -> None:
    """Write one page with a run's curves, groups, transcripts and crashes. It needs no server and no network."""
    from isolate._runs.page import page_of

    logging.getLogger("isolate").setLevel(logging.ERROR)  # each transcript has its own note
    gc.disable()  # every episode is kept to the end, so collecting would find nothing
    with written_whole(out, overwrite=force) as file, terminal.progress("Reading") as show:
        run = Run(folder, report, replay=replay)
        episodes = sorted(chosen(run, show, **filters), key=lambda episode: episode.started)
        check_tags(episodes, [x] if x else [], "--x")
        check_tags(episodes, group, "--group")
        show("Writing the page")
        title = os.path.basename(os.path.abspath(folder))
        file.write(page_of(title, episodes, x, group, filters["player"]).encode(errors="replace"))
    print(printable(f"Wrote a page of {len(episodes):,} episodes to {out}."))
