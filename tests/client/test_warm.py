"""A closed session's worker serves the next session of its spec, and no episode can tell."""

import asyncio
import os
import sys

import pytest

import isolate
from isolate._runs.episodes import Run
from tests.support import GAMES_RENEW, Served, ended, evaluates, kill, module, play, tiny, wait_until

GAME, MOVES = "textarena:2048-v0", ["[up]", "[left]", "[down]"]
DRAWS = tiny("DrawingConstructor", renew=True, replayable=True)


def pid_and_episode(client, spec, seed, actions=("go", "go")):
    with client.open(spec) as session:
        episode = play(session, seed, actions)
        return session.pid, episode


@pytest.mark.parametrize(("spec", "actions"), [(GAME, MOVES), ("textarena:RushHour-v0", ["[X+]"]), (DRAWS, ["go"])])
def test_an_episode_on_a_warm_worker_equals_one_on_a_new_process(client, spec, actions):
    cold = isolate.Spec(getattr(spec, "target", spec), renew=False)
    warm = [pid_and_episode(client, spec, seed, actions) for seed in (1, 2, 3, 1)]
    assert len({pid for pid, _ in warm}) == (1 if GAMES_RENEW or not isinstance(spec, str) else 4)
    assert [episode for _, episode in warm] == [
        pid_and_episode(client, cold, seed, actions)[1] for seed in (1, 2, 3, 1)
    ]


def test_a_warm_worker_is_as_new_before_its_first_reset_too(client):
    spec = tiny("Draws", renew=True)
    with client.open(spec) as first:
        play(first, 1, [("shout", 10)]), first.set("bonus", 5)
    with client.open(spec) as second:
        assert second.pid == first.pid and (second.episode_id, second.last, second.output()) == (None, None, "")
        assert (second.get("bonus"), second.get("taken")) == (0, [])
        with pytest.raises(isolate.EpisodeOver, match="closed"):
            first.step("go")
        first.close()  # which is no business of the worker's any more
        assert second.reset(1).index == 0 and second.pid == first.pid


def test_a_closed_episode_is_not_live_and_its_id_is_free(client):
    with client.open(GAME) as session:
        session.reset(1), session.reset(1, "warm-name")
    assert "warm-name" not in [row.episode_id for row in client.episodes()]
    with pytest.raises(isolate.UnknownEpisode):
        client.attach("warm-name")
    with client.open(tiny("Draws")) as other:
        other.reset(1, "warm-name")
    with client.open(GAME) as session:
        generated = session.reset(1).episode_id
    with pytest.raises(isolate.UnknownEpisode):
        client.attach(generated)


def test_an_environment_is_closed_with_its_session_and_one_that_holds_anything_is_ended(runtime, tmp_path):
    closes = evaluates(setup=f"self.close = lambda: open({str(tmp_path / 'closed')!r}, 'a').write('x')", renew=True)
    pids = set()
    for count in (1, 2, 3):
        with runtime.open(closes) as session:
            pids.add(session.pid), session.reset()
        assert (tmp_path / "closed").read_text() == "x" * count
    assert len(pids) == 1
    pid, _ = pid_and_episode(runtime, tiny("Holding", {"what": "thread"}, renew=True), 1)
    assert ended(pid)


def test_a_warm_worker_belongs_to_its_spec_variables_folder_and_source(runtime, tmp_path, monkeypatch):
    source = """
        class Env(Base):
            def __init__(self, level=0):
                self.level = level

            def observe(self, action=None):
                return self.level, os.environ.get("WARM"), os.getcwd(), 1
    """
    target = module(tmp_path, monkeypatch, source)

    def observed(**kwargs):
        pid, episode = pid_and_episode(runtime, isolate.Spec(target, kwargs, renew=True), 1)
        return pid, episode[0][1]

    here = os.getcwd()
    assert observed() == observed() and observed()[1] == (0, None, here, 1)
    assert observed(level=2)[1] == (2, None, here, 1)
    monkeypatch.setenv("WARM", "set")
    assert observed()[1] == (0, "set", here, 1)
    monkeypatch.chdir(tmp_path)
    assert observed()[1] == (0, "set", str(tmp_path), 1)
    (file := tmp_path / "written.py").write_text(file.read_text().replace("getcwd(), 1", "getcwd(), 22"))
    assert observed()[1] == (0, "set", str(tmp_path), 22)


def test_a_warm_worker_that_has_died_costs_nothing(client):
    pid, episode = pid_and_episode(client, DRAWS, 1)
    kill(pid)
    assert pid_and_episode(client, DRAWS, 1)[1] == episode


def test_warm_workers_give_way_at_capacity_and_a_reopened_one_counts():
    with isolate.Runtime(max_sessions=2, capacity_wait=0.2) as runtime, isolate.connect(runtime.address) as other:
        first, second = runtime.open(DRAWS), runtime.open(DRAWS)
        first.close(), second.close()
        with runtime.open(DRAWS) as reopened, other.open(tiny("Draws")):
            assert reopened.pid == second.pid
            wait_until(lambda: ended(first.pid))
            with pytest.raises(isolate.AtCapacity):
                other.open(tiny("Draws"))
            assert reopened.reset(1).index == 0
        assert pid_and_episode(runtime, DRAWS, 1)[1]


def test_a_session_that_waits_for_room_gets_it_ahead_of_the_closers_next():
    async def main():
        async with isolate.aio.Runtime(max_sessions=1) as runtime:
            session = await runtime.open(DRAWS)
            waiting = asyncio.create_task(runtime.open(tiny("Draws")))
            await runtime.episodes(), await runtime.episodes()  # so that the broker has its request
            await session.close()
            assert ended(session.pid)
            await asyncio.wait_for(waiting, 30)

    asyncio.run(main())


def test_a_warm_worker_ends_when_its_time_is_up(runtime):
    spec = evaluates(setup="sys.modules['isolate._protocol.messages'].WARM_SECONDS = 0.1", renew=True)
    pid, episode = pid_and_episode(runtime, spec, 1)
    wait_until(lambda: ended(pid))
    assert pid_and_episode(runtime, spec, 1)[1] == episode


def test_only_so_many_specs_keep_warm_workers(runtime, monkeypatch):
    monkeypatch.setattr(sys.modules["isolate._client.warm"], "MOST_SPECS", 2)
    with isolate.connect(runtime.address) as client:
        pids = [pid_and_episode(client, evaluates(str(number), renew=True), 1)[0] for number in range(4)]
        wait_until(lambda: ended(pids[0]) and ended(pids[1]))
        assert not ended(pids[2]) and not ended(pids[3])
    assert ended(pids[2]) and ended(pids[3])


def test_rollouts_of_a_game_use_warm_workers(runtime):
    async def main():
        async with isolate.aio.Rollouts(GAME, runtime=runtime) as rollouts:
            for key in range(3):
                first = await rollouts.start(key, seed=1)
                played.add((first, await rollouts.call(key, "move", {"action": "[up]"})))
                pids.update(row.pid for row in runtime.episodes() if row.target == GAME and row.steps == 1)
                await rollouts.finish(key)

    pids, played = set(), set()
    asyncio.run(main())
    assert len(played) == 1 and len(pids) == (1 if GAMES_RENEW else 3)


def test_a_copy_of_a_reopened_session_has_the_environment_of_that_opening():
    with isolate.Runtime() as runtime:
        with runtime.open(DRAWS) as earlier:
            first = earlier.reset()
        with runtime.open(DRAWS) as session:
            assert session.pid == earlier.pid and session.fork()[0].reset(first.seed).observation == first.observation
    with isolate.Runtime(max_sessions=1) as full:  # which has no room for a snapshot's paused process
        pid_and_episode(full, DRAWS, None)
        with full.open(DRAWS) as session:
            level = session.get("level")
            session.restore(session.snapshot())
            assert session.get("level") == level


def test_a_chosen_id_is_free_once_its_warm_worker_serves_another_session(tmp_path):
    with isolate.Runtime(state_dir=tmp_path) as runtime:
        with runtime.open(DRAWS) as first:
            first.reset(1, episode_id="task")
        with runtime.open(DRAWS) as second, runtime.open(DRAWS) as third:
            second.reset(2)
            assert second.pid == first.pid and third.reset(1, episode_id="task").episode_id == "task"


def test_a_late_tag_never_lands_on_the_next_episode_with_that_id(tmp_path):
    with isolate.Runtime(state_dir=tmp_path) as runtime:
        sessions = []
        for seed in (1, 2):
            with runtime.open(DRAWS) as session:
                session.reset(seed, episode_id="task")
            sessions.append(session)
        with pytest.raises(isolate.EpisodeTaken):
            sessions[0].tag(of_seed=1)
        sessions[1].tag(of_seed=2)
    assert {episode.seed: episode.tags for episode in Run(tmp_path)} == {1: {}, 2: {"of_seed": 2}}


def test_closing_asks_nothing_of_a_broker_that_has_stopped(short_tmp, monkeypatch):
    with Served(bind=f"ipc://{short_tmp}/broker") as served, isolate.connect(served.address) as client:
        session = client.open(GAME)
        session.reset(1)
        served.process.terminate(), served.process.wait(30)
        connection = session._driver.channel.connection
        wait_until(lambda: not connection.connected)
        asked = []
        monkeypatch.setattr(type(session._driver._waiter), "ask", lambda *args, **kwargs: asked.append(args))
        session.close()
        assert not asked
