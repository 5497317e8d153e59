"""Finds, among a state folder's journals, the rollouts that a trainer can go on with."""

from __future__ import annotations

import json
import os

from isolate import _journal as journal
from isolate._protocol import messages as p
from isolate._runs.episodes import Run
from isolate._runs.transcript import Playback
from isolate.errors import ConfigError, UnknownEpisode


def resumable(journals: str, owner: str, wanted: p.FindResumable) -> list[p.Resumable]:
    """Return the latest episode of each key, oldest first."""
    latest: dict[str, p.Resumable | None] = {}
    run = Run(os.path.dirname(journals), on_damage=lambda problem: None)
    ours = (each for each in run if each.has_own_key and _is_wanted(each.playback, owner, wanted))
    for episode in sorted(ours, key=lambda each: each.started):
        latest.pop(key := json.dumps(episode.tags["key"]), None)
        is_there = episode.playback.replayable and episode.began and os.path.dirname(episode.journal) == journals
        latest[key] = p.Resumable(key, episode.episode_id, episode.finished) if is_there else None
    return [each for each in latest.values() if each is not None]


def _is_wanted(playback: Playback, owner: str, wanted: p.FindResumable) -> bool:
    return (
        playback.owner == owner
        and playback.target == wanted.target
        and playback.built_with in (None, wanted.built_with)
    )


def point_of(path: str, calls: int | None, *, fsync: bool) -> p.Point:
    """Return the place in a rollout's journal that lies after so many of its model's calls, or after all."""
    if not os.path.exists(path):
        raise UnknownEpisode("Its journal has been removed.")
    with journal.Reader(path) as reader:
        seq = size = made = 0
        for record in reader:
            if isinstance(record, journal.Executed):
                call = record.call
                is_reward = isinstance(call, p.Invoke) and call.path == "get_reward"
                if is_reward or (journal.is_the_models(call) and made == calls):
                    break
                seq, size, made = seq + 1, reader.position, made + journal.is_the_models(call)
            elif isinstance(record, journal.NewHolder):
                size = reader.position
        if calls not in (None, made):
            raise ConfigError(f"The rollout's journal has only {made} calls, so it can't go on after {calls}.")
        name = journal.keep(path, reader.file.fd, os.fstat(reader.file.fd).st_size, fsync=fsync)
        return p.Point(journal.new_name(), seq, p.Parent(name, size), recall=True)
