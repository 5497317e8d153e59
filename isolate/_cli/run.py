"""`isolate run`."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any

import click

from isolate._audit.trials import print_of
from isolate._cli import terminal
from isolate._cli.terminal import short
from isolate._client.lowlevel import Runtime, Session, driver_of, fresh_seed, open_many, succeeded
from isolate._protocol.failures import printable
from isolate._runs.transcript import as_number
from isolate._spec import Spec, Step
from isolate.errors import IsolateError


@click.command()
@click.argument("target")
@click.option("--sessions", type=click.IntRange(1, 4096), default=4, help="How many play at once.")
@click.option("--seed", type=terminal.SEED, help="One for all of them.  [default: a fresh one]")
@click.option("--steps", type=click.IntRange(0), help="The most to play.  [default: 20, or all of --actions]")
@terminal.actions_option
@terminal.kwarg_option
@click.option("--players", type=click.IntRange(1), help="For TextArena.  [default: the fewest]")
@click.option("--state-dir", metavar="DIR", help="Keep the journals here.")
@terminal.json_option
@click.option("--record", is_flag=True, help="Also store what the sessions saw, in --state-dir.")
def run(
    target: str,
    sessions: int,
    seed: int | None,
    steps: int | None,
    actions: str | None,
    kwargs: dict[str, Any],
    players: int | None,
    state_dir: str | None,
    as_data: bool,
    record: bool,
) -> None:
    """Play seeded sessions side by side, and show that they agree."""
    script = terminal.read_actions(actions, target)
    if script is not None:
        steps = len(script[:steps])
    options: dict[str, Any] = {} if players is None else {"num_players": players}
    if target.startswith("openenv:"):
        options["episode_id"] = "run"  # the environment may show it, and that is no disagreement
    with terminal.progress(f"Starting {target}") as show, Runtime(state_dir, record=record) as runtime:
        group = open_many(runtime, [Spec(target, kwargs)] * sessions)
        if seed is None and driver_of(group[0]).seedable:
            seed = fresh_seed()
        show(f"Resetting {sessions} sessions")
        firsts = succeeded(runtime.reset_many([(session, seed) for session in group], **options))
        tallies = {session: _Tally(first) for session, first in zip(group, firsts, strict=True)}
        _play(runtime, tallies, 20 if steps is None else steps, script, show)
        rows = [
            {"session": number, **tally.row(), "journal": str(session.journal) if state_dir else None}
            for number, (session, tally) in enumerate(tallies.items())
        ]
    errors = [row["error"] for row in rows if row["error"]]
    agree = len({row["digest"] for row in rows}) == 1 and not errors
    if as_data:
        terminal.print_json({"target": target, "seed": seed, "agree": agree, "sessions": rows})
    else:
        columns = ["session", "seed", "steps", "reward", "digest", *(["journal"] if state_dir else [])]
        terminal.print_table(columns, ([row[name] for name in columns] for row in rows))
        if errors:
            print(f"{len(errors)} of {sessions} sessions failed. {printable(str(errors[0]))}")
        elif agree:
            print(f"All {sessions} sessions agree." if sessions > 1 else "One session has none to differ from.")
        else:
            print(f"The sessions differ. `isolate check {printable(target)}` finds out why.")
    sys.exit(0 if agree else 1)


class _Tally:
    def __init__(self, first: Step) -> None:
        self._digest = hashlib.sha256()
        self._reward = 0.0
        self.error: str | None = None
        self.add(first)

    def add(self, result: Step | IsolateError, action: object = None) -> None:
        if isinstance(result, IsolateError):
            where = f"At step {self.last.index + 1}, the action was {short.repr(action)}."
            self.error = f"{type(result).__name__}: {result} {where}"
        else:
            self.last: Step = result
            self._reward += as_number(result.reward)
            self._digest.update(repr(print_of(result)).encode())

    def row(self) -> dict[str, Any]:
        last, digest = self.last, self._digest.hexdigest()[:16]
        played = {"seed": last.seed, "steps": last.index, "reward": round(self._reward, 6), "done": last.done}
        return {"episode_id": last.episode_id, **played, "digest": digest, "error": self.error}


def _play(
    runtime: Runtime,
    tallies: dict[Session, _Tally],
    steps: int,
    script: list[Any] | None,
    show: Callable[[str], None],
) -> None:
    for index in range(steps):
        playing = [session for session, tally in tallies.items() if not (tally.error or tally.last.done)]
        if not playing:
            return
        show(f"Step {index + 1} of {steps}")
        action = playing[0].get("@suggest") if script is None else script[index]
        for session, result in zip(playing, runtime.step_many((each, action) for each in playing), strict=True):
            tallies[session].add(result, action)
