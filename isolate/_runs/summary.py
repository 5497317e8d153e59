"""What a run's episodes come to, as a whole and in groups. Rewards of different seats are never taken together."""

from __future__ import annotations

import collections
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from isolate._runs import seats
from isolate._runs.episodes import OUTCOMES
from isolate._runs.listing import StoredEpisode
from isolate._runs.seats import Player

#: None stands for the one agent of an episode that isn't a game of several.
Seat = Player | None


def rewards_of(episode: StoredEpisode) -> dict[Seat, float]:
    if episode.reward is not None:
        return {None: episode.reward}
    return {**episode.rewards} if episode.is_of_several and episode.rewards else {}  # type: ignore[dict-item]


def by_seat(episodes: Iterable[StoredEpisode]) -> dict[Seat, list[float]]:
    """Return each seat's rewards, less those that aren't finite numbers."""
    found: dict[Seat, list[float]] = collections.defaultdict(list)
    for episode in episodes:
        for seat, reward in rewards_of(episode).items():
            if math.isfinite(reward):
                found[seat].append(reward)
    return {seat: found[seat] for seat in sorted(found, key=seats.order)}


def grouped(episodes: Iterable[StoredEpisode], tags: Sequence[str]) -> list[list[StoredEpisode]]:
    groups: dict[str, list[StoredEpisode]] = collections.defaultdict(list)
    for episode in episodes:
        values = (
            int(each) if type(each) is float and each.is_integer() else each for each in map(episode.tags.get, tags)
        )
        groups[json.dumps(list(values), sort_keys=True)].append(episode)
    return list(groups.values())


def rows_of(group: list[StoredEpisode]) -> list[dict[str, Any]]:
    """Return a row for each seat. A spread is the highest reward less the lowest. At 0 it teaches GRPO nothing."""
    crashes, found = sum(len(episode.crashes) for episode in group), by_seat(group) or {None: []}
    of_several = sum(each.is_of_several for each in group) if found.keys() != {None} else 0
    return [
        ({} if seat is None else {"player": seat})
        | {
            "episodes": len(group) - of_several if seat is None else of_several,
            "reward": mean(rewards) if rewards else None,
            "spread": min(max(rewards) - min(rewards), sys.float_info.max) if rewards else None,
            "crashes": crashes,
        }
        for seat, rewards in found.items()
    ]


def mean(numbers: Sequence[float]) -> float:
    return math.fsum(number / len(numbers) for number in numbers)  # the sum of the numbers may overflow


def lines(episodes: list[StoredEpisode]) -> list[str]:
    outcomes = collections.Counter[str](episode.outcome for episode in episodes)
    said = [f"{len(episodes):,} episodes: {', '.join(f'{outcomes[name]:,} {name}' for name in OUTCOMES)}."]
    for seat, rewards in (found := by_seat(episodes)).items():
        whose = "Reward" if seat is None else f"Reward of player {seat}"
        said.append(f"{whose}: mean {mean(rewards):.4g}, lowest {min(rewards):g}, highest {max(rewards):g}.")
        if part := len(rewards) // 4:
            first, last = mean(rewards[:part]), mean(rewards[-part:])
            said[-1] += f" The first quarter's mean is {first:.4g}, and the last's {last:.4g}."
    if odd := sum(not all(map(math.isfinite, rewards_of(each).values())) for each in episodes):
        said.append(f"Reward: {odd:,} episodes are left out, as theirs isn't a finite number.")
    elif episodes and not found:
        said.append(f"Reward: {_why_none(episodes)}")
    raised: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for episode in episodes:
        for error in episode.errors:
            raised[episode.target, error].append(episode.episode_id)
    for (target, error), ids in sorted(raised.items(), key=lambda item: -len(item[1])):
        said.append(f"Errors ({len(ids):,}): {target} raised {error}, as in the episode {ids[0]}")
    return said


def _why_none(episodes: list[StoredEpisode]) -> str:
    recorded = [each for each in episodes if each.recorded]
    if not recorded and any(each.began for each in episodes):
        return "not recorded. That takes record=True or --record."
    objects = [each.playback for each in recorded if each.playback.is_object and not each.step_method]
    if objects and not any("get_reward" in each.parameters for each in objects):
        return "none, since an object needs a get_reward."
    return "none of these episodes has earned one."
