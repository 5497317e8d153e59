"""An episode as a chat, in the form that TRL and `datasets` read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from isolate._runs.episodes import StoredEpisode
from isolate._runs.transcript import REWARD_METHOD, Turn
from isolate._values.delta import new_text
from isolate._values.plain import as_json, as_text
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED, as_result, cleaned

Message = dict[str, Any]


def messages_of(episode: StoredEpisode, turns: Sequence[Turn]) -> list[Message]:
    if not episode.playback.is_object:
        return list(_of_steps(turns))
    return list(_of_conversation(turns) if episode.step_method else _of_tools(episode, turns))


def _of_steps(turns: Sequence[Turn]) -> Iterator[Message]:
    """Each observation has only what is new to its player, since the chat holds the rest."""
    seen: dict[str, str] = {}
    for index, turn in enumerate(turns):
        if index:
            yield {"role": "assistant", "content": as_text(turn.action)}
        text = _error_of(turn, is_lost=turn is turns[-1]) if turn.error else as_text(turn.observation)
        if isinstance(turn.observation, str):
            player = repr(turn.info.get("player_id")) if isinstance(turn.info, dict) else ""
            text, seen[player] = new_text(seen.get(player, ""), text), text
        yield {"role": "user", "content": text}


def _of_tools(episode: StoredEpisode, turns: Sequence[Turn]) -> Iterator[Message]:
    first = "" if not turns or turns[0].observation is None else as_text(turns[0].observation)
    prompt = as_json(episode.task.get("prompt"))
    if _is_chat(prompt) and isinstance(prompt[-1].get("content"), str):  # TRL adds it to the prompt's last message
        yield from [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + first}]
    else:
        yield {"role": "user", "content": (prompt if isinstance(prompt, str) else "") + first}
    for turn in turns[1:]:
        if (name := turn.action["method"]) not in (REWARD_METHOD, "close") and name.isidentifier() and name[0] != "_":
            arguments = as_json(episode.playback.by_name(name, turn.action["args"], turn.action["kwargs"]))
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
            text = (
                _error_of(turn, episode.lost and turn is turns[-1])
                if turn.error
                else cleaned(as_result(turn.observation))
            )
            yield {"role": "tool", "name": name, "content": text}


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
    if turn.error.startswith("The worker "):
        return ENVIRONMENT_FAILED if is_lost else CALL_FAILED
    return re.sub(r"^The environment raised in \S+: ", "", turn.error)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)
