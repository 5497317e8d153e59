"""A TextArena game as an object with one tool, for the trainers that take tool classes."""

from __future__ import annotations

from typing import Any

from isolate._spec import Spec, Step
from isolate._values.delta import new_text

GAME_OVER = "The game is over."


def is_game(target: object) -> bool:
    return isinstance(name := target.target if isinstance(target, Spec) else target, str) and name.startswith(
        "textarena:"
    )


def reset_options(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in ("num_players", "lang_mapping") if row.get(name) is not None}


class TextArenaGame:
    """A TextArena game with one tool. In a game of several players, the model makes everyone's moves."""

    def __init__(self) -> None:
        self._seen: dict[int, str] = {}
        self.reward, self.done = 0.0, False

    def move(self, action: str) -> str:
        """Make a move in the game.

        Args:
            action: The move, in the form that the game's rules give.

        Returns:
            What the game says next.
        """
        raise NotImplementedError("it is a step of the game's session")

    def _show(self, step: Step) -> str:
        """Return what is new to the player, since the conversation holds the rest."""
        if not step.index:
            self._seen = {}
        self.reward, self.done, player = float(step.reward), step.done, step.info["player_id"]
        if not isinstance(text := step.observation, str):
            return "\n".join(str(message[1]) for message in text)
        earlier, self._seen[player] = self._seen.get(player, ""), text
        return new_text(earlier, text)
