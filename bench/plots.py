"""The report's pictures."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {
    "isolate": "#1b6ca8",
    "isolate on Ray": "#5fb4e5",
    "lean floor": "#b9d6ea",
    "SubprocVecEnv": "#edae49",
    "lock": "#d1495b",
    "AsyncVectorEnv": "#edae49",
    "SyncVectorEnv": "#7a7a7a",
    "OpenEnv": "#66a182",
    "Ray actors": "#8d6a9f",
}


def throughput(rows: list[dict[str, Any]], path: Path) -> None:
    """Draw each work's runners, at the number of sessions that is nearest to 16."""
    count = min((row["sessions"] for row in rows), key=lambda count: abs(count - 16))
    works = list(dict.fromkeys(row["work"] for row in rows if row["sessions"] == count))
    figure = Figure((15, 3 * (lines := (len(works) + 3) // 4)), layout="constrained")
    for number, work in enumerate(works):
        bars = {row["runner"]: row["median"] for row in rows if (row["work"], row["sessions"]) == (work, count)}
        _bars(figure.add_subplot(lines, 4, number + 1), work, bars, "{:,.0f}")
    figure.suptitle(f"steps a second, with {count} sessions")
    figure.savefig(path, dpi=80)


def costs(tail: dict[str, float], opening: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure((15, 3), layout="constrained")
    panels = {
        "p99 of a step beside Sokoban resets (ms)": {name: value * 1e3 for name, value in tail.items()},
        "opening one more Wordle (ms)": {name: row["seconds"] * 1e3 for name, row in opening.items()},
        "memory of one more Wordle (MiB)": {name: row["bytes"] / 2**20 for name, row in opening.items()},
    }
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        _bars(axes, title, bars, "{:,.1f}")
    figure.savefig(path, dpi=80)


def _bars(axes: Any, title: str, bars: dict[str, float], form: str) -> None:
    colours = [_COLOURS.get(name, _COLOURS["isolate"]) for name in bars]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=form, padding=3)
    axes.set(title=title, xlim=(0, 1.3 * max(bars.values())), xticks=[])
    axes.invert_yaxis()
