"""The report's pictures."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {
    "isolate": "#1b6ca8",
    "isolate on Ray": "#5fb4e5",
    "lock": "#d1495b",
    "AsyncVectorEnv": "#edae49",
    "SyncVectorEnv": "#7a7a7a",
    "OpenEnv": "#66a182",
    "Ray actors": "#8d6a9f",
}


def throughput(rows: list[dict[str, Any]], path: Path) -> None:
    works = list(dict.fromkeys(row["work"] for row in rows))
    figure = Figure((15, 3.6), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), squeeze=False)[0], works, strict=True):
        for runner, colour in _COLOURS.items():
            if line := [row for row in rows if (row["work"], row["runner"]) == (work, runner)]:
                counts, medians = [row["sessions"] for row in line], [row["median"] for row in line]
                spread = [[row["median"] - row["low"] for row in line], [row["high"] - row["median"] for row in line]]
                axes.errorbar(counts, medians, spread, marker="o", color=colour, label=runner)
        axes.set(title=work, xscale="log", xlabel="sessions", ylim=(0, None))
    figure.supylabel("steps a second")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right")
    figure.savefig(path, dpi=80)


def costs(tail: dict[str, float], opening: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure((15, 3), layout="constrained")
    panels = {
        "p99 of a step beside Sokoban resets (ms)": {name: value * 1e3 for name, value in tail.items()},
        "opening one more Wordle (ms)": {name: row["seconds"] * 1e3 for name, row in opening.items()},
        "memory of one more Wordle (MiB)": {name: row["bytes"] / 2**20 for name, row in opening.items()},
    }
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        colours = [_COLOURS.get(name, _COLOURS["isolate"]) for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:,.1f}", padding=3)
        axes.set(title=title, xlim=(0, 1.25 * max(bars.values())))
        axes.invert_yaxis()
    figure.savefig(path, dpi=80)
