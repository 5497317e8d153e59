"""Who is to move and what each player has earned, as the `info` of a TextArena or PettingZoo step has them."""

from __future__ import annotations

from typing import Any

from isolate._values.delta import new_text

Player = int | str


def to_move(info: object) -> Player | None:
    """Whose observation it is. In a game whose players move at once, nobody's alone."""
    if not isinstance(info, dict):
        return None
    player = info["standing"].get("agent_selection") if is_of_pettingzoo(info) else info.get("player_id")
    return player if isinstance(player, int | str) else None


def rewards_in(info: Any) -> dict[Player, Any] | None:
    """Return what this step gave each player."""
    rewards = None
    if is_of_pettingzoo(info):  # a parallel game's step has four results, and its reset one
        results = info.get("results")
        rewards = info["standing"].get("rewards") if results is None else results[0] if len(results) > 1 else {}
    elif isinstance(info, dict) and "game_info" in info and "player_id" in info:
        rewards = info.get("rewards")
    return rewards if isinstance(rewards, dict) else None


def forfeits_in(info: object) -> tuple[Player, ...]:
    """Return the players whose invalid move has ended a TextArena game."""
    players = info.get("game_info") if isinstance(info, dict) else None
    if not isinstance(players, dict):
        return ()
    return tuple(player for player, about in players.items() if isinstance(about, dict) and about.get("invalid_move"))


def is_of_pettingzoo(info: object) -> bool:
    return isinstance(info, dict) and isinstance(info.get("standing"), dict) and "agents" in info["standing"]


def order(player: Player | None) -> tuple[int, str]:
    """Seat 2 comes before seat 10."""
    return len(str(player)), str(player)


def as_text(rewards: dict[Player, Any]) -> str:
    texts = {player: f"{each:g}" if isinstance(each, float) else each for player, each in rewards.items()}
    return " ".join(f"{player}:{texts[player]}" for player in sorted(texts, key=order))


class Observations:
    """A TextArena game shows a player all that it has seen before. Any other observation stands alone."""

    def __init__(self) -> None:
        self._latest: dict[Player, str] = {}

    def new_in(self, observation: str, info: object) -> str:
        player = to_move(info)
        if player is None or is_of_pettingzoo(info):
            return observation
        earlier, self._latest[player] = self._latest.get(player, ""), observation
        return new_text(earlier, observation)
