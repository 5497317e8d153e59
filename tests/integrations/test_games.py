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
SLOW = ("Sokoban", "Sudoku", "RushHour", "LogicPuzzle")  # to reset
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


@pytest.fixture(scope="module")
def plain():
    words = [sys.executable, Path(__file__).with_name("plain_script.py")]
    environ = {**os.environ, "PYTHONHASHSEED": "0"}
    with subprocess.Popen(words, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        yield script


@pytest.mark.parametrize("name", GAMES)
def test_an_episode_beside_another_session_equals_the_plain_script(runtime, plain, name):
    if sys.version_info < (3, 12) and name.partition("-")[0] in NEED_3_12:
        with pytest.raises(isolate.SpecError, match=r"needs Python 3\.12"):
            runtime.open(f"textarena:{name}")
        return
    with runtime.open(f"textarena:{name}") as session, runtime.open("textarena:Bandit-v0") as neighbour:
        other, _ = record(session, neighbour, 1, SCRIPTS.get(name))  # an earlier episode is to leave no trace
        trajectory, actions = record(session, neighbour, 2**32 + 5 if name == "Poker-v0" else 123, SCRIPTS.get(name))
        print(json.dumps([name, session.last.seed, session.get("state.num_players"), actions]), file=plain.stdin)
    plain.stdin.flush()
    assert plain.stdout.readline().rstrip("\n") == ascii(trajectory)
    if name in SEEDS_MATTER:
        assert other != trajectory


def long_play(session, seed, actions):
    """Play the actions, and add to them up to sixty. Return what was seen."""
    step, given = session.reset(seed), bool(actions)
    seen = [step.observation]
    session.set("state.error_allowance", 10**6)  # or the built-in policy would lose most games at once
    while not step.done and step.index < (len(actions) if given else 60):
        actions += [] if given else [session.get("@suggest")]
        try:
            step = session.step(actions[step.index])
        except (isolate.EnvError, isolate.StepTimeout) as error:
            return [*seen, type(error).__name__, getattr(error, "raised", None)]
        seen.append((step.observation, step.reward, step.info))
    return seen


@pytest.mark.parametrize(
    "name", [name for name in GAMES if sys.version_info >= (3, 12) or not name.startswith(NEED_3_12)]
)
def test_a_renewed_episode_equals_a_new_process_after_long_play(runtime, name):
    seeds = (
        [0, 0, 1, 1, 0] if name.startswith(SLOW) else [0, 0, 1, 1, 2, 2, 3, 3, 0, 2, 1, 3, 1, 0, 3, 2, 0]
    )  # each pair
    actions = {seed: list(SCRIPTS.get(name, ())) for seed in seeds}
    with runtime.open(isolate.Spec(f"textarena:{name}", renew=False)) as session:
        new = {seed: long_play(session, seed, actions[seed]) for seed in actions}
    with runtime.open(f"textarena:{name}") as session:
        pids = set()
        for seed in seeds:
            assert long_play(session, seed, actions[seed]) == new[seed]
            pids.add(session.pid)
    assert len(pids) == 1


@pytest.mark.parametrize("game", BROKEN)
def test_a_game_that_is_broken_upstream_reports_the_cause(runtime, game):
    with pytest.raises((isolate.SpecError, isolate.EnvError), match=r"\w+Error") as raised:  # noqa: SIM117
        with runtime.open(f"textarena:{SHORTEST[game]}") as session:
            session.reset(1), session.step("[1]")
    assert "Traceback" in str(raised.value.__cause__)
