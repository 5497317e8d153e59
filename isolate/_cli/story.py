"""Prints an episode turn by turn, showing only what is new at each."""

from __future__ import annotations

import reprlib
import textwrap
from collections.abc import Sequence
from typing import Any

from isolate._protocol.failures import printable
from isolate._runs import seats
from isolate._values.delta import new_text
from isolate._values.plain import as_json

_SHOWN = 4000


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return self.repr1(text, level) if isinstance(text := as_json(x), str) else super().repr_int(x, level)

    def repr__Fields(self, x: Any, level: int) -> str:
        return self.repr_dict(x, level)


short = _Short()
short.maxstring = short.maxother = 200
short.maxlist = short.maxdict = 12


def as_call(method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={short.repr(value)}" for name, value in kwargs.items())
    return f"{method}({', '.join([*map(short.repr, args), *named])})"


class Story:
    def __init__(self) -> None:
        self._seen: dict[Any, str] = {}  # by each player

    def tell(self, title: str, result: dict[str, Any]) -> None:
        """`result` has the fields of a step, or an `error`, or neither."""
        flags = "".join(f", {flag}" for flag in ("terminated", "truncated") if result.get(flag))
        reward = "" if result.get("reward") is None else f" -> reward {_shown(result['reward'])}"
        if len(rewards := seats.rewards_in(result.get("info")) or {}) > 1:
            reward = f" -> rewards {seats.as_text(rewards)}"
        print(printable(f"\n{title}{reward}{flags}"))
        text = result.get("error") or ("" if result.get("observation") is None else self._new_in(result))
        if len(text) > _SHOWN:  # a game's latest board is at the end
            text = f"{text[: _SHOWN // 2]}\n[...]\n{text[-_SHOWN // 2 :]}"
        if text := text.strip("\n"):
            print(textwrap.indent(printable(text), "    "))

    def _new_in(self, result: dict[str, Any]) -> str:
        observation, info = result["observation"], result.get("info")
        if not isinstance(observation, str):
            return str(as_json(observation))
        player = seats.to_move(info)
        earlier, self._seen[player] = self._seen.get(player, ""), observation
        return new_text(earlier, observation)


def _shown(reward: Any) -> Any:
    return reward if isinstance(reward, float) else as_json(reward)
