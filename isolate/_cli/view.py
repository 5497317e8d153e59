"""`isolate view`."""

from __future__ import annotations

import gc
import logging
import os
from typing import Any

import click

from isolate._cli import runs, terminal
from isolate._protocol.failures import printable
from isolate._runs.episodes import Run
from isolate._runs.export import written_whole


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", required=True, metavar="FILE", help="The page to write, such as run.html.")
@runs.filters
@click.option("--x", metavar="TAG", help="What the curves run over.  [default: the order of the episodes]")
@click.option("--group", multiple=True, metavar="TAG", help="What makes a group.  [default: the target and the seed]")
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@runs.replay_option
def view(
    folder: str, out: str, x: str | None, group: tuple[str, ...], force: bool, replay: bool, **filters: Any
) -> None:
    """Write one page with a run's curves, groups, transcripts and crashes. It needs no server and no network."""
    from isolate._runs.page import page_of

    logging.getLogger("isolate").setLevel(logging.ERROR)  # each transcript has its own note
    gc.disable()  # every episode is kept to the end, so collecting would find nothing
    with written_whole(out, overwrite=force) as file, terminal.progress("Reading") as show:
        run = Run(folder, runs.report, replay=replay)
        episodes = sorted(runs.chosen(run, show, **filters), key=lambda episode: episode.started)
        runs.check_tags(episodes, [x] if x else [], "--x")
        runs.check_tags(episodes, group, "--group")
        show("Writing the page")
        title = os.path.basename(os.path.abspath(folder))
        file.write(page_of(title, episodes, x, group, filters["player"]).encode(errors="replace"))
    print(printable(f"Wrote a page of {len(episodes):,} episodes to {out}."))
