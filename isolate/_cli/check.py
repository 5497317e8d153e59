"""`isolate check`."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from isolate._audit import audit
from isolate._audit.report import Report
from isolate._cli import terminal
from isolate._client.lowlevel import Runtime, open_baseline
from isolate._objects.classes import spec_with
from isolate._protocol.failures import printable
from isolate._spec import Spec
from isolate.errors import IsolateError, SpecError

_RENEWAL = {
    "safe": "is safe for these episodes, and is on already",
    "unsafe": "is not safe: it changed an episode",
    "impossible": "has no effect: each reset still took a new process",
}


class _SeedsInARow(click.Command):
    """Lets `--seeds 0 1 2` stand for the option given three times."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            more = word.isdecimal() and spread[-2:-1] == ["--seeds"]
            spread += ["--seeds", word] if more else [word]
        return super().parse_args(context, spread)


@click.command(cls=_SeedsInARow)
@click.argument("targets", nargs=-1, required=True)
@click.option(
    "--seeds",
    type=terminal.SEED,
    multiple=True,
    default=audit.SEEDS,
    metavar="S...",
    help="The seeds to try.",
)
@click.option(
    "--steps", type=click.IntRange(0), default=audit.STEPS, help="The most to play for each seed, over two episodes."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=audit.TIMEOUT,
    help="Seconds before a step is a hang.",
)
@terminal.actions_option
@terminal.kwarg_option
@terminal.json_option
@click.option("--markdown", is_flag=True, help="Print a Markdown table instead.")
@click.option(
    "--calls", metavar="FILE", help="For a tool class: a journal, or a call such as put('pear') on each line."
)
@terminal.spec_option
def check(
    targets: tuple[str, ...],
    seeds: tuple[int, ...],
    steps: int,
    timeout: float,
    actions: str | None,
    kwargs: dict[str, Any],
    as_data: bool,
    markdown: bool,
    calls: str | None,
    options: dict[str, Any],
) -> None:
    """Audit the determinism of each target, or of each that a pattern such as 'textarena:*-v0' matches.

    A tool class is named as module:Class, and needs --calls.

    Exits with 0 if all are reproducible under isolate, 1 if one isn't, and 2 if one can't run.
    """
    scripts = {target: terminal.read_actions(actions, target) for target in targets}
    results: dict[str, Report | IsolateError] = {}
    with (
        terminal.progress("Starting") as show,
        ThreadPoolExecutor(os.cpu_count()) as pool,
        Runtime() as runtime,
    ):
        chosen = {target: scripts[pattern] for pattern in targets for target in _expand(runtime, pattern)}

        def one(target: str) -> Report | IsolateError:
            show(f"Checking {target} ({len(results)} of {len(chosen)} done)")
            try:
                spec = spec_with(Spec(target, kwargs), options)
                return audit.check(
                    spec, seeds, steps=steps, actions=chosen[target], timeout=timeout, runtime=runtime, calls=calls
                )
            except IsolateError as error:
                return error

        for target, result in zip(chosen, pool.map(one, chosen), strict=True):
            results[target] = result
    if as_data:
        terminal.print_json([_as_data(target, result) for target, result in results.items()])
    elif markdown:
        _print_markdown(results)
    else:
        _print_readably(results)
    if any(isinstance(result, IsolateError) for result in results.values()):
        sys.exit(2)
    sys.exit(0 if all(results.values()) else 1)


def _expand(runtime: Runtime, pattern: str) -> list[str]:
    family = pattern.partition(":")[0]
    if ":" not in pattern or not any(mark in pattern for mark in "*?["):
        return [pattern]
    module = pattern.rpartition(":")[0]  # `gym:minihack:*` lists what is registered once minihack is imported
    with open_baseline(runtime, Spec(f"{family}:")) as baseline:
        names = [f"{module}:{name}" for name in baseline.call("names", module.partition(":")[2])]
    if not (matches := sorted(name for name in names if fnmatch.fnmatchcase(name, pattern))):
        raise SpecError(f"No target matches {pattern!r}.")
    return matches


def _as_data(target: str, result: Report | IsolateError) -> dict[str, Any]:
    if isinstance(result, IsolateError):
        return {"target": target, "error": f"{type(result).__name__}: {result}"}
    return {**dataclasses.asdict(result), "error": None}


def _row(target: str, result: Report | IsolateError) -> list[str]:
    if isinstance(result, IsolateError):
        return [target, "can't run", "can't run", "", "", ""]
    verdicts = ["reproducible" if verdict else "not reproducible" for verdict in (result.alone, result.isolated)]
    return [
        target,
        *verdicts,
        str(result.steps),
        str(result.episodes),
        ", ".join(finding.cause for finding in result.findings),
    ]


def _print_readably(results: dict[str, Report | IsolateError]) -> None:
    terminal.print_table(
        ["target", "alone", "under isolate", "steps", "ended", "causes"], (_row(*item) for item in results.items())
    )
    for target, result in results.items():
        if isinstance(result, IsolateError):
            notes = [str(result)]
        else:
            notes = [f"{f.cause}: {f.detail} (seed {f.seed}, step {f.step}, {f.field})" for f in result.findings]
            notes += [f"warning: {warning}" for warning in result.warnings]
            notes += [
                f"advice: Spec({option}=True) left these episodes unchanged, and is faster." for option in result.advice
            ]
            if result.renewal is not None and "renew" not in result.advice:
                notes.append(f"advice: Spec(renew=True) {_RENEWAL[result.renewal]}.")
            if result.blocker:
                notes.append(f"forks: {result.blocker}")
            if target_is_tools := result.target.startswith("calls:"):
                notes += ["forks: It can be forked, snapshotted and undone live."] * bool(result.forkable)
                notes.append(f"sandbox: {result.sandbox}")
            if result.episodes < 2 and not target_is_tools:
                notes.append(
                    f"note: {result.episodes} of 2 episodes ended, so the verdict says nothing of what follows."
                )
        if notes:
            print(printable("\n  ".join([f"\n{target}", *notes])))


def _print_markdown(results: dict[str, Report | IsolateError]) -> None:
    print("| target | alone | under isolate | steps | ended | causes | notes |\n" + "| --- " * 7 + "|")
    for target, result in results.items():
        if isinstance(result, IsolateError):
            note = str(result.__cause__ or result).strip().splitlines()[-1]
            note = re.sub(r"/\S*/site-packages/", "", note)[:300]  # the table is for other machines too
        else:
            note = " ".join(result.warnings[:1])
        print(printable(f"| {' | '.join(cell.replace('|', '/') for cell in [*_row(target, result), note])} |"))
