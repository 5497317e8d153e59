"""Every TextArena game that runs gives the episode of the plain script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from textarena.envs.registration import ENV_REGISTRY

import isolate

CALL_AN_LLM = ("Debate", "ScenarioPlanning", "TwentyQuestions", "GuessWho")
BROKEN = ("Klondike", "UsedCar", "UsedCarNegotiation", "ScorableGames", "CharacterConclave", "BabyAiText")
NEED_3_12 = ("Checkers", "Chess", "Coup", "IteratedStagHunt", "ReverseTicTacToe", "UltimateTexasHoldem")
SEEDS_MATTER = [
    *("SpellingBee-v0", "WordChains-v0", "Taboo-v0-full", "RushHour-v0", "Bandit-v0", "2048-v0", "Blackjack-v0"),
    *("LiarsDice-v0", "Poker-v0", "KuhnPoker-v0-raw", "LetterAuction-v0-raw", "WordSearch-v0-raw"),
    *("SpiteAndMalice-v0", "Stratego-v0"),
]
# These two loop for ever once invalid moves have put their last player out, so they get valid ones.
SCRIPTS = {"MarketEntryGame-v0": ["[E]"] * 12, "PublicGoodsGame-v0": ["[15]"] * 12}
VARIANTS = [*SEEDS_MATTER, "IteratedStagHunt-v0-randomized", "Blackjack-v0-train"]
SHORTEST = {name.partition("-")[0]: name for name in sorted(ENV_REGISTRY, key=len, reverse=True)}
GAMES = sorted({*(name for game, name in SHORTEST.items() if game not in CALL_AN_LLM + BROKEN), *VARIANTS})


def record(session, neighbour, seed, given=None):
    step = session.reset(seed)
    trajectory, actions = [(step.info["player_id"], step.observation)], []
    while not step.done and len(actions) < (12 if given is None else len(given)):
        actions.append(session.get("@suggest") if given is None else given[len(actions)])
        neighbour.reset(), neighbour.step("[red]")
        try:
            step = session.step(actions[-1])
        except isolate.EnvError as error:
            return [*trajectory, error.raised[0]], actions
        trajectory.append((step.info["player_id"], step.observation))
    return [*trajectory, *([(step.info["rewards"], step.info["game_info"])] if step.done else [])], actions


@pytest.mark.parametrize("name", GAMES)
def test_an_episode_beside_another_session_equals_the_plain_script(runtime, name):
    if sys.version_info < (3, 12) and name.partition("-")[0] in NEED_3_12:
        with pytest.raises(isolate.SpecError, match=r"needs Python 3\.12"):
            runtime.open(f"textarena:{name}")
        return
    with runtime.open(f"textarena:{name}") as session, runtime.open("textarena:Bandit-v0") as neighbour:
        other, _ = record(session, neighbour, 1, SCRIPTS.get(name))  # an earlier episode is to leave no trace
        trajectory, actions = record(session, neighbour, 2**32 + 5 if name == "Poker-v0" else 123, SCRIPTS.get(name))
        arguments = [name, str(session.last.seed), str(session.get("state.num_players")), json.dumps(actions)]
    words = [sys.executable, Path(__file__).with_name("plain_script.py"), *arguments]
    plain = subprocess.run(
        words, env={**os.environ, "PYTHONHASHSEED": "0"}, capture_output=True, text=True, timeout=200
    )
    assert plain.stdout.splitlines()[-1:] == [repr(trajectory)], plain.stderr
    if name in SEEDS_MATTER:
        assert other != trajectory


@pytest.mark.parametrize("game", BROKEN)
def test_a_game_that_is_broken_upstream_reports_the_cause(runtime, game):
    with pytest.raises((isolate.SpecError, isolate.EnvError), match=r"\w+Error") as raised:  # noqa: SIM117
        with runtime.open(f"textarena:{SHORTEST[game]}") as session:
            session.reset(1), session.step("[1]")
    assert "Traceback" in str(raised.value.__cause__)
