"""A run as one HTML page. Its curves count every episode, and it holds as many groups and transcripts as fit."""

from __future__ import annotations

import collections
import json
import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2

from isolate._protocol.failures import printable
from isolate._runs import curves, seats, summary
from isolate._runs.listing import StoredEpisode
from isolate._runs.transcript import Turn
from isolate._values.plain import as_text
from isolate._values.results import cleaned
from isolate.errors import EncodeError, JournalError

_GROUP_BYTES, _CRASH_BYTES, _TRANSCRIPT_BYTES, _ONE_GROUP_BYTES = 5 << 20, 2 << 20, 9 << 20, 3 << 20
_MOST_ROLLOUTS, _MOST_TURNS, _MOST_CHARS, _MOST_LINES = 64, 300, 2000, 50
_SECONDS = 60.0  # for transcripts, some of which may have to be replayed

Group = list[StoredEpisode]


def page_of(title: str, episodes: list[StoredEpisode], x: str | None, tags: Sequence[str], player: str | None) -> str:
    groups = summary.grouped(episodes, tags) if tags else _by_seed(episodes)
    by_worth = _by_worth(groups)
    rows = sorted(_as_many_as_fit((_row(number, groups[number], tags) for number in by_worth), _GROUP_BYTES))
    crashes = [[each.episode_id, crash.cause, crash.command] for each in episodes for crash in each.crashes]
    data: dict[str, Any] = {
        "names": list(tags) or ["target", "seed"],
        "groups": rows,
        "transcripts": _transcripts({number: groups[number] for number in by_worth[: len(rows)]}),
        "crashes": _as_many_as_fit(crashes, _CRASH_BYTES),
    }
    counted = [each for each in episodes if x is None or each.tags.get(x) is not None]
    loader = jinja2.FileSystemLoader(os.path.join(os.path.dirname(__file__), "templates"))
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return templates.get_template("page.html").render(
        title=printable(title),
        lines=[curves.label_of(printable(line), 500) for line in summary.lines(episodes)[:_MOST_LINES]],
        player=player,
        x=x,
        charts=curves.charts(counted, x, player),
        data=data,
        counts={
            "episodes": len(episodes),
            "counted": len(counted),
            "groups": len(groups),
            "crashes": len(crashes),
            "held": sum(len(each["rollouts"]) for each in data["transcripts"].values()),
        },
        most={"rollouts": _MOST_ROLLOUTS, "turns": _MOST_TURNS, "chars": _MOST_CHARS},
    )


def _by_seed(episodes: list[StoredEpisode]) -> list[Group]:
    groups: dict[tuple[str, int | None], Group] = collections.defaultdict(list)
    for episode in episodes:
        groups[episode.target, episode.seed].append(episode)
    return list(groups.values())


def _row(number: int, group: Group, tags: Sequence[str]) -> list[Any]:
    """A browser's numbers end at 2**53, so a larger one goes as text."""
    values: list[Any] = [group[0].tags.get(tag) for tag in tags] or [group[0].target, group[0].seed]
    values = [
        each if type(each) in (int, float) and abs(each) < 2**53 else curves.label_of(each, 80) for each in values
    ]
    own = summary.rows_of(group)
    rewards = [[row.get("player"), row["reward"], row["spread"]] for row in own]
    return [number, values, len(group), own[0]["crashes"], rewards]


def _size_of(value: object) -> int:
    return len(jinja2.utils.htmlsafe_json_dumps(value))


def _as_many_as_fit(items: Iterable[Any], room: int) -> list[Any]:
    kept = []
    for item in items:
        if (room := room - _size_of(item) - 2) < 0:
            break
        kept.append(item)
    return kept


def _by_worth(groups: list[Group]) -> list[int]:
    """Return their numbers, so that any start of the list is from all over the run, and up to half with a crash."""
    numbers = random.Random(0).sample(range(len(groups)), len(groups))
    crashed = [number for number in numbers if any(each.crashes for each in groups[number])]
    places = {number: 2 * at + 1 for at, number in enumerate(numbers)} | {n: 2 * at for at, n in enumerate(crashed)}
    return sorted(places, key=places.__getitem__)


def _transcripts(groups: dict[int, Group]) -> dict[int, dict[str, Any]]:
    held, room, deadline = {}, _TRANSCRIPT_BYTES, time.monotonic() + _SECONDS
    for number in groups:
        group = _side_by_side(groups[number], deadline)
        if (room := room - _size_of(group) - 16) < 0 or not group["rollouts"]:
            break
        held[number] = group
    return held


def _side_by_side(group: Group, deadline: float) -> dict[str, Any]:
    whole: list[list[int]] = []  # a digest of each turn, from before it is cut

    def rollouts() -> Iterator[dict[str, Any]]:
        for episode, depth in _parents_first(group)[:_MOST_ROLLOUTS]:
            if time.monotonic() > deadline:
                return
            try:
                turns = list(_as_texts(episode))
            except (EncodeError, JournalError, RecursionError) as error:
                turns, episode.note = [], str(error)
            whole.append([hash(json.dumps(turn)) for turn in turns])
            cut = [[cleaned(text, _MOST_CHARS) for text in turn] for turn in turns[:_MOST_TURNS]]
            rewards = summary.rewards_of(episode)
            yield {
                "id": episode.episode_id,
                "depth": depth,
                "branch": episode.branched and [episode.branched[0].parent, episode.branched[0].step],
                "outcome": episode.outcome,
                "reward": f"{rewards[None]:g}" if None in rewards else seats.as_text(episode.rewards or {}),
                "note": episode.note and cleaned(episode.note, _MOST_CHARS),
                "length": len(turns),
                "turns": _as_many_as_fit(cut, _ONE_GROUP_BYTES // min(len(group), _MOST_ROLLOUTS)),
            }

    held = list(rollouts())
    longest = max(map(len, whole), default=0)
    differs = next((at for at in range(longest) if len({tuple(each[at : at + 1]) for each in whole}) > 1), None)
    return {"rollouts": held, "differs": differs}


def _parents_first(group: Group) -> list[tuple[StoredEpisode, int]]:
    """Return each episode with its depth, and its branches straight after it."""
    latest: dict[str | None, StoredEpisode] = {}  # an id may be used again, and the group is in the order of starts
    children: dict[int, Group] = collections.defaultdict(list)
    for episode in group:
        children[id(latest.get(episode.parent))].append(episode)
        latest[episode.episode_id] = episode
    ordered, pending = [], [(each, 0) for each in reversed(children[id(None)])]
    while pending:
        episode, depth = pending.pop()
        ordered.append((episode, depth))
        pending += ((each, depth + 1) for each in reversed(children[id(episode)]))
    return ordered


def _as_texts(episode: StoredEpisode) -> Iterator[list[str]]:
    """Yield who acted, the action, what was new after it, the reward and the error."""
    seen = seats.Observations()
    for turn in episode.transcript():
        text = "" if turn.observation is None else as_text(turn.observation)
        text = seen.new_in(text, turn.info) if isinstance(turn.observation, str) else text
        who = "" if turn.player is None or not episode.is_of_several else f"player {turn.player}"
        yield [who, _action_of(turn, episode), text, _reward_of(turn), turn.error or ""]


def _action_of(turn: Turn, episode: StoredEpisode) -> str:
    if turn.action is None or not episode.playback.is_object:
        return "" if turn.action is None else as_text(turn.action)
    named = episode.playback.by_name(turn.action["method"], turn.action["args"], turn.action["kwargs"])
    return f"{turn.action['method']}({', '.join(f'{name}={as_text(value)}' for name, value in named.items())})"


def _reward_of(turn: Turn) -> str:
    if len(turn.rewards or ()) > 1:
        return seats.as_text(turn.rewards or {})
    text = as_text(turn.reward)
    return "" if turn.reward is None or (text in ("0", "0.0") and not turn.terminated) else text
