"""A renewed worker's episodes share a file, and each is still recovered, attached, branched and read as its own."""

import os
import shlex

import pytest

import isolate
from tests.support import EVERYTHING, Served, command, kill, play, seen, tiny, wait_until

DRAWS = tiny("Draws", renew=True, replayable=True)


@pytest.fixture
def recording(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        yield runtime


def stored(folder):
    return [(each.seed, each.steps) for each in isolate.read_run(folder)]


def test_a_thousand_episodes_take_a_few_files_of_about_their_own_size(recording, tmp_path):
    for seed in range(1000):
        with recording.open("textarena:TicTacToe-v0") as session:
            play(session, seed, ["[4]"])
    recording.close()
    files = [path.stat() for path in (tmp_path / "journals").iterdir()]
    assert len(files) == 4 and sum(each.st_blocks * 512 for each in files) < 1.05 * sum(each.st_size for each in files)
    assert all(path.read_bytes().endswith(b"\n") for path in (tmp_path / "journals").iterdir())
    assert stored(tmp_path) == [(seed, 1) for seed in range(1000)]


def test_the_episodes_of_several_workers_are_read_in_the_order_of_their_start(recording, tmp_path):
    sessions = [recording.open(DRAWS) for _ in range(3)]
    played = [play(sessions[seed % 3], seed, ["go"]) for seed in range(9)]
    transcripts = [[turn.observation for turn in each.transcript()] for each in isolate.read_run(tmp_path)]
    assert transcripts == [[step[1] for step in episode] for episode in played]


def test_an_episode_that_wasnt_recorded_is_replayed_from_its_place_in_the_series(tmp_path):
    with (
        isolate.Runtime(tmp_path) as runtime,
        runtime.open(tiny("DrawingConstructor", renew=True, replayable=True)) as s,
    ):
        played = [play(s, seed, ["go"] * seed) for seed in (1, 2, 3)]
    episodes = list(isolate.read_run(tmp_path))
    assert [turn.observation for turn in episodes[1].transcript()] == [step[1] for step in played[1]]
    assert "Verified: 2 steps" in command("replay", episodes[1].journal).stdout
    assert episodes[1].journal in command("show", tmp_path, episodes[1].episode_id).stdout
    assert "series of many" in command("replay", episodes[1].journal.rpartition("#")[0]).stderr


@pytest.mark.parametrize("event", ["kill", "broker", "crash", "snapshot", "attach", "long"])
def test_an_episode_that_leaves_its_series_is_there_once_and_whole(recording, tmp_path, event):
    with recording.open(DRAWS) as session:
        expected = play(session, 1, ["go"] * 3)
        play(session, 1, ["go"])
        if event in ("kill", "broker"):
            kill(session.pid if event == "kill" else recording.broker_pid)
        elif event == "crash":
            with pytest.raises(isolate.WorkerDied) as death:
                session.step("segfault")
            words = shlex.split(str(death.value).partition("reproduce it: isolate")[2].splitlines()[0])
            assert "SIGSEGV" in command(*words).stdout
        elif event == "snapshot":
            session.snapshot().close()
        holder = recording.attach(session.episode_id) if event == "attach" else session
        assert seen(holder.step("x" * 100_000 if event == "long" else "go")) == expected[2]
        kill(holder.pid)
        assert seen(holder.step("go")) == expected[3]
        play(holder, 2, ["go"])
    assert stored(tmp_path) == [(1, 3), (1, 3), (2, 1)]


def test_an_earlier_episode_of_a_live_series_can_be_attached(recording, tmp_path):
    with recording.open(DRAWS) as session:
        expected = play(session, 1, ["go"] * 2)
        earlier = play(session, 1, ["go"]) and session.episode_id
        play(session, 2, ["go"])
        with recording.attach(earlier) as revived:
            assert seen(revived.step("go")) == expected[2]
        session.step("go")
    assert stored(tmp_path) == [(1, 2), (1, 2), (2, 2)]


def test_a_sessions_journal_has_its_episode_alone(client):
    with client.open(DRAWS) as session:
        play(session, 1, ["go"] * 3), play(session, 2, ["go"])
        path = session.journal
        assert "Verified: 1 steps" in command("replay", path).stdout
        session.step("go")
        assert session.journal == path and "Verified: 2 steps" in command("replay", path).stdout


def test_a_sessions_journal_can_be_had_after_its_runtime_has_stopped(recording, tmp_path):
    with recording.open(DRAWS) as session:
        play(session, 1, ["go"] * 3), play(session, 2, ["go"])
    recording.close()
    assert "Verified: 1 steps" in command("replay", session.journal).stdout and len(stored(tmp_path)) == 2


def test_a_temporary_series_goes_with_its_worker():
    with isolate.Runtime() as runtime, isolate.connect(runtime.address) as client:
        with client.open(DRAWS) as session:
            for seed in range(3):
                session.reset(seed)
        journals = session._driver.assigned.journals[0]
        assert len(os.listdir(journals)) == 1
        client.close()
        wait_until(lambda: not os.listdir(journals))


@pytest.mark.parametrize("spec", [DRAWS, tiny("Draws", replayable=True)], ids=["in a series", "in its own file"])
def test_an_episode_can_be_tagged_after_its_session_is_closed(tmp_path, spec):
    with Served("--state-dir", tmp_path, *EVERYTHING) as served, isolate.connect(served.address) as client:
        with client.open(spec) as first:
            play(first, 1, ["go"]), first.tag(group=1)
        with client.open(spec) as second:
            play(second, 2, ["go"])
            first.tag(winner=0), first.tag(length=1)
            second.step("go")
        with client.attach(first.episode_id) as revived:
            assert revived.step("go").index == 2
            with pytest.raises(isolate.EpisodeTaken):
                first.tag(late=True)
        with pytest.raises(isolate.EpisodeTaken):
            first.tag(late=True)
    episodes = [(each.steps, each.tags) for each in isolate.read_run(tmp_path)]
    assert episodes == [(2, {"group": 1, "winner": 0, "length": 1}), (2, {})]
