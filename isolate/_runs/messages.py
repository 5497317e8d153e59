"""An episode as a chat, in the form that TRL and `datasets` read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._runs import seats
from isolate._runs.listing import StoredEpisode
from isolate._runs.seats import Player
from isolate._runs.transcript import REWARD_METHOD, Turn
from isolate._values import inert
from isolate._values.plain import as_json, as_text
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED, as_result, cleaned

Message = dict[str, Any]


def messages_of(episode: StoredEpisode, turns: Sequence[Turn], player: Player | None) -> list[Message]:
    """In a game of several, a chat has only what that player saw and did."""
    if not episode.playback.is_object:
        return list(_of_steps(turns, player))
    return list(_of_conversation(turns) if episode.step_method else _of_tools(episode, turns))


def players_in(turns: Sequence[Turn]) -> list[Player]:
    found = [seats.to_move(turn.info) for turn in turns] + [each for turn in turns for each in turn.rewards or ()]
    return sorted({each for each in found if each is not None}, key=seats.order)


def tools_of(episode: StoredEpisode) -> list[dict[str, Any]] | None:
    """A rollout has the schemas that its model was given. Of any other object, only the names are known."""
    if not episode.playback.is_object or episode.step_method:
        return None
    tools = json.loads(inert.decode(episode.reset_with).get("tools") or "[]") or [
        {"name": name, "description": "", "parameters": {"type": "object", "properties": {each: {} for each in names}}}
        for name, names in episode.playback.parameters.items()
        if name not in ("reset", REWARD_METHOD) and (name != "close" or names)
    ]
    return [{"type": "function", "function": tool} for tool in tools]


def _of_steps(turns: Sequence[Turn], player: Player | None) -> Iterator[Message]:
    """Each observation has only what is new to its player, since the chat holds the rest."""
    seen = seats.Observations()
    for index, turn in enumerate(turns):
        action, observation = turn.action, turn.observation
        has_acted, is_shown = player in (None, turn.player), player in (None, seats.to_move(turn.info))
        if player is not None and turn.player is None and isinstance(action, dict):  # all have moved at once
            has_acted, action = player in action, action.get(player)
        if player is not None and seats.is_of_pettingzoo(turn.info):
            is_shown, observation = player in observation, observation.get(player)
            has_acted &= action is not None  # with which an agent that is done leaves the game
        if index and has_acted:
            yield {"role": "assistant", "content": as_text(action)}
        if turn.error and has_acted:
            yield {"role": "user", "content": _error_of(turn, is_lost=turn is turns[-1])}
        elif is_shown and not turn.error:
            text = seen.new_in(observation, turn.info) if isinstance(observation, str) else as_text(observation)
            yield {"role": "user", "content": text}


def _of_tools(episode: StoredEpisode, turns: Sequence[Turn]) -> Iterator[Message]:
    first = "" if not turns or turns[0].observation is None else as_text(turns[0].observation)
    prompt = as_json(episode.task.get("prompt"))
    if _is_chat(prompt) and isinstance(prompt[-1].get("content"), str):  # TRL adds it to the prompt's last message
        yield from [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + first}]
    else:
        yield {"role": "user", "content": (prompt if isinstance(prompt, str) else "") + first}
    used = [turn for turn in turns[1:] if turn.by_model] or [turn for turn in turns[1:] if _is_a_tools(turn, turns[-1])]
    for turn in used:
        name = turn.action["method"]
        arguments = as_json(episode.playback.by_name(name, turn.action["args"], turn.action["kwargs"]))
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
        if turn.error:
            text = _error_of(turn, episode.lost and turn is turns[-1])
        else:
            is_as_shown = turn.by_model and isinstance(turn.observation, str)
            text = turn.observation if is_as_shown else cleaned(as_result(turn.observation))
        yield {"role": "tool", "name": name, "content": text}


def _is_a_tools(turn: Turn, last: Turn) -> bool:
    """Where the run doesn't say who made a call. A `close` that ends it with no arguments is the trainer's."""
    name, is_bare = turn.action["method"], not (turn.action["args"] or turn.action["kwargs"])
    return (
        name != REWARD_METHOD
        and name.isidentifier()
        and name[0] != "_"
        and not (name == "close" and is_bare and turn is last)
    )


def _of_conversation(turns: Sequence[Turn]) -> Iterator[Message]:
    """SkyRL's prompt and observations are messages already."""
    for turn in turns:
        said = as_json(turn.observation)
        if turn.action is not None:
            yield from ({"role": "assistant", "content": as_text(action)} for action in turn.action["args"][:1])
        elif isinstance(said, list) and said:
            said = said[0]  # `init` also gives metadata
        yield from said if _is_chat(said) else ()


def _error_of(turn: Turn, is_lost: bool) -> str:
    """Return what a trainer shows its model."""
    assert turn.error is not None
    if turn.crashed:
        return ENVIRONMENT_FAILED if is_lost else CALL_FAILED
    return turn.error if turn.shown is None else cleaned(turn.shown)


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)
