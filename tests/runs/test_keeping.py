"""What is stored stays, reading changes nothing, and a journal for sending has no key."""

import argparse
import json
import math
import os
import shutil
import time

import pytest

import isolate
from isolate import _journal as journal
from isolate._broker import retention
from tests.support import ROOT, Served, command, evaluates, module, needs_namespaces, play, tiny, wait_until
from tests.tools import Notes

KEYS = "made-up-key-in-environ", "made-up-key-in-kwargs"


def make_old(folder):
    for path in folder.rglob("*"):
        os.utime(path, (then := time.time() - 8 * 86400, then))
    return set(os.listdir(folder / "journals"))


def served_once(folder, *flags):
    """Return what the broker said of retention, once that has been applied."""
    (unneeded := folder / "arguments" / "unneeded").parent.mkdir(exist_ok=True)
    unneeded.touch(), os.utime(unneeded, (0, 0))
    (config := folder.with_suffix(".toml")).write_text("lease = 0.01")
    with Served("--config", config, "--state-dir", folder, "--allow", "*", *flags) as served:
        with isolate.connect(served.address) as client, client.open(tiny("Draws")) as session:
            session.reset(1), time.sleep(1)
        wait_until(lambda: not unneeded.exists())
        return next(json.loads(line)["message"] for line in served.log.splitlines() if "retention" in line)


@pytest.mark.parametrize("record", [True, False])
def test_neither_a_runtime_nor_a_later_broker_removes_what_a_runtime_has_stored(tmp_path, record):
    with isolate.Runtime(folder := tmp_path / "run", record=record) as runtime:
        play(runtime.open(tiny("Draws")), 1, ["go"])
    stored = make_old(folder)
    with isolate.Runtime(folder) as runtime:
        play(runtime.open(tiny("Draws")), 1, ["go"])
    assert served_once(folder) == "Finished journals are kept." and stored < set(os.listdir(folder / "journals"))


@pytest.mark.full
def test_a_broker_that_doesnt_record_has_limits_and_says_so_unless_the_folder_has_a_recording(tmp_path):
    (folder := tmp_path / "own").mkdir()
    assert "after 7 days, or past 10 GiB" in served_once(folder)
    stored = make_old(folder)
    assert served_once(folder) and stored and not stored & set(os.listdir(folder / "journals"))
    stored = make_old(folder := shutil.copytree(ROOT / "tests/fixtures/e64575b/broker/state", tmp_path / "released"))
    assert "kept" in served_once(folder) and stored < set(os.listdir(folder / "journals"))


@needs_namespaces
def test_reading_changes_no_file_unless_it_is_told_to_replay(tmp_path, monkeypatch):
    source = """
        open("imported", "a").write(".")

        class Env(Draws):
            def step(self, action):
                open("stepped", "a").write(".")
                return super().step(action)
    """
    monkeypatch.chdir(tmp_path), monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with isolate.Runtime("run") as runtime:
        steps = play(runtime.open(isolate.Spec(module(tmp_path, monkeypatch, source), replayable=True)), 1, ["go"])
    shutil.rmtree("__pycache__")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, (episode,) = files(), isolate.read_run("run")
    assert [turn.observation for turn in episode.transcript()] == [step[1] for step in steps]
    assert "Only its actions" not in command("show", "run", episode.episode_id).stdout and files() == before
    assert command("show", "run", episode.episode_id, "--replay").returncode == 0
    assert (tmp_path / "stepped").read_text() == ".."


def test_a_live_run_reads_back_truly_when_an_id_is_used_again(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(tiny("Draws", renew=True)) as session:
        played = play(session, 1, ["go"], episode_id="task")
        (episode,) = isolate.read_run(tmp_path)
        play(session, 2, ["go", "go"], episode_id="task")
        assert [turn.observation for turn in episode.transcript()] == [step[1] for step in played]


def test_reading_takes_each_record_a_few_times_however_the_episodes_branch(tmp_path, monkeypatch):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        (session := runtime.open(tiny("Echo", replayable=True, checkpoint=0))).reset(1)
        points = []
        for _ in range(40):  # a chain, and then a comb
            session.step("x" * 5000), session.restore(session.snapshot())
        for _ in range(40):
            [session.step("x") for _ in range(40)], points.append(session.snapshot())
        for point in points:
            point.open().close()
    decode, decoded = journal.File._decode, []
    monkeypatch.setattr(journal.File, "_decode", lambda *args: decoded.append(1) or decode(*args))
    episodes = list(isolate.read_run(tmp_path))
    assert sorted(each.steps for each in episodes) == sorted([*range(1, 41), 1640, *range(80, 1641, 40)])
    assert max(len(each.branches) for each in episodes) == 41 and len(decoded) < 5 * 1640


def test_a_journal_for_sending_lacks_the_keys_and_its_reader_supplies_them(tmp_path):
    kwargs = {"show": "len(os.environ['API_KEY'])", "setup": repr(KEYS[1])}
    with isolate.Runtime(tmp_path, record=True) as runtime:
        session = runtime.open(tiny("Evaluates", kwargs, environ={"API_KEY": KEYS[0]}, replayable=True))
        play(session, 1, ["go"])
        telling = runtime.open(evaluates("os.environ['API_KEY']", environ={"API_KEY": KEYS[0]}))
        telling.reset(1)
        journals = session.journal, telling.journal
    assert command("replay", journals[0], "--copy-to", sent := tmp_path / "sent").returncode == 0
    assert not any(key.encode() in sent.read_bytes() for key in KEYS)
    assert "--kwarg show=VALUE --kwarg setup=VALUE --environ API_KEY=VALUE" in command("replay", sent).stderr
    supplied = ["--kwarg", f"show={kwargs['show']}", "--kwarg", "setup=pass"]
    assert command("replay", sent, *supplied, "--environ", f"API_KEY={KEYS[0]}").returncode == 0
    assert command("replay", sent, *supplied, env={"API_KEY": "shorter"}).returncode == 1
    assert "'API_KEY' is in the episode's own" in command("replay", journals[1], "--copy-to", tmp_path / "no").stderr
    command("replay", journals[0], "--copy-to", whole := tmp_path / "whole", "--arguments")
    assert command("replay", whole).returncode == 0 and not (tmp_path / "no").exists()


def test_a_key_is_found_in_a_closure_on_a_class_and_inside_a_text(tmp_path, monkeypatch):
    class Api:
        def __init__(self, api_key):
            self.key = api_key

        def use(self):
            return f"401 for {self.key.split()[-1]}"

    key = "short-one"
    monkeypatch.setattr(Notes, "token", key, raising=False)
    with isolate.Runtime(tmp_path, record=True) as runtime:

        def closure():
            return Api(key)

        (echoing := isolate.isolated(Api, runtime=runtime)(api_key=f"Bearer {key}")).use()
        (closed := isolate.isolated(closure, runtime=runtime)()).use()
        (on_class := isolate.isolated(Notes, runtime=runtime)()).reset()
        for tool in (echoing, closed, on_class):
            done = command("replay", isolate.session_of(tool).journal, "--copy-to", tmp_path / "sent")
            assert "Pass --arguments" in done.stderr and not (tmp_path / "sent").exists()


def test_a_parent_stays_while_the_journal_that_may_need_it_cant_be_read(tmp_path, monkeypatch):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Echo", replayable=True)) as session:
        session.reset(1), session.step("x" * 9000), session.restore(session.snapshot())
    (parent,) = (tmp_path / "parents").iterdir()
    for path in (tmp_path / "journals").iterdir():
        data = path.read_bytes()
        path.unlink(), path.write_bytes(data.replace(b"journal 4", b"journal 5"))
    retention._prune([str(tmp_path / "journals")], math.inf, math.inf, retention.Live((), (), ()), 0, 0)
    assert parent.exists()


def test_a_branch_of_a_continued_environment_is_read_without_the_episodes_before_it(tmp_path, monkeypatch):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        session = runtime.open(tiny("Echo", replayable=True, checkpoint=0, reuse_worker=True))
        for seed in range(30):
            session.reset(seed), [session.step("the same long text" * 9) for _ in range(20)], session.fork()[0].close()
    episodes, decode, decoded = list(isolate.read_run(tmp_path)), journal.File._decode, []
    monkeypatch.setattr(journal.File, "_decode", lambda *args: decoded.append(1) or decode(*args))
    seen = [turn.observation for episode in episodes for turn in episode.transcript() if turn.action]
    assert seen == ["the same long text" * 9] * 1200 and len(decoded) < 3 * 1200


KEY = "sk-decoy-0123456789abcdef"


class Echoes:
    def __init__(self, given):
        pass

    def use(self):
        return f"401 for {KEY}"


@pytest.mark.parametrize("given", [KEY.encode(), argparse.Namespace(api_key=KEY), f"postgres://me:{KEY}@db/shop"])
def test_a_key_is_found_in_bytes_in_a_pickle_and_in_a_url(tmp_path, given):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        (tool := isolate.isolated(Echoes, runtime=runtime)(given)).use()
        done = command("replay", isolate.session_of(tool).journal, "--copy-to", tmp_path / "sent")
    assert "is in the episode's own calls" in done.stderr and not (tmp_path / "sent").exists()
