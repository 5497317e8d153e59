"""Reading a run: `read_run`, `isolate ls`, `show` and `export`."""

import contextlib
import fractions
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import isolate
from isolate import _journal as journal
from isolate._values import delta
from tests.envs import Base, Repl
from tests.support import ROOT, command, evaluates, kill, play, script, seen, tiny

COLUMNS = [f"[col {column}]" for column in (0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4)]
MARKUP = "[red]\x1b[2J\x07"


class Bomb:
    def __reduce__(self):
        return fractions.Fraction, (1, 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory, private_state_home):
    """A folder, and what its sessions saw."""
    folder, saw = tmp_path_factory.mktemp("run"), {}
    with isolate.Runtime(folder, record=True) as runtime:
        with runtime.open("textarena:ConnectFour-v0") as game:
            game.reset(1, "first")
            saw["game"] = play(game, 2, COLUMNS[:6], episode_id="game")
            game.tag(group=3, note=MARKUP), kill(game.pid)
            with game.fork()[0] as fork:
                saw["fork"] = fork.episode_id
                fork.tag(branch="left"), fork.step(COLUMNS[6])
            saw["game"] += [(step.index, step.observation) for step in map(game.step, COLUMNS[6:])]
        with runtime.open(tiny("Echo")) as session:
            play(session, 3, ["eval:time.time()", Bomb(), MARKUP, "end"], episode_id=MARKUP)
            saw["clock"] = session.last
        with runtime.open(tiny("Draws", replayable=True)) as session:
            for name in ("crash", "again"):
                with contextlib.suppress(isolate.WorkerDied):
                    play(session, 4, ["go", "segfault"], episode_id=name)
        with contextlib.suppress(isolate.WorkerDied):
            runtime.open(tiny("Draws", {"moment": "reset", "kind": "os._exit"})).reset(5, "stillborn")
        tools = isolate.isolated(Repl, runtime=runtime)()
        tools.reset(seed=6), tools.run("x = 2"), tools.get_reward()
    return folder, saw


def by_id(folder):
    return {episode.episode_id: episode for episode in isolate.read_run(folder)}


def test_each_episode_is_listed_in_order_with_its_facts(run):
    folder, saw = run
    rows = [(each.seed, each.steps, each.reward, each.outcome, each.parent) for each in isolate.read_run(folder)]
    assert rows == [
        (1, 0, 0.0, "unfinished", None),
        *sorted([(2, 12, None, "unfinished", None), (2, 7, None, "unfinished", "game")], key=rows.index),
        (3, 4, 4.0, "done", None),
        *[(4, 1, 1.0, "crashed", None)] * 2,
        (6, 1, 1.0, "done", None),
        (5, 0, None, "crashed", None),
    ]
    episodes = by_id(folder)
    assert episodes["game"].tags == {"group": 3, "note": MARKUP} and episodes["first"].tags == {}
    assert episodes[saw["fork"]].tags == {"group": 3, "note": MARKUP, "branch": "left"}
    assert episodes["first"].started < episodes["game"].started < episodes[saw["fork"]].started


def test_a_transcript_has_what_was_seen_in_linear_space(run):
    folder, saw = run
    game = by_id(folder)["game"]
    turns = list(game.transcript())
    assert [(turn.action, turn.observation) for turn in turns] == list(
        zip([None, *COLUMNS], [step[1] for step in saw["game"]], strict=True)
    )
    assert os.path.getsize(game.journal) < sum(len(turn.observation) for turn in turns) / 2
    crashed = list(by_id(folder)["stillborn"].transcript())
    assert [turn.error for turn in crashed] == ["The worker exited with code 7."]


@given(st.lists(st.binary(max_size=200), max_size=8), st.binary(max_size=60), st.integers(0, 9))
def test_pieces_give_the_value_back(chunks, added, at):
    old, new = b"".join(chunks), b"".join([*chunks[:at], added, *chunks[at + 1 :]])
    assert delta.joined(old, delta.pieces(old, new)) == new


def test_reading_imports_no_environment_opens_no_pickle_and_changes_nothing(run):
    def listing():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in run[0].rglob("*")}

    source = """
        import isolate, sys
        sys.addaudithook(lambda event, _: event in ("pickle.find_class", "fcntl.flock") and print(event))
        turns = [turn for each in isolate.read_run(sys.argv[1]) for turn in each.transcript()]
        print([each.observation for each in turns if "pickled" in str(each.action)], end=" ")
        print({"textarena", "tests"} & {*sys.modules})
    """
    before = listing()
    with script(source, run[0]) as reader:
        assert reader.stdout.read() == "['<pickled Fraction>'] set()\n"
    assert listing() == before


def test_ls_sums_up_filters_and_names_a_command_that_reproduces_each_crash(run):
    listed = command("ls", run[0]).stdout
    assert "8 episodes: 2 done, 3 unfinished, 3 crashed." in listed and "highest 4" in listed
    assert "\x1b" not in listed and "\x07" not in listed and "[red]\\x1b[2J" in listed
    lines = listed.splitlines()
    assert lines[-4].startswith("Crashes (2)") and "SIGSEGV" in command(*shlex.split(lines[-3])[1:]).stdout
    chosen = command("ls", run[0], "--json", "--tag", "group=3", "--target", "textarena:*", "--outcome", "unfinished")
    assert [row["episode_id"] for row in json.loads(chosen.stdout)] == ["game", run[1]["fork"]]


def test_show_and_replay_print_what_is_new_at_each_step(run):
    folder, saw = run
    last_row = [line for line in saw["game"][-1][1].splitlines() if line.strip() and set(line) <= set("XO. ")][-2]
    for shown in (command("show", folder, "game").stdout, command("replay", by_id(folder)["game"].journal).stdout):
        assert shown.count("You are Player") == 2 and last_row in shown and "\x1b" not in shown


def test_a_wrong_folder_or_id_is_named(run, tmp_path):
    unknown = command("show", run[0], "nobody")
    assert unknown.returncode == 2 and "no episode 'nobody'" in unknown.stderr
    for folder, said in ((tmp_path, "no `journals` folder"), (tmp_path / "none", "not a folder")):
        with pytest.raises(isolate.ConfigError, match=said):
            isolate.read_run(folder)


def test_damage_is_reported_by_name_and_the_rest_is_read(run, tmp_path, caplog):
    episodes = by_id(folder := shutil.copytree(run[0], tmp_path / "copy"))
    os.truncate(cut := episodes["game"].journal, os.path.getsize(cut) - 3)
    with open(damaged := episodes["first"].journal, "r+b") as file:
        file.seek(40), file.write(b"????")
    left = by_id(folder)
    assert left.keys() == episodes.keys() - {"first"} and left["game"].steps == 11
    assert cut in caplog.text and damaged in caplog.text


def test_export_writes_a_whole_file_and_overwrites_none_unasked(run, tmp_path):
    out = tmp_path / "run.jsonl"
    assert command("export", run[0], "--out", out, "--outcome", "done").returncode == 0
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [turn["action"] for turn in rows[1]["transcript"]][:2] == [
        None,
        {"method": "run", "args": ["x = 2"], "kwargs": {}},
    ]
    assert "--force" in command("export", run[0], "--out", out).stderr and len(out.read_text().splitlines()) == 2
    assert command("export", tmp_path, "--out", out, "--force").returncode == 2 and os.listdir(tmp_path) == [out.name]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_export_loads_in_pandas_and_in_datasets(run, tmp_path, kind):
    import datasets
    import pandas as pd

    out = tmp_path / f"run.{kind}"
    assert command("export", run[0], "--out", out).returncode == 0
    frame = pd.read_json(out, lines=True) if kind == "jsonl" else pd.read_parquet(out)
    load = datasets.Dataset.from_json if kind == "jsonl" else datasets.Dataset.from_parquet
    for rows in (frame.to_dict("records"), list(load(str(out), cache_dir=str(tmp_path)))):
        (game,) = (row for row in rows if row["episode_id"] == "game")
        assert len(rows) == 8 and [turn["observation"] for turn in game["transcript"]] == [
            step[1] for step in run[1]["game"]
        ]


def test_with_no_recording_a_transcript_is_replayed_or_says_why_not(tmp_path):
    with isolate.Runtime(tmp_path) as runtime:
        kept = runtime.open(evaluates("random.random()", replayable=True, reuse_worker=True))
        steps = [play(kept, seed, ["go"], episode_id=f"kept {seed}") for seed in (1, 2)]
        play(runtime.open(tiny("Draws")), 1, ["go"], episode_id="unrepeatable")
        play(runtime.open(tiny("Echo", replayable=True)), 1, [Bomb()], episode_id="pickled")
        episodes = by_id(tmp_path)  # beside the live run
    assert [turn.observation for turn in episodes["kept 2"].transcript()] == [step[1] for step in steps[1]]
    for name, why in (("unrepeatable", "isn't replayable"), ("pickled", "pickle")):
        assert [turn.observation for turn in episodes[name].transcript()] == [None, None] and why in episodes[name].note
    assert episodes["kept 2"].reward is None


def test_a_large_argument_is_replayed_unless_it_holds_a_pickle(tmp_path):
    with isolate.Runtime(tmp_path) as runtime:
        for name, setup in (("plain", ""), ("pickled", fractions.Fraction(1, 3))):
            kwargs = {"moment": ["x" * 10**5, setup]}
            steps = play(runtime.open(tiny("Draws", kwargs, replayable=True)), 1, ["go"], episode_id=name)
    plain, pickled = (
        [turn.observation for turn in by_id(tmp_path)[name].transcript()] for name in ("plain", "pickled")
    )
    assert (plain, pickled) == ([step[1] for step in steps], [None, None])


def test_huge_rewards_and_an_id_that_isnt_text_dont_stop_a_command(tmp_path):
    class Rich(Base):
        def step(self, action):
            return 0, action, True, False, {}

    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(Rich) as session:
        for reward in (1e308, 1e308, 2**2000):
            play(session, 1, [reward])
    assert "mean 1e+308" in command("ls", tmp_path).stdout
    assert "has no episode" in command("show", tmp_path, "\udcff").stderr


def test_a_released_folder_is_read(tmp_path):
    episode = by_id(ROOT / "tests" / "fixtures" / "f5dbda1" / "broker" / "state")["c-rand"]
    assert [turn.action for turn in episode.transcript()] == [None, "go"] and episode.note is None


def test_tags_are_json_and_need_an_episode_and_a_recording_needs_a_folder(client):
    with client.open(tiny("Draws")) as session:
        with pytest.raises(isolate.EpisodeOver):
            session.tag(step=1)
        play(session, 1, ["end"]), session.tag(step=1)
        for wrong in (object(), float("nan"), "x" * 10**5):
            with pytest.raises(isolate.ConfigError, match="JSON"):
                session.tag(step=wrong)
    with pytest.raises(isolate.ConfigError, match="state_dir"):
        isolate.Runtime(record=True)


def test_a_transcript_has_the_call_that_crashed_and_the_commands_count_steps_alike(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        tools = isolate.isolated(Repl, runtime=runtime, checkpoint=1)()
        tools.reset(seed=1)
        for code in ("1/0", "os._exit(3)", "x = 1", "x = 2"):
            with contextlib.suppress(ZeroDivisionError, isolate.WorkerDied):
                tools.run(code)
    (episode,) = isolate.read_run(tmp_path)
    turns = [(turn.action["args"], bool(turn.error)) for turn in list(episode.transcript())[1:]]
    assert turns == [(["1/0"], True), (["os._exit(3)"], True), (["x = 1"], False), (["x = 2"], False)]
    shown, replayed = (
        subprocess.check_output([sys.executable, "-m", "isolate", *words], text=True)
        for words in (["show", tmp_path, episode.episode_id], ["replay", episode.journal, "--force", "--until", "1"])
    )
    assert episode.steps == 2 and "step 1: run('x = 1')" in shown
    assert "Verified: 1 steps" in replayed and "x = 1" in replayed and "x = 2" not in replayed


@pytest.mark.parametrize("record", [True, False])
def test_episodes_that_share_a_journal_are_read_in_one_pass_or_in_any_order(tmp_path, record):
    built = tmp_path / "built"
    spec = evaluates("random.random()", f"open({str(built)!r}, 'a').write('.')", replayable=True, reuse_worker=True)
    with isolate.Runtime(tmp_path, record=record) as runtime, runtime.open(spec) as session:
        seen = [[step[1] for step in play(session, seed, ["go"] * seed)] for seed in range(4)]
    built.write_text("")
    episodes = list(isolate.read_run(tmp_path, replay=True))
    assert [[turn.observation for turn in each.transcript()] for each in episodes] == seen
    assert built.read_text() == ("" if record else ".")
    assert [[turn.observation for turn in episodes[at].transcript()] for at in (2, 0, 3, 3)] == [
        seen[at] for at in (2, 0, 3, 3)
    ]
    with open(episodes[0].journal, "r+b") as file:
        file.seek(-3, os.SEEK_END), file.write(b"???")
    assert [[turn.observation for turn in each.transcript()] for each in isolate.read_run(tmp_path)] == seen[:3]


def test_a_large_journal_goes_on_in_a_new_file_and_is_read_and_recovered_whole(tmp_path):
    spec = evaluates("random.random()", "import isolate._journal as j; j.MAX_FILE = 5000", replayable=True)
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(spec) as session:
        played = play(session, 1, ["go"] * 400)
        kill(session.pid)
        played.append(seen(session.step("go")))
    (episode,) = isolate.read_run(tmp_path)
    assert [turn.observation for turn in episode.transcript()] == [step[1] for step in played]
    assert len(os.listdir(tmp_path / "parents")) > 3 and os.path.getsize(episode.journal) < 15_000


def test_a_journal_that_an_earlier_release_sealed_says_so_to_the_reader(tmp_path, caplog):
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(evaluates()) as session:
        play(session, 1, ["go"])
    with open(session.journal, "ab") as file:
        file.write(journal.pack(journal.Sealed()))
    assert [episode.steps for episode in isolate.read_run(tmp_path)] == [1] and "limit of its size" in caplog.text


def test_ls_matches_tags_as_typed_and_counts_errors_and_rewards_that_are_no_numbers(tmp_path):
    class Graded(Base):
        def step(self, action):
            return 0, eval(action), False, False, {}

    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(Graded) as session:
        for tag, reward in (("1.10", "1"), ("1.1", "{'style': 1}"), (1, "1 / 0"), (True, "3")):
            session.reset(1, repr(tag)), session.tag(v=tag)
            with contextlib.suppress(isolate.EnvError):
                session.step(reward)
    for text, found in (("1.10", "'1.10'"), ("1", "1"), ("true", "True")):
        rows = json.loads(command("ls", tmp_path, "--json", "--tag", f"v={text}").stdout)
        assert [row["episode_id"] for row in rows] == [found]
    listed = command("ls", tmp_path).stdout
    assert "mean 1.333" in listed and "1 episodes are left out" in listed
    assert "raised ZeroDivisionError, as in the episode 1\n" in listed


@pytest.mark.full
def test_a_large_export_loads_in_datasets_though_its_last_rows_bring_new_types(tmp_path):
    import datasets

    spec = evaluates("'x' * 400_000", renew=True, replayable=True)
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(spec) as session:
        for seed in range(32):
            session.reset(seed), session.tag(step=seed)
        session.fork()[0].tag(held_out=True)
        with pytest.raises(isolate.WorkerDied):
            session.step("fault('segfault')")
    out = tmp_path / "run.jsonl"
    assert command("export", tmp_path, "--out", out).returncode == 0
    rows = datasets.Dataset.from_json(str(out), cache_dir=str(tmp_path))
    assert sorted(rows["seed"]) == [*range(32), 31] and list(rows["outcome"]).count("crashed") == 1
