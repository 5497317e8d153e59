"""A checkpoint takes over when its worker dies."""

import asyncio
import dataclasses
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isolate
from tests.envs import FAULTS
from tests.support import ended, evaluates, kill, only_paused, play, seen, tiny, wait_until


@pytest.mark.parametrize("kind", [kind for kind in FAULTS if kind != "raise"])
def test_with_one_for_each_call_a_fault_is_undone_and_nothing_is_executed_again(client, tmp_path, kind):
    effects = tmp_path / "effects"
    with client.open(tiny("Draws", checkpoint=1)) as session, client.open(tiny("Draws")) as undisturbed:
        play(undisturbed, 1, ["go"]), play(session, 1, [("note", str(effects))])
        for _ in range(2):
            with pytest.raises((isolate.WorkerDied, isolate.StepTimeout), match="stands at step 1"):
                session.step(kind, timeout=0.3 if kind == "hang" else None)
        assert seen(session.step("go")) == seen(undisturbed.step("go")) and effects.read_text() == "x"


def test_a_replay_starts_at_the_latest_checkpoint_and_leaves_a_whole_journal(tmp_path):
    effects = tmp_path / "effects"
    with isolate.Runtime() as client, client.open(tiny("Draws", checkpoint=5, replayable=True)) as session:
        undisturbed = play(session, 1, ["go"] * 13)
        play(session, 1, [("note", str(effects))] * 11)
        kill(session.pid)
        assert seen(session.step("go")) == undisturbed[12] and len(effects.read_text()) == 11 + 2
        kill(only_paused(client)), kill(session.pid)  # with its checkpoint gone too, the whole journal is replayed
        assert seen(session.step("go")) == undisturbed[13] and len(effects.read_text()) == 11 + 2 + 11


def test_by_default_one_is_made_once_a_replay_would_be_slow(runtime, tmp_path):
    for checkpoint, executed in ((None, "x"), (0, "xx")):
        effects = tmp_path / executed
        with runtime.open(tiny("Draws", replayable=True, checkpoint=checkpoint)) as session:
            play(session, 1, [("note", str(effects)), ("sleep", 0.45)])
            kill(session.pid)
            assert session.step("go").index == 3 and effects.read_text() == executed


def test_one_from_before_a_renewal_is_not_used_after_it(runtime):
    with runtime.open(tiny("Draws", replayable=True, renew=True)) as session:
        undisturbed = play(session, 2, ["go"] * 3)
        play(session, 1, [("sleep", 0.45)]), play(session, 2, ["go"] * 2)
        kill(session.pid)
        assert seen(session.step("go")) == undisturbed[3]


def test_they_count_against_capacity_and_end_with_their_session_and_need_no_journal():
    with isolate.Runtime(max_sessions=3, capacity_wait=0, journal=False) as runtime:
        with runtime.open(tiny("Draws", checkpoint=1)) as session:
            play(session, 1, ["go"] * 3), kill(session.pid)
            assert session.step("go").index == 4
            with pytest.raises(isolate.AtCapacity, match="a checkpoint counts"):
                runtime.open(tiny("Draws", checkpoint=1))
            pids = [session.pid, only_paused(runtime)]
        wait_until(lambda: all(map(ended, pids)))
        assert len([runtime.open(tiny("Draws")) for _ in range(3)]) == 3


def test_one_that_nobody_asked_for_gives_way_to_a_session():
    with (
        isolate.Runtime(max_sessions=2, capacity_wait=0) as runtime,
        runtime.open(tiny("Draws", replayable=True)) as one,
    ):
        play(one, 1, [("sleep", 0.45)])
        assert only_paused(runtime) and runtime.open(tiny("Draws")).reset().index == 0


def test_they_are_refused_with_the_reason_where_a_fork_is_unsafe(client, caplog):
    with pytest.raises(isolate.SpecError, match="can't have a checkpoint: it runs the thread 'Thread-1"):
        client.open(tiny("Holding", {"what": "thread"}, checkpoint=1))
    with client.open(evaluates(checkpoint=1)) as session:
        play(session, 1, ["setattr(self, 'pipe', os.pipe())", "go", "go"])
        assert "holds a pipe" in caplog.text
        with pytest.raises(isolate.WorkerDied, match="isn't replayable"):  # the last one is a call behind
            session.step("fault('segfault')")


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("every", [2, 3, 1000])
def test_a_checkpoint_of_any_age_recovers_to_the_last_step(runtime, every, seed):
    with runtime.open(tiny("Draws", replayable=True, checkpoint=every)) as session:
        session.reset(seed)
        for _ in range(4):
            twin = session.fork()[0]
            kill(session.pid)
            assert seen(session.step("go")) == seen(twin.step("go"))
            twin.close()


def test_attaching_never_has_a_checkpoint_repeat_calls_that_arent_replayable(runtime, tmp_path):
    effects = tmp_path / "effects"
    with runtime.open(tiny("Draws", checkpoint=5)) as session:
        play(session, 1, [("note", str(effects))])
        once = effects.read_text()
        kill(session.pid)
        with pytest.raises(isolate.NotReplayable):
            runtime.attach(session.episode_id)
    assert effects.read_text() == once


def test_a_call_whose_answer_was_lost_isnt_repeated_unless_replayable(tmp_path):
    async def main():
        async with isolate.aio.Runtime() as runtime, await runtime.open(evaluates(checkpoint=1)) as session:
            await session.reset(1)
            step = asyncio.create_task(session.step(f"open({str(effects)!r}, 'a').write('x') and bytes(20 << 20)"))
            await asyncio.sleep(0)  # it is sent, and then the loop stands still while its answer is on the way
            blocking = isolate.Client(runtime._pool)
            wait_until(lambda: effects.exists() and blocking.episodes()[-1].state == "idle")
            kill(session.pid)
            with pytest.raises(isolate.WorkerDied):
                await step
            assert (await session.step("go")).index == 1 and effects.read_text() == "x"

    effects = tmp_path / "effects"
    asyncio.run(main())


def test_one_is_woken_again_and_again_and_ends_with_its_episode():
    with isolate.Runtime() as runtime, runtime.open(tiny("Draws", replayable=True, renew=True)) as session:
        play(session, 1, [("sleep", 0.45)])
        checkpoint = only_paused(runtime)
        for _ in range(3):
            kill(session.pid), session.step("go")
            assert only_paused(runtime) == checkpoint
        session.reset(2)
        wait_until(lambda: ended(checkpoint))


def test_the_environment_sees_neither_them_nor_its_forks_as_children(runtime):
    spec = evaluates("len(psutil.Process().children(recursive=True))", "import psutil", checkpoint=1)
    with runtime.open(spec) as session:
        session.reset(1)
        with session.fork()[0] as fork, session.snapshot():
            assert [each.step("go").observation for each in (session, fork)] == [0, 0]


@pytest.mark.parametrize(("every", "action", "warnings"), [(1, "go", 1), (None, "time.sleep(0.1)", 0)])
def test_a_refusal_is_said_once_and_tried_ever_less_often(caplog, every, action, warnings):
    setup = "import gc; gc.disable(); runs = []; gc.callbacks.append(lambda phase, _: runs.append(phase))"
    with (
        isolate.Runtime() as runtime,
        runtime.open(evaluates(setup=setup, checkpoint=every, replayable=True)) as session,
    ):
        play(session, 1, ["[setattr(self, 'pipe', os.pipe()), runs.clear()]", *[action] * (24 if every else 16)])
        assert 1 <= session.step("runs.count('start')").observation <= (6 if every else 2)
    assert [each.levelno for each in caplog.records] == [logging.WARNING] * warnings


def test_a_slow_one_is_no_part_of_the_calls_deadline(runtime):
    setup = "import signal; get = signal.getitimer; signal.getitimer = lambda n: (n or time.sleep(delay), get(n))[1]"
    with runtime.open(evaluates(setup=f"delay = 0; {setup}", checkpoint=1)) as session:
        session.reset(1)
        assert session.step("globals().update(delay=2) or 7", timeout=1.5).observation == 7


def test_a_call_that_closes_the_workers_descriptors_is_executed_once(runtime, tmp_path):
    with runtime.open(evaluates(checkpoint=1)) as session:
        session.reset(1)
        with pytest.raises(isolate.WorkerDied):
            session.step(f"open({str(tmp_path / 'sent')!r}, 'a').write('x'), os.closerange(3, 256)")
        assert session.step("go").index == 1 and (tmp_path / "sent").read_text() == "x"


@settings(max_examples=15)
@given(
    st.fixed_dictionaries(
        {
            "checkpoint": st.sampled_from([0, 1, 2, 5]),
            "renew": st.booleans(),
            "reuse_worker": st.booleans(),
            "prebuild": st.booleans(),
        }
    ),
    st.lists(
        st.tuples(st.sampled_from(["reset", "step", "step", "call", "set", "fork", "attach"]), st.booleans()),
        min_size=4,
        max_size=12,
    ),
)
def test_no_order_of_kills_changes_an_episode(runtime, options, moves):
    def played(spec, disturbed):
        session, results = runtime.open(spec), []
        session.reset(1)
        for number, (move, killed) in enumerate(moves):
            if killed and disturbed:
                kill(session.pid)
            if move in ("fork", "attach") and disturbed:
                earlier, session = session, session.fork()[0] if move == "fork" else runtime.attach(session.episode_id)
                earlier.close()
            elif move in ("reset", "step"):
                results.append(seen(session.reset(number) if move == "reset" else session.step("go")))
            elif move in ("call", "set"):
                results.append(session.call("roll", 1000) if move == "call" else session.set("bonus", number))
        with session:
            return [*results, seen(session.step("go"))]

    spec = tiny("Draws", replayable=True, **options)
    assert played(spec, True) == played(dataclasses.replace(spec, checkpoint=0), False)
