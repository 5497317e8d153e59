"""Curves of reward, length and failures over a run. Each point is the mean of all its episodes."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from isolate._runs import seats, summary
from isolate._runs.listing import StoredEpisode

_MOST_POINTS, _IN_ORDER_POINTS, _MOST_LINES = 200, 40, 12

Measure = Callable[[StoredEpisode], Iterator[tuple[str, float]]]


@dataclass
class Point:
    x: float  # from 0 to 1
    label: str
    y: float
    episodes: int


@dataclass
class Chart:
    title: str
    lines: dict[str, list[Point]]
    left_out: int  # lines
    low: float
    high: float

    def height_of(self, y: float) -> float:
        """From 0 to 1. Halving keeps the difference of two huge numbers finite."""
        return (y / 2 - self.low / 2) / (self.high / 2 - self.low / 2)


def charts(episodes: list[StoredEpisode], tag: str | None, player: str | None) -> list[Chart]:
    """`episodes` are in order, and each has the tag. With a `player`, the other seats are left out."""

    def rewards(episode: StoredEpisode) -> Iterator[tuple[str, float]]:
        for seat, reward in summary.rewards_of(episode).items():
            seat = player if seat is None and episode.is_of_several else seat
            yield "reward" if seat is None else f"player {seat}", reward

    def seats_of(episode: StoredEpisode) -> list[seats.Player]:
        found = {*episode.moves, *(episode.rewards or ())} if episode.is_of_several else ()
        return [each for each in found if player in (None, str(each))]

    def lengths(episode: StoredEpisode) -> Iterator[tuple[str, float]]:
        yield "all steps", episode.steps
        yield from ((f"player {seat}", episode.moves.get(seat, 0)) for seat in seats_of(episode) if episode.moves)

    def failures(episode: StoredEpisode) -> Iterator[tuple[str, float]]:
        yield from (("crashed", bool(episode.crashes)), ("raised", bool(episode.errors)))
        yield from ((f"player {seat}", seat in episode.forfeits) for seat in seats_of(episode))

    bins = _bins(episodes, tag)
    titles = {"Mean reward": rewards, "Mean length": lengths, "Share that crashed, raised or forfeited": failures}
    return [chart for title, measure in titles.items() if (chart := _chart(title, bins, measure))]


def _chart(title: str, bins: list[tuple[float, str, list[StoredEpisode]]], measure: Measure) -> Chart | None:
    lines: dict[str, list[Point]] = collections.defaultdict(list)
    for x, label, members in bins:
        values: dict[str, list[float]] = collections.defaultdict(list)
        for name, value in (each for episode in members for each in measure(episode) if math.isfinite(each[1])):
            values[name].append(value)
        for name, numbers in values.items():
            lines[name].append(Point(x, label, summary.mean(numbers), len(numbers)))
    names = sorted(
        lines, key=lambda name: (not name.startswith("player "), seats.order(name))
    )  # so a seat keeps its colour
    shown = {name: lines[name] for name in names[-_MOST_LINES:]}
    if not (ys := [point.y for points in shown.values() for point in points]):
        return None
    low, high = min(0.0, *ys), max(0.0, *ys)
    return Chart(title, shown, len(lines) - len(shown), low, high if high / 2 > low / 2 else low + 1)


def _bins(episodes: list[StoredEpisode], tag: str | None) -> list[tuple[float, str, list[StoredEpisode]]]:
    """Numbers are in their order and at their distances. Other values are in the order in which they came."""
    groups = [[each] for each in episodes] if tag is None else summary.grouped(episodes, [tag])
    values: list[Any] = list(range(1, len(groups) + 1)) if tag is None else [each[0].tags[tag] for each in groups]
    is_number = all(type(each) in (int, float) and abs(each) < 1e300 for each in values)
    places = sorted(zip(values if is_number else range(len(values)), range(len(values)), strict=True))
    size, bins = math.ceil(len(places) / (_MOST_POINTS if tag else _IN_ORDER_POINTS)), []
    for part in (places[at : at + size] for at in range(0, len(places), size or 1)):
        span = places[-1][0] - places[0][0]
        x = ((part[0][0] + part[-1][0]) / 2 - places[0][0]) / span if span else 0.5
        ends = dict.fromkeys(label_of(values[index]) for _, index in (part[0], part[-1]))
        bins.append((x, " to ".join(ends), [episode for _, index in part for episode in groups[index]]))
    return bins


def label_of(value: object, most: int = 40) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else f"{text[: most - 1]}…"
