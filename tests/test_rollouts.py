"""Objects that are awaited, and `Rollouts`."""

import asyncio
import json
import threading

import pytest

import isolate
from isolate._objects.faults import CALL_FAILED, ENVIRONMENT_FAILED
from tests.envs import Repl
from tests.support import command
from tests.test_data_model import Bag
from tests.test_objects import Shelf
from tests.tools import Notes


def awaited(test):
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    run.__wrapped__, run.__name__ = test, test.__name__
    return run


@awaited
async def test_every_method_is_awaited_and_the_session_is_an_asyncio_one(client):
    tools = await isolate.aio.isolated(Repl, runtime=client, checkpoint=1)("north")
    assert await tools.reset(seed=1) == "north" == await tools.greeting and isinstance(tools, Repl)
    point = await isolate.session_of(tools).snapshot()
    await tools.run("x = 1")
    with pytest.raises(isolate.WorkerDied):
        await tools.run("x = 2; fault('segfault')")
    assert await tools.run("pass") == "1"
    await isolate.session_of(tools).restore(point)
    assert await tools.run("pass") == "None"
    with pytest.raises(TypeError, match=r"session\.set"):
        tools.greeting = "south"
    await isolate.session_of(tools).close()


@awaited
async def test_loops_and_blocks_are_awaited_too(runtime):
    async with await isolate.aio.isolated(Bag, runtime=runtime)([1, 2]) as bag:
        assert [item async for item in bag] == [1, 2] and [item async for item in await bag.drain()] == [2, 1]


@pytest.mark.parametrize(("count", "hung"), [(60, 40), pytest.param(1000, 100, marks=pytest.mark.full)])
@awaited
async def test_hung_calls_hold_up_no_other_and_take_no_thread(count, hung):
    async with isolate.aio.Runtime() as runtime:
        cls = isolate.aio.isolated(Repl, runtime=runtime, step_timeout=None)
        everyone, threads = await asyncio.gather(*(cls() for _ in range(count))), threading.active_count()
        stuck = [asyncio.ensure_future(each.run("time.sleep(3600)")) for each in everyone[:hung]]
        for number in range(3):
            assert set(await asyncio.gather(*(each.run(f"x = {number}") for each in everyone[hung:]))) == {str(number)}
        assert threading.active_count() <= threads and all(each.cancel() for each in stuck)


@awaited
async def test_a_rollout_from_start_to_finish_is_in_the_run(tmp_path):
    async with (
        isolate.aio.Runtime(tmp_path, record=True) as runtime,
        isolate.aio.Rollouts(Notes, runtime=runtime, fault_reward=-1) as rollouts,
    ):
        add = rollouts.tools[0]
        assert [tool["name"] for tool in rollouts.tools] == ["add", "fail", "read"]
        assert add["description"] == "Add a note." and add["parameters"]["required"] == ["text"]
        assert add["parameters"]["properties"]["times"] == {
            "default": 1,
            "description": "How often.",
            "type": "integer",
        }
        firsts = [await rollouts.start(key, task=task) for key, task in (("a", "T1"), ("b", "T1"), ("c", "T2"))]
        assert firsts[0] == firsts[1] != firsts[2]
        assert await rollouts.call("a", "add", json.dumps({"text": "pear", "times": 2})) == "Noted."
        assert [await rollouts.call("b", *each) for each in (["fail", {"how": "segfault"}], ["read"])] == [
            ENVIRONMENT_FAILED
        ] * 2
        assert [await rollouts.finish(key) for key in "abc"] == [2.0, -1.0, 0.0]
        with pytest.raises(isolate.UnknownEpisode):
            await rollouts.call("a", "read")
    found = [(each.task, each.reward) for each in isolate.read_run(tmp_path)]
    assert found == [({"task": "T1"}, 2.0), ({"task": "T1"}, -1.0), ({"task": "T2"}, 0.0)]


@awaited
async def test_what_goes_wrong_in_a_call_is_text_for_the_model(client):
    async with isolate.aio.Rollouts(Notes, runtime=client, checkpoint=1, step_timeout=2) as rollouts:
        await rollouts.start(1, seed=7)
        for name, arguments, said in (
            ("fail", {"how": "segfault"}, CALL_FAILED),
            ("fail", {"how": "hang"}, CALL_FAILED),
            ("add", {}, "text: Field required"),
            ("add", {"text": "a", "colour": 1}, "colour"),
            ("add", "{", "aren't JSON"),
            *((name, {}, "There is no tool") for name in ("reset", "get_reward", "close", "_store", "notes.clear")),
        ):
            assert said in await rollouts.call(1, name, arguments)
        assert await rollouts.call(1, "read") == ""
        assert await rollouts.call(1, "fail", {"how": "raise"}) == "ValueError: asked to"
        with pytest.raises(isolate.EpisodeExists):
            await rollouts.start(1)


@awaited
async def test_a_class_with_no_reset_is_built_once_under_its_seed(runtime, tmp_path):
    def build():
        with open(tmp_path / "built", "a") as file:
            file.write("x")
        return Drawn()

    class Drawn(Shelf):
        def look(self):
            return self.items

    async with isolate.aio.Rollouts(build, runtime=runtime) as rollouts:
        (tmp_path / "built").write_text("")
        for key, seed in enumerate((1, 1, 2)):
            assert await rollouts.start(key, seed=seed) is None
        seen = [await rollouts.call(key, "look") for key in range(3)]
    assert seen[0] == seen[1] != seen[2] and (tmp_path / "built").read_text() == "xxx"


@awaited
async def test_an_idle_rollout_is_closed_and_a_busy_one_isnt():
    async with (
        isolate.aio.Runtime() as runtime,
        isolate.aio.Rollouts(Repl, runtime=runtime, idle_seconds=1) as rollouts,
    ):
        await asyncio.gather(rollouts.start("idle"), rollouts.start("busy"))
        await rollouts.call("busy", "run", {"code": "time.sleep(2)"})
        assert "busy" in rollouts and "idle" not in rollouts and len(await runtime.episodes()) == 1


@awaited
async def test_a_game_has_one_tool(runtime):
    async with isolate.aio.Rollouts("textarena:TicTacToe-v0", runtime=runtime) as rollouts:
        assert "Player 0" in await rollouts.start(0, seed=1) and [tool["name"] for tool in rollouts.tools] == ["move"]
        said = [await rollouts.call(0, "move", {"action": f"[{cell}]"}) for cell in (0, 3, 1, 4, 2, 5)]
        assert said[-1] == "The game is over." and await rollouts.finish(0) == 1


@awaited
async def test_what_would_fail_every_rollout_is_raised():
    (runtime := isolate.Runtime()).close()
    with pytest.raises(isolate.IsolateError, match="closed"):
        await isolate.aio.Rollouts(Notes, runtime=runtime).start(0)


@awaited
async def test_results_have_one_text_in_every_process_and_in_the_run_which_also_has_each_reward(tmp_path):
    class Odd:
        def get(self, what):
            return eval(what)

    asked = ["set('abc')", "(n for n in '1')", "{'a': 1}.keys()", "float('nan')", "__import__('os')._exit(1)"]
    async with (
        isolate.aio.Runtime(tmp_path, record=True) as runtime,
        isolate.aio.Rollouts(Odd, runtime=runtime, checkpoint=1, fault_reward=-1) as rollouts,
    ):
        await rollouts.start(0), await rollouts.start(1)
        said = [await rollouts.call(0, "get", {"what": what}) for what in asked]
        assert "Wrong arguments" in await rollouts.call(1, "get", f'{{"what": {"[" * 200}{"]" * 200}}}')
        assert await rollouts.call(1, "get", {"what": "bytearray(1 << 60)"}) == ENVIRONMENT_FAILED
        assert [await rollouts.finish(key) for key in (0, 1)] == [0, -1]
    assert said == ['["a", "b", "c"]', "<generator object <genexpr>>", "dict_keys(['a'])", "nan", CALL_FAILED]
    command("export", tmp_path, "--out", out := tmp_path / "run.jsonl", "--messages")
    first, second = map(json.loads, out.read_text().splitlines())
    assert [each["content"] for each in first["messages"][2::2]] == said
    assert (first["steps"], first["reward"], second["reward"]) == (4, 0, -1)
