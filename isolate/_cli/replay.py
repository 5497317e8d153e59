"""`isolate replay`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import click
import msgspec

from isolate import _journal as journal
from isolate._cli import terminal
from isolate._cli.terminal import Story, as_call, short
from isolate._client.lowlevel import Runtime
from isolate._protocol import messages as p
from isolate._protocol.failures import printable
from isolate._runs import replaying, sending
from isolate._runs.transcript import is_step
from isolate._system import worker_environ
from isolate._values import inert
from isolate.errors import ConfigError, NotReplayable


@click.command()
@click.argument("path", metavar="JOURNAL")
@click.option("--until", type=click.IntRange(0), metavar="N", help="Stop after step N.")
@click.option("--pdb", "debug", is_flag=True, help="Debug step N, or the last call, in this process.")
@click.option("--force", is_flag=True, help="Execute an episode whose spec isn't replayable.")
@terminal.json_option
@click.option("--copy-to", metavar="FILE", help="Run nothing, and write a journal to send, which needs no other file.")
@click.option("--arguments", is_flag=True, help="Leave `environ` and the constructor's arguments in that copy.")
@terminal.kwarg_option
@click.option("--environ", multiple=True, callback=terminal.pairs, metavar="NAME=VALUE", help="A variable to supply.")
def replay(path: str, until: int | None, debug: bool, force: bool, as_data: bool, **flags: Any) -> None:
    """Play an episode again, and verify each step. This runs the code that the journal names.

    Exits with 0 if every step is as recorded, and 1 if one differs or the worker dies.
    """
    path = os.path.abspath(path)
    with journal.Reader(path) as reader:
        if flags["copy_to"] is not None:
            return sending.copy(reader, flags["copy_to"], with_arguments=flags["arguments"])
        header, records = reader.header, list(reader)
    if reader.cut_short:
        print("isolate: The journal ends in the middle of a record. It is replayed up to there.", file=sys.stderr)
    if not header.replayable and not force:
        raise NotReplayable(
            f"{header.spec.target} isn't replayable, as its steps may have outside effects, so nothing was "
            "executed. Pass --force to execute them again."
        )
    calls = list(_calls(records, until, header.is_object))
    spec = sending.supplied(replaying.spec_for(path, header), header, flags["kwargs"], flags["environ"])
    if debug:
        if until is not None and until > (recorded := calls[-1].steps if calls else 0):
            raise ConfigError(f"There is no step {until} to debug: the journal has {recorded}.")
        if not calls:
            raise ConfigError("The journal has no call to debug.")
        supplied = {name: data for name, data in spec.kwargs.items() if data != header.spec.kwargs.get(name)}
        python = spec.python or sys.executable
        command = [
            python,
            "-P",
            worker_environ.BOOT,
            "debug",
            path,
            str(len(calls)),
            msgspec.json.encode([spec.path, spec.cwd, spec.stored_in, supplied]).decode(),
        ]
        os.execvpe(python, command, worker_environ.variables(spec))

    resets = [each.call for each in calls if isinstance(each.call, p.Reset)]
    # A fork's own id comes after the reset that it shares with its parent.
    named: list[p.Reset | journal.NewHolder] = [
        *resets,
        *(record for record in records if isinstance(record, journal.NewHolder) and record.episode_id),
    ]
    episode_id, seed = named[-1].episode_id if named else None, resets[-1].seed if resets else None
    about = {"target": spec.target, "episode_id": episode_id, "seed": seed}
    if not as_data:
        print(printable("{target}, episode {episode_id!r}, seed {seed}".format_map(about)))
    entries, story = [], Story()
    with Runtime(journal=False) as runtime:
        results = replaying.results(runtime, path, spec, [each.call for each in calls])
        for each, result in zip(calls, results, strict=False):
            entry = _asked(each.call) | result
            entries.append(entry if as_data else {"call": entry["call"], "problem": entry.get("problem")})
            if not as_data and (not str(entry.get("path")).startswith("@") or "problem" in entry):
                story.tell(_title(entry), {"observation": entry.get("value"), **entry})
    problem = entries[-1].get("problem") if entries else None
    steps = calls[len(entries) - 1].steps if entries else 0
    if as_data:
        terminal.print_json(
            {**about, "verified": problem is None, "steps": steps, "problem": problem, "calls": entries}
        )
    elif problem is not None:
        print(f"\n{printable(problem)}")
    else:
        print(f"\nVerified: {steps} steps are as the journal has them.")
        if calls and (fatal := calls[-1].fatal):
            print(f"In the last call the original worker {fatal}. That didn't happen again.")
    sys.exit(0 if problem is None else 1)


class _Call(NamedTuple):
    call: p.AnyCall
    steps: int  # so far
    fatal: str | None  # how it killed the worker


def _calls(records: list[journal.Record], until: int | None, is_object: bool) -> Iterator[_Call]:
    """Yield each call up to step `until`."""
    steps = 0
    for record in records:
        if isinstance(record, journal.Executed | journal.Fatal):
            steps += is_step(record, is_object)
            yield _Call(record.call, steps, getattr(record, "reason", None))
            if steps == until and (steps or isinstance(record.call, p.Reset)):
                return


def _asked(call: p.AnyCall) -> dict[str, Any]:
    if isinstance(call, p.StepCall):
        return {"call": "step", "action": inert.decode(call.action)}
    if isinstance(call, p.RESETS):
        return {"call": "reset", "seed": getattr(call, "seed", None), "kwargs": inert.decode(call.kwargs)}
    if isinstance(call, p.Set):
        return {"call": "set", "path": call.path, "with": inert.decode(call.value)}
    if isinstance(call, p.Invoke):
        return {"call": "call", "path": call.path, "with": inert.decode(call.arguments)}
    if isinstance(call, p.Tag):
        return {"call": "tag", "with": inert.decode(call.tags)}
    return {"call": "get", "path": getattr(call, "path", None)}


def _title(entry: dict[str, Any]) -> str:
    if entry["call"] == "call" and entry["with"]:
        return f"call: {as_call(entry['path'], *entry['with'])}"
    asked = (f"{name}={short.repr(entry[name])}" for name in ("action", "seed", "path", "with") if name in entry)
    name = f"step {entry['index']}" if entry["call"] == "step" and "index" in entry else entry["call"]
    return f"{name}: {' '.join(asked)}"
