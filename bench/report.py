"""Turns a run's results into tables, the ratios that have targets, and plots."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {
    "isolate": "#1b6ca8",
    "lock": "#d1495b",
    "AsyncVectorEnv": "#edae49",
    "OpenEnv": "#66a182",
    "Ray actors": "#8d6a9f",
}


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def _time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _figure(name: str, value: float) -> tuple[str, str]:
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
        ["work", "runner", *map(str, counts)], ([*key, *(row.get(n, "") for n in counts)] for key, row in ordered)
    )


def _targets(results: dict[str, Any]) -> list[tuple[str, float, float]]:
    """Return each target that this run can speak to: its name, the ratio measured, and the least that meets it."""
    opening, tail, life = results["opening"], results["tail"], results["lifecycle"]
    group = 16 if any(row["sessions"] == 16 for row in results["throughput"]) else results["throughput"][0]["sessions"]

    def rates(work: str, runner: str, count: int = group, rows: str = "throughput") -> list[float]:
        found = (
            row
            for row in results.get(rows, ())
            if (row["work"], row["runner"], row["sessions"]) == (work, runner, count)
        )
        return next((row["repeats"] for row in found), [float("nan")])

    def ahead(work: str, ours: str, theirs: str, goal: float, rows: str = "throughput") -> tuple[str, float, float]:
        # The machine's speed drifts, so each repeat is compared with the peer's of the same moment.
        pairs = zip(rates(work, ours, rows=rows), rates(work, theirs, rows=rows), strict=False)
        return f"{work} steps a second: {ours} over {theirs}", statistics.median(a / b for a, b in pairs), goal

    def lighter(what: str, theirs: str, ours: str, goal: float) -> tuple[str, float, float]:
        ratio = opening[theirs][what] / max(opening[ours][what], 1e-9) if theirs in opening else float("nan")
        return (
            f"{'time to open' if what == 'seconds' else 'memory of'} one more Wordle: {theirs} over {ours}",
            ratio,
            goal,
        )

    def starting(prefix: str) -> list[float]:
        return [value for name, value in life.items() if name.startswith(prefix)]

    bare_fork = next(value for name, value in results["floors"].items() if name.startswith("fork"))
    targets = [
        ahead("bandit", "isolate", "lock", 1),
        ahead("bandit", "isolate", "AsyncVectorEnv", 2),
        ahead("bandit", "isolate, asyncio", "OpenEnv", 4),
        ahead("bandit", "isolate, TCP", "OpenEnv", 2),
        ahead("bandit", "OpenEnv on isolate", "OpenEnv", 0.7),
        ahead("bandit", "isolate on Ray", "Ray actors", 5, "beside_ray"),
        ahead("cartpole", "isolate", "AsyncVectorEnv", 2),
        ahead("nethack", "isolate", "AsyncVectorEnv", 1.5),
        ahead("5 ms", "isolate", "lock", 1.7),
        ahead("5 ms", "isolate", "all cores", 0.95),
        ahead("5 ms", "OpenEnv on isolate", "OpenEnv", 1.6),
        (
            "bandit steps a second: 2,000 sessions over 256",
            statistics.median(rates("bandit", "isolate", 2000)) / statistics.median(rates("bandit", "isolate", 256)),
            0.7,
        ),
        ("bandit steps a second: with the journal over without", starting("Bandit's rate")[0], 0.9),
        lighter("seconds", "lock", "isolate", 100),
        lighter("seconds", "OpenEnv", "OpenEnv on isolate", 20),
        lighter("seconds", "Ray actors", "isolate on Ray", 50),
        lighter("bytes", "lock", "isolate", 8),
        lighter("bytes", "OpenEnv", "OpenEnv on isolate", 10),
        lighter("bytes", "Ray actors", "isolate on Ray", 20),
        ("memory of one more Wordle: 3 MiB over isolate", (3 << 20) / max(opening["isolate"]["bytes"], 1), 1),
        ("a bare fork over a sustained Wordle reset", bare_fork / life["sustained Wordle reset"], 1 / 1.5),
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
    return [target for target in targets if target[1] == target[1]]


def _plot(results: dict[str, Any], folder: Path) -> None:
    rows = [*results["throughput"], *(row for row in results.get("beside_ray", ()) if row["runner"] == "Ray actors")]
    works = list(dict.fromkeys(row["work"] for row in rows))
    figure = Figure((15, 3.6), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), squeeze=False)[0], works, strict=True):
        for runner, colour in _COLOURS.items():
            line = [row for row in rows if (row["work"], row["runner"]) == (work, runner)]
            medians = [row["median"] for row in line]
            spread = [[row["median"] - row["low"] for row in line], [row["high"] - row["median"] for row in line]]
            axes.errorbar([row["sessions"] for row in line], medians, spread, marker="o", color=colour, label=runner)
        axes.set(title=work, xscale="log", xlabel="sessions", ylim=(0, None))
    figure.supylabel("steps a second")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right")
    figure.savefig(folder / "throughput.png", dpi=80)

    figure = Figure((15, 3), layout="constrained")
    panels = {
        "p99 of a step beside Sokoban resets (ms)": {name: value * 1e3 for name, value in results["tail"].items()},
        "opening one more Wordle (ms)": {name: row["seconds"] * 1e3 for name, row in results["opening"].items()},
        "memory of one more Wordle (MiB)": {name: row["bytes"] / 2**20 for name, row in results["opening"].items()},
    }
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        colours = [_COLOURS.get(name, _COLOURS["isolate"]) for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:,.1f}", padding=3)
        axes.set(title=title, xlim=(0, 1.25 * max(bars.values())))
        axes.invert_yaxis()
    figure.savefig(folder / "costs.png", dpi=80)


def write(results: dict[str, Any], folder: Path) -> str:
    _plot(results, folder)
    opening, tail = results["opening"], results["tail"]
    targets = (
        (name, f"{ratio:.3g}", f"{goal:.2g}" if goal < 1 else f"{goal:g}", "yes" if ratio >= goal else "**no**")
        for name, ratio, goal in _targets(results)
    )
    costs = (
        (name, _time(row["seconds"]), f"{row['bytes'] / 2**20:.1f} MiB", _time(tail[name]) if name in tail else "")
        for name, row in opening.items()
    )
    others = {**results["lifecycle"]}
    for name in ("reset", "named reset", "coordinator call") if "isolate on Ray" in opening else ():
        others[f"on Ray: a {name}"] = opening["isolate on Ray"][name]
    sections = {
        "Targets": _table(["ratio", "measured", "target", "met"], targets),
        "Steps a second, by sessions": "Median (lowest-highest). ✗ marks trajectories that were wrong.\n\n"
        f"{_rates(results['throughput'])}\n\n![Steps a second by sessions](throughput.png)",
        "Steps a second, with Ray running": _rates(results.get("beside_ray", [])),
        "Opening, memory and tail latency": _table(
            ["runner", "open one more Wordle", "its memory", "p99 beside Sokoban"], costs
        )
        + f"\n\nOpenEnv on isolate held {opening['OpenEnv on isolate']['sessions']} working sessions at once."
        "\n\n![Tail latency, open time and memory](costs.png)",
        "Resets, forks and replays": _table(["what", "cost"], (_figure(*item) for item in others.items())),
        "Floors": _table(["what", "time"], (_figure(*item) for item in results["floors"].items())),
    }
    text = f"# Benchmark results\n\nWritten by `python -m bench` on {results['machine']}.\n"
    text += "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
    (folder / "results.md").write_text(text, encoding="utf-8")
    return text
