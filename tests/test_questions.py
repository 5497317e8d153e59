"""A trainer's questions about a run: which groups, which task, where a branch left, and what the chats were."""

import asyncio
import collections
import contextlib
import dataclasses
import datetime
import json
import os
import pty
import random
import subprocess
import sys

import pytest

import isolate
from isolate._values import delta
from isolate._values.results import CALL_FAILED
from tests.envs import Base
from tests.support import command, evaluates, play, tiny
from tests.tools import Database, Notes


@pytest.fixture(scope="module")
def run(tmp_path_factory, private_state_home):
    """Four groups of three. Only in group 1 do the rewards differ, and in group 3 calls fail."""

    async def roll_out():
        async with isolate.aio.Rollouts(Notes, runtime=runtime, checkpoint=1) as rollouts:
            for group, member in ((group, member) for group in range(4) for member in range(3)):
                await rollouts.start(0, group=group, task=f"T-{group}")
                await rollouts.call(0, "add", {"text": "pear", "times": 1 + member if group == 1 else group})
                if group == 3 and member:
                    await rollouts.call(0, "fail", {"how": "segfault" if member == 1 else "raise"})
                await rollouts.finish(0)

    with isolate.Runtime(folder := tmp_path_factory.mktemp("run"), record=True) as runtime:
        asyncio.run(roll_out())
    return folder


def listed(*words):
    return json.loads(command("ls", *words, "--json").stdout)


def test_one_command_finds_the_groups_that_learned_nothing(run):
    assert [row["value"] for row in listed(run, "--by", "group", "--max-spread", 0)] == [0, 2, 3]
    assert listed(run, "--by", "group", "--sort", "-spread", "--limit", 1) == [
        {"value": 1, "tags": {"group": 1}, "episodes": 3, "reward": 2, "spread": 2, "crashes": 0}
    ]
    table = command("ls", run, "--by", "task", "--sort", "-crashes").stdout.splitlines()
    assert [line.split() for line in table[:2]] == [
        ["task", "episodes", "reward", "spread", "crashes"],
        ["T-3", *"3301"],
    ]
    assert "group, key, task" in command("ls", run, "--by", "gruop").stderr


def test_episodes_are_sorted_limited_and_chosen_by_reward_and_error(run):
    assert [row["reward"] for row in listed(run, "--sort", "-reward", "--max-reward", 2, "--limit", 5)] == [
        2,
        2,
        2,
        2,
        1,
    ]
    assert len(listed(run, "--min-reward", 3)) == 4 and listed(run, "--error", "KeyError") == []
    assert [row["errors"] for row in listed(run, "--error", "*")] == [["ValueError"]]
    assert "one of episode, target" in command("ls", run, "--sort", "colour").stderr


def test_in_a_terminal_a_long_listing_leads_with_its_summary(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Constant", reuse_worker=True)) as session:
        for seed in range(50):
            session.reset(seed)
    screen, far_end = pty.openpty()
    words = [sys.executable, "-m", "isolate", "ls", tmp_path]
    with subprocess.Popen(words, stdout=far_end, stderr=subprocess.DEVNULL), open(screen, "rb") as shown:
        os.close(far_end)
        lines = [shown.readline() for _ in range(54)]
    assert lines[0].startswith(b"50 episodes") and command("ls", tmp_path).stdout.startswith("episode")


def test_show_takes_a_prefix_and_has_the_task_the_calls_and_the_branch_and_keeps_arguments_back(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        tool = isolate.isolated(Database, runtime=runtime)(mode="memory")
        tool.reset(seed=1, task="T-17"), tool.add("pear")
        session = isolate.session_of(tool)
        trunk, point = session.episode_id, session.snapshot()
        session.restore(point), tool.add("fig", times=2)
        copied = command("replay", session.journal, "--copy-to", tmp_path / "copy.journal")
    shown = command("show", tmp_path, session.episode_id[:10]).stdout
    parts = [
        "task: task='T-17'",
        "step 1: add('pear')",
        f"after step 1, it leaves {trunk}",
        "step 2: add('fig', times=2)",
    ]
    assert sorted(parts, key=shown.index) == parts and "memory" not in shown
    assert "mode='memory'" in command("show", tmp_path, trunk, "--arguments").stdout
    assert "2 episodes start with" in command("show", tmp_path, "").stderr
    command("export", tmp_path, "--out", out := tmp_path / "run.jsonl", "--messages")
    row = json.loads(out.read_text().splitlines()[-1])
    assert (row["task"], row["branched_at"]) == ({"task": "T-17"}, 1) and "memory" not in str(row)
    assert row["messages"][3]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"text": "fig", "times": 2}}
    replayed = command("replay", tmp_path / "copy.journal", "--force", "--kwarg", "mode=memory")
    assert copied.returncode == 0 and "Verified: 2" in replayed.stdout


def test_messages_are_what_the_model_saw(run, tmp_path):
    command("export", run, "--out", out := tmp_path / "run.jsonl", "--messages", "--tag", "group=3")
    chats = [json.loads(line)["messages"] for line in out.read_text().splitlines()]
    assert [each["role"] for each in chats[1]] == ["user", "assistant", "tool", "assistant", "tool"]
    assert [chat[-1]["content"] for chat in chats] == ["Noted.", CALL_FAILED, "ValueError: asked to"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_trls_sft_trainer_trains_on_them(run, tmp_path, kind):
    import datasets
    from trl import SFTConfig, SFTTrainer

    from tests.integrations.tiny_model import tiny_model

    command("export", run, "--out", out := tmp_path / f"run.{kind}", "--messages")
    load = datasets.Dataset.from_json if kind == "jsonl" else datasets.Dataset.from_parquet
    model, tokenizer = tiny_model()
    config = SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    trainer = SFTTrainer(
        model, config, train_dataset=load(str(out), cache_dir=str(tmp_path)), processing_class=tokenizer
    )
    text = tokenizer.decode(trainer.train_dataset[3]["input_ids"])
    assert '{"name": "add", "arguments": {"text": "pear", "times": 1}}' in text and "Noted." in text
    assert trainer.train().training_loss > 0


@dataclasses.dataclass(frozen=True)
class Cell:
    x: int


def test_odd_values_read_back_as_they_were_seen_and_stop_no_export(tmp_path):
    class Odd(Base):
        def observe(self, action=None):
            dates = {datetime.date(2020, 1, day): day for day in (1, 2)}
            kept = collections.defaultdict(int, wood=2), collections.deque([1], 3)
            return [*kept, dates, {Cell(1)}, {Cell(2): 0}, {1: "a", "1": "b"}, 1 << 20_000]

    with isolate.Runtime(tmp_path, record=True) as runtime:
        runtime.open(Odd).reset(1, "odd")
    command("export", tmp_path, "--out", tmp_path / "run.jsonl")
    seen = json.loads((tmp_path / "run.jsonl").read_text())["transcript"][0]["observation"]
    assert seen[:2] == [{"wood": 2}, [1]] and seen[3] == [{"x": 1}] and int(seen[6], 16) == 1 << 20_000
    assert [list(seen[at].values()) for at in (2, 4, 5)] == [[1, 2], [0], ["a", "b"]]
    assert "'wood': 2" in command("show", tmp_path, "odd").stdout


def test_a_live_run_is_read_whole_though_its_journals_are_renamed_meanwhile(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        sessions = [runtime.open(evaluates("random.random()", reuse_worker=True)) for _ in range(3)]
        seen = {
            step.episode_id: step.observation for seed in range(2) for each in sessions for step in [each.reset(seed)]
        }
        reading, read = isolate.read_run(tmp_path), {}
        for episode in reading:
            runtime.reset_many((session, 9) for session in sessions if len(read) < 6)
            read[episode.episode_id] = next(episode.transcript()).observation
    assert seen.items() <= read.items()


def test_recording_searches_an_observation_in_proportion_to_its_size():
    class Counted(bytes):
        searched = 0

        def find(self, probe, start=0, end=None):
            found = super().find(probe, start, end)
            Counted.searched += (min(end or len(self), len(self)) if found < 0 else found) - start
            return found

    rng = random.Random(0)
    rows = [b"row %f" % rng.random() * 2 for _ in range(40_000)]
    old, new = (
        b"\n".join(rows),
        b"\n".join(b"new %f" % rng.random() * 3 if at % 50 == 0 else row for at, row in enumerate(rows)),
    )
    pieces = delta.pieces(Counted(old), new)
    assert delta.joined(old, pieces) == new and Counted.searched < 30 * len(old)
    assert sum(len(piece) for piece in pieces if isinstance(piece, bytes)) < len(new) / 4


def test_a_transcript_has_what_the_caller_added_to_a_game(tmp_path):
    import textarena

    with isolate.Runtime(tmp_path, record=True) as runtime:
        game = isolate.textarena.make("TicTacToe-v0", runtime=runtime)
        game.reset(2, seed=1)
        game.state.add_observation(message="A hint.", observation_type=textarena.ObservationType.GAME_MESSAGE)
        seen = game.get_observation()[1]
    assert "A hint." in seen == next(next(isolate.read_run(tmp_path)).transcript()).observation


def test_a_step_that_is_retried_is_one_crash(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Draws", replayable=True)) as session:
        play(session, 1, ["go"])
        for action in ("segfault", "segfault", "os._exit"):
            with contextlib.suppress(isolate.WorkerDied):
                session.step(action)
    assert len(next(isolate.read_run(tmp_path)).crashes) == 2
