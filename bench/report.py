"""Turns a folder's figures into tables, and the ratios that have targets. No ratio spans two parts."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import plots

Part = dict[str, Any]  # the figures of one part of a run
Target = tuple[str, float, float]  # its name, the ratio measured, and the least that meets it

#: For each loop, the least share of another's rate that it is to reach.
_LOOP_TARGETS = {
    "step_many": {"lean floor, in batches": 0.8, "lock": 1},
    "step_many, recorded": {"step_many": 0.7},
    "a task each": {"lean floor, a task each": 0.75},
    "a task each, opening each episode": {"lean floor, a task each": 0.5},
    "make and close": {"lean floor, one at a time": 0.5},
    "make_vec": {"lean floor": 0.7, "AsyncVectorEnv": 2},
}


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def _time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _figure(name: str, value: float) -> tuple[str, str]:
    if name.endswith("(count)"):
        return name.removesuffix(" (count)"), f"{value:.0f}"
    if name.endswith("(bytes)"):
        return name.removesuffix(" (bytes)"), f"{value / 1024:,.0f} KiB"
    return (name.removesuffix(" (ratio)"), f"{value:.2f}") if name.endswith("(ratio)") else (name, _time(value))


def _rates(rows: list[dict[str, Any]]) -> str:
    counts = sorted({row["sessions"] for row in rows})
    cells: dict[tuple[str, str], dict[int, str]] = {}
    for row in rows:
        text = "{median:,.0f} ({low:,.0f}-{high:,.0f})".format_map(row) + ("" if row["right"] else " ✗")
        cells.setdefault((row["work"], row["runner"]), {})[row["sessions"]] = text
    works = list(dict.fromkeys(work for work, _ in cells))
    ordered = sorted(cells.items(), key=lambda item: works.index(item[0][0]))
    return _table(
        ["work", "runner", *map(str, counts)], ([*key, *(row.get(n, "-") for n in counts)] for key, row in ordered)
    )


def _repeats(part: Part, work: str, runner: str, count: int) -> list[float]:
    rows = (row for row in part["throughput"] if (row["work"], row["runner"], row["sessions"]) == (work, runner, count))
    return next((row["repeats"] for row in rows), [float("nan")])


def _ahead(part: Part, work: str, ours: str, theirs: str, goal: float) -> Target:
    """The machine's speed drifts, so each repeat is compared with the peer's of the same moment."""
    count = min((row["sessions"] for row in part["throughput"]), key=lambda count: abs(count - 16))
    pairs = zip(_repeats(part, work, ours, count), _repeats(part, work, theirs, count), strict=False)
    return f"{work} steps a second: {ours} over {theirs}", statistics.median(a / b for a, b in pairs), goal


def _lighter(part: Part, what: str, theirs: str, ours: str, goal: float) -> Target:
    name = f"{'time to open' if what == 'seconds' else 'memory of'} one more Wordle: {theirs} over {ours}"
    return name, part["opening"][theirs][what] / max(part["opening"][ours][what], 1e-9), goal


def _local_targets(part: Part) -> list[Target]:
    tail, life = part["tail"], part["lifecycle"]

    def starting(prefix: str) -> list[float]:
        return [value for name, value in life.items() if name.startswith(prefix)]

    bare_fork = next(value for name, value in part["floors"].items() if name.startswith("fork"))
    return [
        *(_ahead(part, game, "isolate", "lock", 1.8) for game in ("wordle", "tictactoe", "connectfour")),
        *_feature_targets(part["features"]),
        *_snapshot_targets(part["snapshots"]),
        _ahead(part, "bandit", "isolate", "lock", 1),
        _ahead(part, "bandit", "isolate", "AsyncVectorEnv", 2.3),
        _ahead(part, "bandit", "isolate, asyncio", "OpenEnv", 4),
        _ahead(part, "bandit", "isolate, TCP", "OpenEnv", 2),
        _ahead(part, "bandit", "OpenEnv on isolate", "OpenEnv", 0.7),
        _ahead(part, "cartpole", "isolate", "AsyncVectorEnv", 2.3),
        _ahead(part, "cartpole", "isolate, SB3", "SubprocVecEnv", 2.3),
        _ahead(part, "nethack", "isolate", "AsyncVectorEnv", 1.5),
        _ahead(part, "5 ms", "isolate", "lock", 1.7),
        _ahead(part, "5 ms", "isolate", "all cores", 0.95),
        _ahead(part, "5 ms", "OpenEnv on isolate", "OpenEnv", 1.6),
        ("bandit steps a second: with the journal over without", starting("Bandit's rate")[0], 0.9),
        _lighter(part, "seconds", "lock", "isolate", 100),
        _lighter(part, "seconds", "OpenEnv", "OpenEnv on isolate", 20),
        _lighter(part, "bytes", "lock", "isolate", 8),
        _lighter(part, "bytes", "OpenEnv", "OpenEnv on isolate", 10),
        ("memory of one more Wordle: 3 MiB over isolate", (3 << 20) / max(part["opening"]["isolate"]["bytes"], 1), 1),
        ("a bare fork over a Wordle reset with renew=False", bare_fork / starting("sustained Wordle")[0], 1 / 1.5),
        (
            "opening a Wordle over forking one, at the slower step",
            life["open and reset a Wordle"] / max(starting("fork a")),
            0.5,
        ),
        ("p99 beside Sokoban resets: lock over isolate", tail["lock"] / tail["isolate"], 50),
        (
            "p99 beside Sokoban resets: OpenEnv over OpenEnv on isolate",
            tail["OpenEnv"] / tail["OpenEnv on isolate"],
            10,
        ),
    ]


def _feature_targets(figures: dict[str, float]) -> list[Target]:
    def starting(prefix: str) -> list[float]:
        return [value for name, value in figures.items() if name.startswith(prefix)]

    (same, new), (early, late) = starting("open and reset"), starting("one more Wordle")
    (method, managed), (saved,), (fork,) = (
        starting("a method call through"),
        starting("a method call with"),
        starting("a bare fork"),
    )
    (recorded, unrecorded), (few, many) = starting("a Wordle episode"), starting("ls of")
    recoveries, exports = starting("recovery"), starting("peak memory")
    return [
        ("TextArena games that keep their worker", starting("TextArena games that keep")[0], 75),
        ("time to open and reset: the same kwargs over new ones", same / new, 0.5),
        ("memory of one more Wordle after 1,000 episodes: 4 MiB over isolate", (4 << 20) / max(early, 1), 1),
        ("memory of one more Wordle: after 1,000 episodes over after 3,000", early / max(late, 1), 0.9),
        ("time of a step over that of a method call through isolated", figures["a step"] / method, 1 / 1.2),
        ("time of a method call: a multiprocessing manager over isolated", managed / method, 1),
        (
            "time to open and reset an object: a bare fork over isolate",
            figures["the same in a bare fork"] / starting("an isolated object opened")[0],
            1 / 3,
        ),
        ("a bare fork over a call with checkpoint=1", fork / saved, 1 / 1.5),
        ("recovery after 100,000 steps, by default: a second over isolate", 1 / recoveries[1], 1),
        ("recovery with checkpoint=1000: at step 1,000 over at step 100,000", recoveries[2] / recoveries[3], 0.5),
        ("whole Wordle episodes a second: recorded over not", unrecorded / recorded, 0.85),
        ("time of ls: 10,000 episodes over 100,000", few / many, 1 / 12),
        ("time for 100,000 episodes: a bare read over ls", starting("a bare read")[1] / many, 0.5),
        ("peak memory of export: 10,000 episodes over 100,000", exports[0] / exports[1], 0.8),
    ]


def _snapshot_targets(figures: dict[str, float]) -> list[Target]:
    workspace, changed, disk = (value for name, value in figures.items() if name.endswith("(bytes)"))
    pairs = [
        *(
            (f"a copytree of {files} files", f"{what} of {files} files", 4.0)
            for files in ("500", "5,000")
            for what in ("a snapshot", "a restore")
        ),
        ("a bare fork", "a snapshot with no files", 1 / 2),
        ("a bare fork", "a restore with no files", 1 / 3),
        ("a restore after 10 calls", "a restore after 1,000 calls", 1 / 1.2),
    ]
    return [
        *((f"time of {one} over {other}", figures[one] / figures[other], goal) for one, other, goal in pairs),
        ("disk: twice the workspace and what changed, over 100 snapshots", (2 * workspace + changed) / disk, 1),
    ]


def _distances(part: Part) -> str:
    peers = {"cartpole": "AsyncVectorEnv", "bandit": "AsyncVectorEnv"}
    peers |= dict.fromkeys(("wordle", "tictactoe", "connectfour"), "lock")
    rows = (
        (
            work,
            peer,
            *(_ahead(part, work, one, other, 0)[1] for one, other in (("lean floor", peer), ("isolate", "lean floor"))),
        )
        for work, peer in peers.items()
    )
    return _table(
        ["work", "peer", "the lean floor over the peer", "isolate over the lean floor"],
        ((work, peer, f"{one:.2f}", f"{other:.2f}") for work, peer, one, other in rows),
    )


def _ray_targets(part: Part) -> list[Target]:
    return [
        (
            "time of a method call: a Ray actor over isolated",
            part["method"]["a Ray actor"] / part["method"]["isolated"],
            1,
        ),
        _ahead(part, "bandit", "isolate on Ray", "Ray actors", 5),
        _lighter(part, "seconds", "Ray actors", "isolate on Ray", 50),
        _lighter(part, "bytes", "Ray actors", "isolate on Ray", 20),
    ]


def _verdicts(targets: list[Target]) -> str:
    rows = []
    for name, ratio, goal in targets:
        measured, met = ("not run", "") if math.isnan(ratio) else (f"{ratio:.3g}", "yes" if ratio >= goal else "**no**")
        rows.append((name, measured, f"{goal:.2g}" if goal < 1 else f"{goal:g}", met))
    return _table(["ratio", "measured", "target", "met"], rows)


def _openings(part: Part) -> Iterable[tuple[str, str, str]]:
    return ((name, _time(row["seconds"]), f"{row['bytes'] / 2**20:.1f} MiB") for name, row in part["opening"].items())


def _loop_sections(part: Part, folder: Path) -> dict[str, str]:
    rows = {(row["work"], row["loop"]): row for row in part["loops"]}
    targets = []
    for work, loop in rows:
        for other, goal in _LOOP_TARGETS.get(loop, {}).items():
            if (work, other) in rows:
                pairs = zip(rows[work, loop]["rates"], rows[work, other]["rates"], strict=True)
                targets.append((f"{work}: {loop} over {other}", statistics.median(a / b for a, b in pairs), goal))
    rates = ((*key, f"{statistics.median(row['rates']):,.0f}", _time(row["client"])) for key, row in rows.items())
    return {
        "Targets of the loops": _verdicts(targets),
        "Rates of the loops": _table(
            ["work", "loop", "steps a second", "the client's processor time for a step"], rates
        ),
    }


def _sandbox_sections(part: Part, folder: Path) -> dict[str, str]:
    figures = part["figures"]
    pairs = [
        ("the same in none", "a short rollout in the default sandbox", 1 / 2),
        ("a copytree of them", "starting a rollout on 5,000 files", 10.0),
        ("the same with no repository", "a snapshot and a restore on 5,000 files", 1 / 1.5),
        ("subprocess.run of bash", "Shell.run in a sandbox", 1 / 2),
    ]
    targets = [(f"time of {ours}: {peer} over it", figures[peer] / figures[ours], goal) for peer, ours, goal in pairs]
    added = max(figures["what a sandbox adds to a session (bytes)"], 1)
    return {
        "Targets of the sandbox": _verdicts([*targets, ("1.5 MiB over what a sandbox adds", (3 << 19) / added, 1)]),
        "Costs of a sandbox": _table(["what", "figure"], (_figure(*item) for item in figures.items())),
    }


def _local_sections(part: Part, folder: Path) -> dict[str, str]:
    plots.throughput(part["throughput"], folder / "throughput.png")
    plots.costs(part["tail"], part["opening"], folder / "costs.png")
    costs = ((*row, _time(part["tail"][row[0]])) for row in _openings(part))
    return {
        "Targets": _verdicts(_local_targets(part)),
        "Distance from the floor": _distances(part),
        "Steps a second, by sessions": f"{_rates(part['throughput'])}\n\n![Steps a second](throughput.png)",
        "Opening, memory and tail latency": _table(
            ["runner", "open one more Wordle", "its memory", "p99 beside Sokoban"], costs
        )
        + f"\n\nOpenEnv on isolate held {part['opening']['OpenEnv on isolate']['sessions']} working sessions at once."
        "\n\n![Tail latency, open time and memory](costs.png)",
        "Resets, forks and replays": _table(["what", "cost"], (_figure(*item) for item in part["lifecycle"].items())),
        "Renewal, objects, checkpoints and runs": _table(
            ["what", "figure"], (_figure(*item) for item in part["features"].items())
        ),
        "Snapshots": _table(["what", "figure"], (_figure(*item) for item in part["snapshots"].items())),
        "Floors": _table(["what", "time"], (_figure(*item) for item in part["floors"].items())),
    }


def _ray_sections(part: Part, folder: Path) -> dict[str, str]:
    plots.throughput(part["throughput"], folder / "ray.png")
    ours = part["opening"]["isolate on Ray"]
    shared = (_figure(f"a {name}", ours[name]) for name in ("reset", "named reset", "coordinator call"))
    return {
        "Targets on Ray": _verdicts(_ray_targets(part)),
        "Steps a second beside Ray": f"{_rates(part['throughput'])}\n\n![Steps a second beside Ray](ray.png)",
        "Costs on Ray": _table(["runner", "open one more Wordle", "its memory"], _openings(part))
        + f"\n\n{_table(['what', 'cost'], shared)}",
    }


def _crowd_sections(part: Part, folder: Path) -> dict[str, str]:
    few, many = sorted({row["sessions"] for row in part["throughput"]})
    kept, lean_kept = (
        statistics.median(_repeats(part, "bandit", runner, many))
        / statistics.median(_repeats(part, "bandit", runner, few))
        for runner in ("isolate", "lean floor")
    )
    first, last, _ = (value for name, value in part["opening"].items() if name.startswith("open a Bandit"))
    targets = [
        (f"bandit's rate at {many:,} sessions over that at {few}: isolate over the lean floor", kept / lean_kept, 0.8),
        ("time to open a Bandit: the first eighth of a crowd over the last", first / last, 0.9),
    ]
    return {
        "Targets of crowds": _verdicts(targets),
        "Steps a second in a crowd": _rates(part["throughput"]),
        "Opening in a crowd": _table(["what", "cost"], (_figure(*item) for item in part["opening"].items())),
    }


def _mcp_sections(part: Part, folder: Path) -> dict[str, str]:
    theirs, ours = part["opening"].values()
    targets = [
        (
            f"{what} one more episode: a server process for each over isolate mcp",
            theirs[key] / max(ours[key], 1e-9),
            20.0,
        )
        for key, what in (("seconds", "time to start"), ("bytes", "memory of"))
    ]
    costs = _table(["runner", "start, connect and call one more episode", "its memory"], _openings(part))
    return {"Targets of the MCP server": _verdicts(targets), "Costs of an MCP episode": costs}


def write(folder: Path) -> None:
    text = (
        "# Benchmark results\n\nWritten by `python -m bench`. A rate is a median (lowest-highest), and ✗ marks "
        "trajectories that were wrong.\nA dash marks a cell that [the method](../benchmarks.md#method) leaves out. "
        "Compare figures only within one part.\n"
    )
    parts = [
        ("loops", "Loops", _loop_sections),
        ("sandbox", "Sandboxes", _sandbox_sections),
        ("local", "One machine", _local_sections),
        ("crowds", "Crowds", _crowd_sections),
        ("mcp", "MCP", _mcp_sections),
        ("ray", "Ray", _ray_sections),
    ]
    for name, title, sections in parts:
        part = json.loads(path.read_text()) if (path := folder / f"{name}.json").exists() else {}
        if not part.get("is_finished"):
            so_far = f" `{path.name}` has its figures so far." if part else ""
            text += f"\n## {title}\n\nThis part hasn't been run to its end.{so_far}\n"
        else:
            text += f"\n## {title}\n\nOn {part['machine']}.\n"
            text += "".join(f"\n### {heading}\n\n{body}\n" for heading, body in sections(part, folder).items())
    (folder / "results.md").write_text(text, encoding="utf-8")
