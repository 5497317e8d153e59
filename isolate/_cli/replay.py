"""`isolate replay`."""

from __future__ import annotations

import json
import os
import reprlib
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from isolate._audit.trials import open_control
from isolate._cli import terminal
from isolate._client.sync import Runtime
from isolate._wire import journal, places
from isolate._wire import protocol as p
from isolate._wire.codec import Codec, is_plain
from isolate._wire.failures import printable
from isolate.errors import ConfigError, NotReplayable, StepTimeout, WorkerDied

_SHOWN = 2000


@click.command()
@click.argument("path", metavar="JOURNAL")
@click.option("--until", type=click.IntRange(0), metavar="N", help="Stop after step N.")
@click.option("--pdb", "debug", is_flag=True, help="Debug step N, or the last call, in this process.")
@click.option("--force", is_flag=True, help="Execute an episode whose spec isn't replayable.")
@terminal.json_option
def replay(path: str, until: int | None, debug: bool, force: bool, as_data: bool) -> None:
    """Play an episode again, and verify each step. This runs the code that the journal names.

    Exits with 0 if every step is as recorded, and 1 if one differs or the worker dies.
    """
    path = os.path.abspath(path)
    with journal.Reader(path) as reader:
        header, records = reader.header, list(reader)
    if not header.replayable and not force:
        raise NotReplayable(
            f"{header.recipe.target} isn't replayable, as its steps may have outside effects, so nothing was "
            "executed. Pass --force to execute them again."
        )
    calls = list(_calls(records, until))
    recipe = places.relocated(header.recipe, sys.path, os.getcwd())
    if debug:
        if until is not None and until > (recorded := sum(isinstance(call, p.Act) for call, _ in calls)):
            raise ConfigError(f"There is no step {until} to debug: the journal has {recorded}.")
        if not calls:
            raise ConfigError("The journal has no call to debug.")
        python = recipe.python or sys.executable
        command = [python, "-P", places.BOOT, "debug", path, str(len(calls)), json.dumps([recipe.path, recipe.cwd])]
        os.execvpe(python, command, places.worker_environ(recipe))

    resets = [call for call, _ in calls if isinstance(call, p.Reset)]
    # A fork's own id comes after the reset that it shares with its parent.
    named: list[p.Reset | journal.Handover] = [
        *resets,
        *(record for record in records if isinstance(record, journal.Handover)),
    ]
    episode_id, seed = named[-1].episode_id if named else None, resets[-1].seed if resets else None
    about = {"target": recipe.target, "episode_id": episode_id, "seed": seed}
    if not as_data:
        print(printable("{target}, episode {episode_id!r}, seed {seed}".format_map(about)))
    entries, shown = [], ""
    for entry in _execute(recipe, path, calls):
        entries.append(entry if as_data else {"call": entry["call"], "problem": entry.get("problem")})
        shown = shown if as_data else _show(entry, shown)
    problem = entries[-1].get("problem") if entries else None
    steps = sum(entry["call"] == "step" for entry in entries)
    if as_data:
        terminal.print_json(
            {**about, "verified": problem is None, "steps": steps, "problem": problem, "calls": entries}
        )
    elif problem is not None:
        print(f"\n{printable(problem)}")
    else:
        print(f"\nVerified: {steps} steps are as the journal has them.")
        if calls and (fatal := calls[-1][1]):
            print(f"In the last call the original worker {fatal}. That didn't happen again.")
    sys.exit(0 if problem is None else 1)


def _calls(records: list[journal.Record], until: int | None) -> Iterator[tuple[p.AnyCall, str | None]]:
    """Yield each call up to step `until`, with how it killed the worker, if it did."""
    steps = 0
    for record in records:
        if isinstance(record, journal.Executed | journal.Fatal):
            call = p.decode_call(record.call)
            yield call, record.reason if isinstance(record, journal.Fatal) else None
            steps += isinstance(call, p.Act) and not (
                isinstance(record, journal.Executed) and isinstance(record.outcome, str)
            )
            if steps == until and isinstance(call, p.Act | p.Reset):
                return


def _execute(recipe: p.Recipe, path: str, calls: list[tuple[p.AnyCall, str | None]]) -> Iterator[dict[str, Any]]:
    with terminal.progress(f"Starting {recipe.target}"):
        runtime = Runtime()
        control = open_control(runtime._hub, replace(recipe, step_timeout=None))
    with runtime:
        for number, (call, _) in enumerate(calls):
            entry = _asked(call)
            try:
                if number == 0:
                    control._run(control._core.invoke, "open_journal", (path,), None, recipe.reset_timeout)
                entry |= control._run(control._core.invoke, "replay_next", (), None, call.timeout)
            except (WorkerDied, StepTimeout) as death:
                how = str(death).partition(" Call reset()")[0]
                output = getattr(death, "stderr", "").strip()
                entry["problem"] = f"{how}\n{output}\nAdd --pdb to debug this call.".replace("\n\n", "\n")
            yield entry
            if "problem" in entry:
                return


def _asked(call: p.AnyCall) -> dict[str, Any]:
    def value(data: msgspec.Raw) -> Any:
        return Codec(local=False).decode(data) if is_plain(data) else "<an object>"

    if isinstance(call, p.Act):
        return {"call": "step", "action": value(call.action)}
    if isinstance(call, p.Reset | p.Rollover):
        return {"call": "reset", "seed": getattr(call, "seed", None), "kwargs": value(call.kwargs)}
    if isinstance(call, p.Set | p.Invoke):
        is_set = isinstance(call, p.Set)
        return {
            "call": "set" if is_set else "call",
            "path": call.path,
            "with": value(call.value if isinstance(call, p.Set) else call.arguments),
        }
    return {"call": "get", "path": getattr(call, "path", None)}


def _show(entry: dict[str, Any], before: str) -> str:
    """Print a call, and return its observation's text. Of one that only grew, print just the new part."""
    if str(entry.get("path")).startswith("@") and "problem" not in entry:
        return before
    short = reprlib.Repr()
    short.maxstring = short.maxother = 200
    asked = " ".join(
        f"{name}={short.repr(entry[name])}" for name in ("action", "seed", "path", "with") if name in entry
    )
    title = f"step {entry['index']}" if entry["call"] == "step" and "index" in entry else entry["call"]
    flags = "".join(f", {flag}" for flag in ("terminated", "truncated") if entry.get(flag))
    print(printable(f"\n{title}: {asked}" + (f" -> reward {entry['reward']}{flags}" if "reward" in entry else "")))
    text = str(entry.get("observation", entry.get("error", "")))
    new = text.removeprefix(before).strip("\n")
    if new:
        print(textwrap.indent(printable(new if len(new) <= _SHOWN else f"{new[:_SHOWN]} [...]"), "    "))
    return text if "observation" in entry else before
