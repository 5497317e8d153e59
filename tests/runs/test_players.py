"""Each player's rewards and chats are told apart, and a chat renders as one that was written by hand."""

import asyncio
import json
import os
from pathlib import Path

import pytest

import isolate
from tests.support import command, play, tiny


def listed(*words):
    return json.loads(command("ls", *words, "--json").stdout)


def exported(folder, out, *words):
    assert command("export", folder, "--out", out, "--messages", "--force", *words).returncode == 0
    return [json.loads(line) for line in out.read_text().splitlines()] if out.suffix == ".jsonl" else None


def test_an_episode_has_each_players_reward_and_who_acted(self_play):
    first, second, *_ = isolate.read_run(self_play)
    assert (first.rewards, second.rewards, first.reward) == ({0: 1, 1: -1}, {0: -1, 1: 1}, None)
    assert [turn.player for turn in first.transcript()] == [None, 0, 1, 0, 1, 0] and first.moves == {0: 3, 1: 2}
    shown = command("show", self_play, "game-1").stdout
    assert "reward: 0:-1 1:1" in shown and "step 6, player 1: action='[5]' -> rewards 0:-1 1:1" in shown


def test_ls_compares_rewards_only_within_a_seat(self_play):
    rows = listed(self_play, "--by", "group", "--max-spread", 0)
    assert [(row["value"], row["player"], row["reward"]) for row in rows] == [(1, 0, 1), (1, 1, -1)]
    rows = listed(self_play, "--by", "group", "--by", "half", "--player", 1, "--sort", "-reward")
    assert [(row["value"], row["reward"]) for row in rows] == [([0, 1], 1), ([0, 0], -1), ([1, 0], -1), ([1, 1], -1)]
    assert "Reward of player 1: mean -0.5" in command("ls", self_play).stdout
    for words in (["--sort", "reward"], ["--min-reward", 0]):
        assert "Choose one with --player" in command("ls", self_play, *words).stderr
    assert "Their players: 0, 1" in command("ls", self_play, "--player", 2).stderr


@pytest.mark.parametrize("words", [["--target", "a", "--target=b"], ["--tag", "half=0", "--tag", "half=1"]])
def test_a_flag_that_is_given_twice_isnt_dropped(self_play, words):
    assert (done := command("ls", self_play, *words)).returncode == 2 and "is given tw" in done.stderr


def test_a_hint_is_true_of_the_run(tmp_path):
    for record, hint in ((False, "not recorded"), (True, "none of these episodes has earned one")):
        with isolate.Runtime(folder := tmp_path / str(record), record=record) as runtime:
            isolate.isolated(Desk, runtime=runtime)().reset()
        assert hint in command("ls", folder).stdout


def test_each_player_has_a_chat_with_only_its_own_view(self_play, tmp_path):
    rows = exported(self_play, out := tmp_path / "run.jsonl", "--tag", "group=0", "--tag", "half=0")
    for player, (row, moves) in enumerate(zip(rows, ("012", "34"), strict=True)):
        assert (row["player"], row["reward"]) == (player, 1 - 2 * player)
        assert f"You are Player {player}" in str(row["messages"]) and f"Player {1 - player} in" not in str(
            row["messages"]
        )
        assert [each["content"][1] for each in row["messages"] if each["role"] == "assistant"] == list(moves)
    assert [row["player"] for row in exported(self_play, out, "--player", 1)] == [1] * 4


@pytest.mark.full
@pytest.mark.parametrize("kind", ["env", "parallel_env"])
def test_the_agents_of_pettingzoo_are_told_apart_too(tmp_path, kind):
    from pettingzoo.classic import rps_v2

    with isolate.Runtime(tmp_path, record=True) as runtime:
        game = getattr(isolate.pettingzoo, kind)(getattr(rps_v2, kind), kwargs={"max_cycles": 2}, runtime=runtime)
        game.reset(seed=1)
        for action in [0, 1, 0, 1, None, None] if kind == "env" else [{"player_0": 0, "player_1": 1}] * 2:
            game.step(action)
    (episode,) = isolate.read_run(tmp_path)
    assert (episode.rewards, episode.reward) == ({"player_0": -2, "player_1": 2}, None)
    for row, action in zip(exported(tmp_path, tmp_path / "run.jsonl"), "01", strict=True):
        assert [each["content"] for each in row["messages"] if each["role"] == "assistant"] == [action] * 2


def test_an_observation_that_stands_alone_is_exported_whole(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        play(runtime.open(tiny("Echo")), 1, said := ["Score: 1", "Score: 10", "Hall\nKey\n", "Hall\n"])
    (row,) = exported(tmp_path, tmp_path / "run.jsonl")
    assert [each["content"] for each in row["messages"][2::2]] == said


@pytest.mark.parametrize("record", [True, False])
def test_a_seat_has_its_own_rewards_beside_a_game_of_one(tmp_path, record):
    with isolate.Runtime(tmp_path, record=record) as runtime:
        play(runtime.open("textarena:TicTacToe-v0"), 1, ["[0]", "[3]", "[1]", "[4]", "[2]"])
        play(runtime.open(tiny("Draws")), 1, ["go"])
    assert [row["reward"] for row in exported(tmp_path, tmp_path / "run.jsonl")][:2] == [1, -1]
    command("export", tmp_path, "--out", out := tmp_path / "seat.jsonl", "--player", 1)
    assert json.loads(out.read_text().splitlines()[0])["reward"] == -1
    assert "has the player '7'" in command("export", tmp_path, "--out", out, "--force", "--player", 7).stderr
    if record:
        assert [row["reward"] for row in listed(tmp_path, "--player", 1)] == [-1]
    else:
        assert "2 episodes are left out" in command("ls", tmp_path, "--min-reward", 0).stderr


class Desk:
    def reset(self):
        return "Book two seats."

    def book(self, seats: int) -> str:
        """Book seats."""
        return "Booked."

    def note(self, text: str) -> str:
        """Take a note."""
        return "Noted."

    def get_reward(self):
        return 1.0


class Tickets:
    def close(self, ticket):
        return "Closed."


def test_a_tool_may_be_named_close(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        isolate.isolated(Tickets, runtime=runtime)().close(7)
    (row,) = exported(tmp_path, tmp_path / "run.jsonl")
    assert row["messages"][1]["tool_calls"][0]["function"] == {"name": "close", "arguments": {"ticket": 7}}
    assert [tool["function"]["name"] for tool in row["tools"]] == ["close"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_chat_renders_in_trls_templates_as_one_written_by_hand(tmp_path, kind):
    import datasets
    import trl
    from transformers.utils.chat_template_utils import render_jinja_template

    calls = [("book", {"seats": 2}), ("note", {"text": "by the window"}), ("no such-tool", {"seats": "2"})]
    chat = [{"role": "user", "content": "Book two seats."}]

    async def record():
        async with isolate.aio.Rollouts(Desk, runtime=runtime) as rollouts:
            await rollouts.start("a")
            for name, arguments in calls:
                call = {"type": "function", "function": {"name": name, "arguments": arguments}}
                chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
                chat.append({"role": "tool", "name": name, "content": await rollouts.call("a", name, arguments)})
            await rollouts.finish("a")
            return [{"type": "function", "function": tool} for tool in rollouts.tools]

    with isolate.Runtime(tmp_path, record=True) as runtime:
        tools = asyncio.run(record())
    exported(tmp_path, out := tmp_path / f"run.{kind}")
    load = datasets.Dataset.from_json if kind == "jsonl" else datasets.Dataset.from_parquet
    (row,) = load(str(out), cache_dir=str(tmp_path / "cache"))
    for name in ("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"):
        template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
        ours, by_hand = (
            render_jinja_template([messages], tools=schemas, chat_template=template, bos_token="")[0]
            for messages, schemas in ((row["messages"], row["tools"]), (chat, tools))
        )
        assert ours == by_hand and "Take a note." in ours[0]


class Sums:
    def add(self, a: float, b: float = 0):
        return a + b

    def die(self):
        os._exit(1)


def test_a_chat_has_the_calls_as_the_model_made_them_and_a_fork_has_the_crashes_before_it(tmp_path):
    async def record():
        async with isolate.aio.Rollouts(Sums, runtime=runtime, checkpoint=1) as rollouts:
            await rollouts.start("parent", big=2**100), await rollouts.call("parent", "die")
            await rollouts.call("parent", "add", '{"b": "4", "a": 3}'), await rollouts.fork("parent", "child")
            await rollouts.call("parent", "die"), await rollouts.fork("child", "grandchild")

    with isolate.Runtime(tmp_path, record=True) as runtime:
        asyncio.run(record())
    rows, calls = exported(tmp_path, tmp_path / "run.jsonl"), ["die {}", "add {'b': '4', 'a': 3}"]
    assert {
        row["tags"]["key"]: [
            "{name} {arguments}".format(**each["tool_calls"][0]["function"]) for each in row["messages"][1::2]
        ]
        for row in rows
    } == {"parent": [*calls, "die {}"], "child": calls, "grandchild": calls}
    assert sorted(len(row["crashes"]) for row in rows) == [0, 0, 2] and rows[0]["tags"]["big"] == str(2**100)


def test_equal_numbers_are_one_group(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Draws")) as session:
        for heat in (1, 1.0, True, 1.5):
            session.reset(1), session.tag(heat=heat)
    assert sorted(row["episodes"] for row in listed(tmp_path, "--by", "heat")) == [1, 1, 2]
