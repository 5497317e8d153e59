"""What every client does: embedded, over TCP and on Ray."""

import asyncio
import gc
import math
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import isolate
from tests.support import ended, kill, play, seen, tiny, wait_until

DRAWS = tiny("Draws", replayable=True)


def expected(seed, count):
    python, numpy = random.Random(seed), np.random.RandomState(seed % 2**32)
    return [(python.random(), numpy.random()) for _ in range(count)]


def test_an_environment_that_drops_its_seed_is_seeded_all_the_same(client):
    with client.open(DRAWS) as session:
        first, second = session.reset(seed=1234), session.step("go")
    assert (first.observation[0], second.observation[0]) == (0.9664535356921388, 0.4407325991753527)
    assert [first.observation, second.observation] == expected(1234, 2)
    assert (first.index, second.index, second.seed, second.reward, second.done) == (0, 1, 1234, 1.0, False)


def test_other_sessions_and_the_host_change_nothing_and_are_not_changed(client):
    states = random.getstate(), np.random.get_state()[1].tobytes()
    with client.open(DRAWS) as ours, client.open(DRAWS) as seeded, client.open(DRAWS) as unseeded:
        observed = [ours.reset(seed=7).observation]
        assert states == (random.getstate(), np.random.get_state()[1].tobytes())
        for _ in range(4):
            play(seeded, 8, ["go"]), play(unseeded, None, ["go"]), random.random(), np.random.random()
            observed.append(ours.step("go").observation)
    assert observed == expected(7, 5)


def test_others_are_built_and_reset_while_a_step_is_under_way(client, tmp_path):
    with client.open(DRAWS) as ours, ThreadPoolExecutor() as pool:
        ours.reset(seed=7, episode_id="held")
        stepping = pool.submit(ours.step, ("hold", str(tmp_path)))
        wait_until((tmp_path / "begun").exists)
        with client.open(tiny("DrawingConstructor")) as other:
            other.reset(seed=1)
        assert [episode.state for episode in client.episodes() if episode.episode_id == "held"] == ["busy"]
        (tmp_path / "go").touch()
        assert [stepping.result().observation, ours.step("go").observation] == expected(7, 3)[1:]


def test_the_streams_go_on_after_a_step_that_raises(client):
    with client.open(DRAWS) as session:
        session.reset(seed=5, episode_id="raises")
        with pytest.raises(isolate.EnvError, match=r"'raises'.*ValueError: asked to") as raised:
            session.step("raise")
        assert "in fault" in str(raised.value.__cause__)
        assert session.step("go").observation == expected(5, 3)[2]


def test_unseeded_resets_all_differ_and_each_reported_seed_repeats(client):
    with client.open(DRAWS) as session:
        firsts = [session.reset() for _ in range(8)]
        assert len({first.observation for first in firsts}) == len({first.episode_id for first in firsts}) == 8
        for first in firsts:
            assert 0 <= first.seed < 2**31
            assert session.reset(first.seed).observation == first.observation


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, "1", True])
def test_a_bad_seed_leaves_the_session_as_it_was(client, seed):
    with client.open(DRAWS) as session:
        session.reset(np.uint64(2**64 - 1))
        with pytest.raises(isolate.SeedError):
            session.reset(seed)
        assert session.step("go").observation == expected(2**64 - 1, 2)[1]


def test_each_episode_starts_clean_unless_the_worker_is_reused(client):
    with (
        client.open(tiny("History")) as clean,
        client.open(tiny("History", reuse_worker=True, replayable=True)) as kept,
    ):
        assert [clean.reset(1).observation["extra"] for _ in range(3)] == [1, 1, 1]
        assert [kept.reset(1).observation["extra"] for _ in range(3)] == [1, 2, 3]
        kill(kept.pid)
        assert kept.reset(1).observation["extra"] == 4


def test_a_step_needs_a_running_episode(client):
    with client.open(DRAWS) as session:
        with pytest.raises(isolate.EpisodeOver, match="reset"):
            session.step("go")
        session.reset()
        assert session.step("end").terminated
        with pytest.raises(isolate.EpisodeOver):
            session.step("go")
        assert session.reset(level=2).info == {"level": 2}
    session.close()
    with pytest.raises(isolate.EpisodeOver, match="closed"):
        session.reset()


def test_an_id_is_one_sessions_at_a_time(client):
    name = "../é \x1b/" + "x" * 900
    with client.open(DRAWS) as one, client.open(DRAWS) as other:
        other.reset(3)
        for _ in range(2):
            assert one.reset(1, name).episode_id == name
        with pytest.raises(isolate.EpisodeExists):
            other.reset(3, name)
        assert other.step("go").observation == expected(3, 2)[1]
        one.step("go")
        (row,) = (episode for episode in client.episodes() if episode.episode_id == name)
        assert (row.target, row.state, row.pid, row.steps, row.seed) == (DRAWS.target, "idle", one.pid, 1, 1)
        one.close()
        assert other.reset(1, name).episode_id == name


def test_get_set_and_call_reach_in_and_are_replayed(client):
    with client.open(DRAWS) as session, client.open(DRAWS) as twin:
        for each in (session, twin):
            each.reset(1)
            each.set("bonus", 10)
            assert each.call("roll", sides=6) in range(6)
        kill(session.pid)
        assert session.get("taken.0") is None
        assert session.step("go").observation == twin.step("go").observation
        assert session.last.observation[0] > 10
        with pytest.raises(isolate.EnvError, match="nothing"):
            session.get("nothing")


@pytest.mark.parametrize("action", ["", "x" * 10**6, "a\0b", "\ud800", (1, {2: b"3"}, {4}), 2**70], ids=range(6))
def test_an_action_arrives_exactly(client, action):
    with client.open(tiny("Echo")) as session:
        session.reset()
        assert session.step(action).observation == action


def test_a_large_or_odd_observation_arrives_as_it_left(client):
    with client.open(tiny("Echo")) as session:
        session.reset()
        array = session.step("eval:np.arange(2**22).reshape(2, -1)").observation
        assert array.nbytes == 32 << 20 and array.flags.writeable and array[1, -1] == 2**22 - 1
        nan, scalar = session.step("eval:(float('nan'), np.float32(2))").observation
        assert math.isnan(nan) and type(scalar) is np.float32
        with pytest.raises(isolate.EncodeError, match=r"observation\['a'\]\[0\]"):
            session.step("eval:{'a': [threading.Lock()]}")
        with pytest.raises(isolate.EncodeError, match="256 MiB"):
            session.step("eval:np.zeros(2**28 + 1, np.uint8)")
        assert session.step(1).observation == 1


def test_step_many_answers_each_pair_in_order(client):
    with client.open(DRAWS) as one, client.open(DRAWS) as other, client.open(DRAWS) as unready:
        one.reset(1), other.reset(2)
        results = client.step_many([(one, "go"), (other, "segfault"), (unready, "go"), (one, "go")])
    assert [results[0].observation, results[3].observation] == expected(1, 3)[1:]
    assert [type(result) for result in results[1:3]] == [isolate.WorkerDied, isolate.EpisodeOver]


def test_eight_bandits_at_once_equal_a_serial_run(client):
    def episode(seed):
        with client.open("textarena:Bandit-v0") as session:
            return play(session, seed, ["[red]", "[blue]"] * 10)

    serial = [episode(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(episode, range(8))) == serial
    assert serial[0] != serial[1] and len(serial[0]) == 21


def test_a_timeout_leaves_the_session_at_its_last_good_step(client):
    with client.open(DRAWS) as session:
        session.reset(1)
        session.step(("sleep", 0.3), timeout=30)
        pid = session.pid
        with pytest.raises(TimeoutError, match=r"0\.2 s.*stands at step 1"):
            session.step("hang", timeout=0.2)
        assert ended(pid)
        assert seen(session.step("go"))[:2] == (2, expected(1, 3)[2])
        os.kill(session.pid, signal.SIGSTOP)
        with pytest.raises(isolate.StepTimeout):
            session.step("go", timeout=0.2)
        assert session.step("go").observation == expected(1, 4)[3]


def test_a_worker_killed_while_idle_costs_only_a_log_line(client, caplog):
    with client.open(DRAWS) as session:
        session.reset(1, "unlucky")
        os.kill(session.pid, 9)
        assert session.step("go").observation == expected(1, 2)[1]
    assert "'unlucky'" in caplog.text


def test_attach_takes_the_episode_from_its_holder(client):
    with client.open(tiny("Draws")) as first:
        play(first, 1, ["go"], episode_id="taken")
        with client.attach("taken") as second:
            assert second.last == first.last and second.pid == first.pid
            for _ in range(2):
                with pytest.raises(isolate.EpisodeTaken, match="attached"):
                    first.step("go")
            first.reset(2)
            assert second.step("go").observation == expected(1, 3)[2]
    with pytest.raises(isolate.UnknownEpisode, match="never"):
        client.attach("never")


def test_forks_copy_the_streams_and_outlive_their_parent(client):
    with client.open(DRAWS) as parent:
        play(parent, 1, ["go"])
        one, other = parent.fork(2)
        assert seen(one.last) == seen(parent.last)
        assert len({each.episode_id for each in (parent, one, other)}) == 3
        kill(parent.pid)
        (late,) = parent.fork()
    (grandchild,) = one.fork()
    kill(other.pid)
    for each in (one, other, late, grandchild):
        with each:
            assert each.step("go").observation == expected(1, 3)[2]


def test_what_a_worker_prints_can_be_read_during_a_call_and_after_its_death(client):
    with client.open(DRAWS) as session, client.open(DRAWS) as quiet, ThreadPoolExecutor() as pool:
        play(session, 1, [("shout", 2)]), quiet.reset()
        assert (session.output(), quiet.output()) == ("xx\nyy", "")
        stepping = pool.submit(session.step, "hang")
        wait_until(lambda: session.output().endswith("last words before hang\n"))
        kill(session.pid)
        assert isinstance(stepping.exception(), isolate.WorkerDied) and "last words" in session.output()
        assert session.reset() and session.output() == ""
        assert session.step(("shout", 10**5)) and session.output() == "y" * 8192
    with pytest.raises(isolate.EpisodeOver, match="closed"):
        session.output()


def test_dropped_sessions_are_reclaimed(client):
    sessions = [client.open(DRAWS) for _ in range(3)]
    pids = [session.reset() and session.pid for session in sessions]
    del sessions
    gc.collect()
    wait_until(lambda: all(map(ended, pids)))
    assert not {episode.pid for episode in client.episodes()} & set(pids)


def test_closing_ends_a_call_in_another_thread(client, tmp_path):
    with client.open(DRAWS) as session, ThreadPoolExecutor() as pool:
        session.reset()
        stepping = pool.submit(session.step, ("hold", str(tmp_path)))
        wait_until((tmp_path / "begun").exists)
        session.close()
        assert isinstance(stepping.exception(), isolate.EpisodeOver) and ended(session.pid)


def test_a_bad_spec_fails_at_open_with_its_cause(client):
    for target, cause in [
        ("textarena:Wordel-v0", "Did you mean 'Wordle-v0'"),
        ("texarena:Wordle-v0", "Did you mean 'textarena'"),
        ("python:no_such_module:Env", "No module named"),
        ("python:tests.envs:Drows", "Did you mean 'Draws'"),
        ("python:builtins:object", "no reset or step"),
    ]:
        with pytest.raises(isolate.SpecError, match=cause):
            client.open(target)


def test_the_asyncio_client_does_the_same(client, tmp_path):
    async def main():
        aio = isolate.aio.Client(client._pool)
        sessions = await asyncio.gather(*(aio.open(DRAWS) for _ in range(4)))
        await asyncio.gather(*(session.reset(seed) for seed, session in enumerate(sessions)))
        steps = await aio.step_many([(session, "go") for session in sessions])
        assert [step.observation for step in steps] == [expected(seed, 2)[1] for seed in range(4)]
        session = sessions[0]

        held = asyncio.create_task(session.step(("hold", str(tmp_path))))
        await asyncio.to_thread(wait_until, (tmp_path / "begun").exists)
        held.cancel()
        (tmp_path / "go").touch()
        assert seen(await session.step("go"))[:2] == (3, expected(0, 4)[3])

        with pytest.raises(isolate.StepTimeout):
            await session.step("hang", timeout=1.5)
        assert "before hang" in await session.output()
        await session.set("bonus", 0)
        (fork,) = await session.fork()
        async with await aio.attach(fork.episode_id) as attached:
            assert await attached.call("roll") == await session.call("roll")
            assert await attached.get("taken") == await session.get("taken")
            assert (await attached.step("x" * 2**23)).index == 4
        await asyncio.gather(*(each.close() for each in sessions))
        assert session.episode_id not in [episode.episode_id for episode in await aio.episodes()]

    asyncio.run(main())


@pytest.mark.full
def test_the_integrations_take_any_client(client):
    envs = isolate.gym.make_vec("CartPole-v1", 2, runtime=client)
    assert envs.reset(seed=1)[0].shape == envs.step([0, 1])[0].shape == (2, 4)
    envs.close()
    proxy = isolate.openenv.isolated("textarena:Bandit-v0", runtime=client)()
    assert proxy.reset(seed=3, episode_id="label").metadata["episode_id"] == "label"
    proxy.close()


def test_polling_a_busy_session_loses_neither_its_worker_nor_a_step(client, tmp_path):
    async def main():
        async with await isolate.aio.Client(client._pool).open(tiny("Draws")) as session:
            await session.reset(1)
            held = asyncio.create_task(session.step(("hold", str(tmp_path))))
            await asyncio.to_thread(wait_until, (tmp_path / "begun").exists)
            held.cancel()
            for _ in range(30):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(session.step("late"), 0.02)
            (tmp_path / "go").touch()
            assert (await session.step("new")).index == 2 and await session.get("taken.-1") == "new"

    asyncio.run(main())


def test_a_cancelled_reset_or_attach_loses_nothing(client, tmp_path):
    async def cancel(call, when):
        task = asyncio.ensure_future(call)
        while not when():
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    async def main():
        aio = isolate.aio.Client(client._pool)
        async with await aio.open(tiny("Draws", reuse_worker=True)) as session:
            await session.reset(1), await session.step("carried")
            await cancel(session.reset(1, "kept"), lambda: session._driver.machine.state == "claiming")
            with pytest.raises(isolate.EpisodeOver):
                await session.step("go")
            await session.reset(1, "kept")
            held = asyncio.create_task(session.step(("hold", str(tmp_path))))
            await asyncio.to_thread(wait_until, (tmp_path / "begun").exists)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(aio.attach("kept"), 0.5)
            (tmp_path / "go").touch()
            await held
            async with await aio.attach("kept") as attached:
                assert attached.last.index == 1 and "carried" in await attached.get("taken")

    asyncio.run(main())
