"""`isolate replay --pdb`: replays a journal in this very process, and stops inside one step."""

from __future__ import annotations

import faulthandler
import pdb
import sys

import msgspec

from isolate._wire import journal
from isolate._wire.protocol import Act, Reset
from isolate.errors import IsolateError

from . import families
from .builder import Builder
from .episode import Episode


def main(path: str, number: str, context: str) -> None:
    """Debug the journal's call `number`, counting from 1. `context` is JSON: the module path and folder."""
    faulthandler.enable()
    try:
        with journal.Reader(path) as reader:
            modules, cwd = msgspec.json.decode(context)
            recipe = msgspec.structs.replace(reader.header.recipe, path=tuple(modules), cwd=cwd)
            families.enter(recipe)
            builder = Builder(recipe)
            episode = Episode(builder.build(reader.header.seed), local=reader.header.local)
            for call, answer in episode.replay(reader, builder.versions):
                if answer is None and episode.seq + 1 == int(number):
                    _debug(episode, call)
                    return
    except IsolateError as error:
        sys.exit(f"isolate: {error}")


def _debug(episode: Episode, call: object) -> None:
    debugger = pdb.Pdb(skip=[f"{__package__}.*", "isolate.*"])
    print(
        "Stopping at the environment's first line of this call. `s` steps, `c` goes on, `q` quits.",
        flush=True,
    )
    try:
        if isinstance(call, Act):
            action = episode.codec.decode(call.action)
            debugger.runcall(episode.adapter.step, action)
        elif isinstance(call, Reset):
            debugger.runcall(episode.reset, call, episode.codec.decode(call.kwargs))
        else:
            debugger.runcall(episode.execute, call)
    except Exception as error:
        print(f"The call raised {error!r}.")
        pdb.post_mortem(error.__traceback__)
