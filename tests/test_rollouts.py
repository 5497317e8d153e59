"""Objects that are awaited, and `Rollouts`."""

import asyncio
import datetime
import decimal
import enum
import functools
import inspect
import json
import os
import random
import re
import threading
import time

import numpy as np
import psutil
import pytest

import isolate
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED
from tests.envs import Repl
from tests.support import EVERYTHING, Served, command, kill, script, wait_until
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
        assert add["description"] == inspect.getdoc(Notes.add) and add["parameters"]["required"] == ["text"]
        assert add["parameters"]["properties"]["times"] == {
            "default": 1,
            "description": "How often.",
            "type": "integer",
        }
        firsts = [
            await rollouts.start(key, seed=task, task=task) for key, task in (("a", "T1"), ("b", "T1"), ("c", "T2"))
        ]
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

    async with isolate.aio.Rollouts(build, runtime=runtime, sandbox=False) as rollouts:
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
        assert (await rollouts.call(1, "get", {"what": "bytearray(1 << 60)"})).startswith("MemoryError")
        await rollouts.call(1, "get", {"what": "__import__('os').pipe()"})  # which no checkpoint can carry
        assert await rollouts.call(1, "get", {"what": asked[-1]}) == ENVIRONMENT_FAILED
        assert [await rollouts.finish(key) for key in (0, 1)] == [0, -1]
    assert said == ['["a", "b", "c"]', "<generator object <genexpr>>", "dict_keys(['a'])", "nan", CALL_FAILED]
    command("export", tmp_path, "--out", out := tmp_path / "run.jsonl", "--messages")
    first, second = map(json.loads, out.read_text().splitlines())
    assert [each["content"] for each in first["messages"][2::2]] == said
    assert (first["steps"], first["reward"], second["reward"]) == (4, 0, -1)


class Walk:
    """Its rewards are all negative."""

    def reset(self, log=None):
        self.log, self.path = log, [random.random()]
        return f"You are at {self.path[0]}."

    def go(self, by: float = 1) -> str:
        self.path.append(self.path[-1] + by * random.random())
        return f"You are at {self.path[-1]}."

    def run(self, code: str):
        return eval(code)

    def get_reward(self):
        return -self.path[-1]

    def close(self):
        if self.log:
            time.sleep(0.2)
            open(f"{self.log}/{os.getpid()}", "w").close()


@awaited
async def test_a_lost_rollout_has_no_reward_unless_one_was_chosen(runtime):
    for given, expected in (({}, None), ({"fault_reward": np.float32(-2)}, -2.0)):
        async with isolate.aio.Rollouts(Walk, runtime=runtime, **given) as rollouts:
            await rollouts.start(0)
            assert await rollouts.call(0, "run", {"code": "os._exit(1)"}) == ENVIRONMENT_FAILED
            assert await rollouts.finish(0) == expected
    for wrong in (float("nan"), "1", [1]):
        with pytest.raises(isolate.ConfigError, match="fault_reward"):
            isolate.aio.Rollouts(Walk, fault_reward=wrong)


@awaited
async def test_a_group_shares_any_plain_seed_and_with_none_each_rollout_draws_its_own(runtime):
    async with isolate.aio.Rollouts(Walk, runtime=runtime) as rollouts:
        seeds = [(3, "a"), (3, "a"), (4, "a"), None, None]
        firsts = [await rollouts.start(key, seed=seed) for key, seed in enumerate(seeds)]
    assert firsts[0] == firsts[1] and len(set(firsts)) == 4


@awaited
async def test_forks_go_on_from_where_their_parent_stands_and_each_has_its_key_in_the_run(tmp_path):
    async with (
        isolate.aio.Runtime(tmp_path, record=True) as runtime,
        isolate.aio.Rollouts(Walk, runtime=runtime) as rollouts,
    ):
        await rollouts.start(("p", 1), seed=1)
        await rollouts.call(("p", 1), "go", "")
        await rollouts.fork(("p", 1), "same", "other")
        await rollouts.tag("other", step=7)
        with pytest.raises(isolate.EpisodeExists):
            await rollouts.fork("same", "new", "other")
        assert "new" not in rollouts
        for key, by in ((("p", 1), 1), ("same", 1), ("other", 2)):
            await rollouts.call(key, "go", {"by": by})
        rewards = [await rollouts.finish(key) for key in (("p", 1), "same", "other")]
    assert rewards[0] == rewards[1] != rewards[2]
    found = {json.dumps(each.tags): (each.reward, each.steps) for each in isolate.read_run(tmp_path)}
    keys = ['{"key": ["p", 1]}', '{"key": "same"}', '{"key": "other", "step": 7}']
    assert found == {key: (reward, 2) for key, reward in zip(keys, rewards, strict=True)}


async def begin_fifty(rollouts):
    """Each gets as far as its key says. One call of some is refused, and never reaches its environment."""

    async def begin(key):
        seen = [await rollouts.start(key, seed=("step", key))]
        for name in ["go", "fly", "go"][: key % 4]:
            seen.append(await rollouts.call(key, name))
        return seen

    return await asyncio.gather(*map(begin, range(50)))


@pytest.mark.full
@awaited
async def test_a_new_process_finishes_the_rollouts_of_a_trainer_that_was_killed(runtime, tmp_path):
    async def finish(rollouts, key):
        return await rollouts.call(key, "go"), await rollouts.finish(key)

    async with isolate.aio.Rollouts(Walk, runtime=runtime) as rollouts:
        seen = await begin_fifty(rollouts)
        undisturbed = [await finish(rollouts, key) for key in range(50)]
    source = """
        import asyncio, sys, isolate
        from tests.test_rollouts import Walk, begin_fifty
        async def main():
            rollouts = isolate.aio.Rollouts(Walk, runtime=await isolate.aio.Runtime(sys.argv[1]), replayable=True)
            await begin_fifty(rollouts)
            await rollouts.start("done"), await rollouts.finish("done")
            for key in range(0, 50, 5):  # the trainer's own checkpoint doesn't have these calls
                await rollouts.call(key, "go", {"by": 9})
            print("ready")
            await asyncio.sleep(300)
        asyncio.run(main())
    """
    with script(source, tmp_path) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        for process in [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children()]:
            kill(process.pid)
    async with (
        isolate.aio.Runtime(tmp_path) as again,
        isolate.aio.Rollouts(Walk, runtime=again, replayable=True) as rollouts,
    ):
        assert sorted(await rollouts.unfinished()) == list(range(50))
        with pytest.raises(isolate.ConfigError, match="only 1 calls"):
            await rollouts.resume(1, 2)
        resumed = [await rollouts.resume(key, None if key % 5 else key % 4) for key in range(50)]
        assert resumed == seen and [await finish(rollouts, key) for key in range(50)] == undisturbed
        assert await rollouts.unfinished() == []
        with pytest.raises(isolate.UnknownEpisode, match="no unfinished rollout 'done'"):
            await rollouts.resume("done")


@awaited
async def test_a_rollout_that_isnt_replayable_is_never_resumed(tmp_path):
    async with isolate.aio.Runtime(tmp_path) as runtime:
        async with isolate.aio.Rollouts(Walk, runtime=runtime) as rollouts:
            await rollouts.start(0)
        async with isolate.aio.Rollouts(Walk, runtime=runtime, replayable=True) as rollouts:
            assert await rollouts.unfinished() == []


@awaited
async def test_a_result_is_bounded_valid_text_or_costs_only_its_call(runtime):
    async with isolate.aio.Rollouts(Walk, runtime=runtime, max_result_chars=200, checkpoint=1, step_timeout=2) as each:
        await each.start(0)

        def run(code):
            return each.call(0, "run", {"code": code})

        assert len(long := await run("'a' * 999 + 'z'")) <= 200 and re.fullmatch(r"a+\n.*cut.*\na+z", long)
        assert (await run("'\\udcff'")).encode() and "0x" not in await run("{'a': [object(), len, [].pop]}")
        assert "holds itself" in await run("(x := [], x.append(x))")
        assert "levels deep" in await run("__import__('functools').reduce(lambda x, _: [x], range(9999), 0)")
        slow = "type('Slow', (), {'__repr__': lambda self: time.sleep(60)})()"
        assert await run(slow) == CALL_FAILED and await run("1") == "1"


@pytest.mark.parametrize("cancelled", ["start", "finish"])
@awaited
async def test_a_start_or_a_finish_that_is_cancelled_still_closes_the_object(tmp_path, cancelled):
    class Slow(Walk):
        def reset(self, log):
            super().reset(log)
            open(f"{log}/begun", "w").close()
            time.sleep(0.3)

    async with isolate.aio.Runtime() as runtime:
        async with isolate.aio.Rollouts(Slow, runtime=runtime, sandbox=isolate.Sandbox(shared=[tmp_path])) as rollouts:
            task = asyncio.create_task(rollouts.start(0, log=str(tmp_path)))
            await asyncio.to_thread(wait_until, (tmp_path / "begun").exists)
            if cancelled == "finish":
                await task
                task = asyncio.create_task(rollouts.finish(0))
                await asyncio.sleep(0.05)
            assert task.cancel() and (await asyncio.wait([task]))[0].pop().cancelled() and 0 not in rollouts
        (pid,) = (int(each.name) for each in tmp_path.iterdir() if each.name != "begun")
        await asyncio.to_thread(wait_until, lambda: not psutil.pid_exists(pid))


@pytest.mark.full
@awaited
async def test_a_broker_serves_a_tool_class_with_one_line_and_by_name(tmp_path):
    settings = 'tools = ["tests.test_rollouts:Walk"]\n[specs.walk]\ntarget = "object:tests.test_rollouts:Walk"\n'
    (tmp_path / "broker.toml").write_text(settings)
    with Served("--config", tmp_path / "broker.toml") as served:
        played = []
        for target in (Walk, "walk"):
            async with isolate.aio.connect(served.address) as client, isolate.aio.Rollouts(target, runtime=client) as r:
                said = [r.tools, await r.start(0, seed=1), await r.call(0, "go", '{"by": 2}')]
                played.append([*said, await r.call(0, "go", {"by": "far"}), await r.finish(0)])
        assert played[0] == played[1] and "Wrong arguments" in played[0][3] and played[0][4] < 0


@pytest.mark.full
@awaited
async def test_a_tool_that_the_broker_refuses_is_raised():
    with Served(*EVERYTHING[:4]) as served:
        async with isolate.aio.connect(served.address) as client, isolate.aio.Rollouts(Walk, runtime=client) as each:
            await each.start(0)
            with pytest.raises(isolate.NotAllowed):
                await each.call(0, "go")


class Tally:
    def __init__(self, price=1):
        self.price, self.items = price, []

    def reset(self, then="pass"):
        exec(then)

    def put(self, item: str):
        self.items.append(item)
        return self.items

    def get_reward(self):
        return bytearray(10**15) if "huge" in self.items else decimal.Decimal(len(self.items))


@awaited
async def test_a_key_resumes_only_its_own_latest_rollout(tmp_path):
    async with isolate.aio.Runtime(tmp_path) as runtime:

        def job(**options):
            return isolate.aio.Rollouts(Tally, runtime=runtime, replayable=True, **options)

        async with job() as first:
            for key in ("parent", "again", frozenset({1})):
                await first.start(key), await first.call(key, "put", {"item": "a"})
            await first.call("parent", "put", {"item": "b"}), await first.fork("parent", "child")
        async with job() as second:
            await second.resume("child", calls=1), await second.call("child", "put", {"item": "child's"})
            await second.start("again", then="import os; os._exit(1)")
            cancelled = asyncio.create_task(second.resume("parent", calls=0))
            await asyncio.sleep(0), cancelled.cancel()
        async with job() as third, job(kwargs={"price": 2}) as other:
            assert set(await third.unfinished()) == {"parent", "child", (1,)} and await other.unfinished() == []
            last = [(await third.resume(key))[-1] for key in ("parent", "child")]
            assert last == ['["a", "b"]', """["a", "child's"]"""]


@awaited
async def test_a_blow_up_outside_a_tool_costs_one_rollout_and_the_run_has_the_rewards_that_were_given(tmp_path):
    async with (
        isolate.aio.Runtime(tmp_path, record=True) as runtime,
        isolate.aio.Rollouts(Tally, runtime=runtime) as rollouts,
    ):
        assert await rollouts.start("reset", then="bytearray(10**15)") == ENVIRONMENT_FAILED
        for key in ("huge", "small"):
            await rollouts.start(key), await rollouts.call(key, "put", {"item": key})
        given = {key: await rollouts.finish(key) for key in ("reset", "huge", "small")}
    assert given == {"reset": None, "huge": None, "small": 1.0}
    assert given == {each.tags["key"]: each.reward for each in isolate.read_run(tmp_path)}


@awaited
async def test_rollouts_whose_builders_hold_other_values_are_not_taken_for_each_other(tmp_path):
    def closure(price):
        def build():
            return Tally(price)

        return build

    def with_a_default(price):
        def build(options={"price": price, "kind": Tally}):  # noqa: B006
            return options["kind"](options["price"])

        return build

    async with isolate.aio.Runtime(tmp_path) as runtime:
        for builder in (lambda price: functools.partial(Tally, price=price), closure, with_a_default):
            async with isolate.aio.Rollouts(builder(1), runtime=runtime, replayable=True) as first:
                await first.start("key")
            for price, found in ((1, ["key"]), (2, [])):
                assert await isolate.aio.Rollouts(builder(price), runtime=runtime).unfinished() == found


class Wrapped:
    def __init__(self):
        self._inner = Tally()

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def put(self, item: str):
        return self._inner.put(item)


class Status(enum.Enum):
    UNDER_WAY = "under-way"


class Diary:
    def __getattr__(self, name):
        return {}[name] if name == "get_reward" else object.__getattribute__(self, name)

    def book(self, day: datetime.date, status: Status, guests: str | list[str] = ""):
        return {"weekday": day.weekday(), "status": status, "guests": guests}


@awaited
async def test_a_reward_that_a_wrapper_passes_on_counts_and_a_class_with_none_earns_nothing(runtime):
    async with (
        isolate.aio.Rollouts(Wrapped, runtime=runtime) as one,
        isolate.aio.Rollouts(Diary, runtime=runtime) as two,
    ):
        await one.start(0), await one.call(0, "put", {"item": "a"}), await two.start(0)
        assert (await one.finish(0), await two.finish(0)) == (1, 0)


@awaited
async def test_arguments_become_their_types_and_a_result_gives_an_enum_as_its_schema_does(client):
    async with isolate.aio.Rollouts(Diary, runtime=client) as rollouts:
        await rollouts.start(0)
        said = await rollouts.call(0, "book", {"day": "2026-01-02", "status": "under-way", "guests": '["a"]'})
        assert json.loads(said) == {"weekday": 4, "status": "under-way", "guests": ["a"]}


class Brittle:
    def __init__(self):
        if random.random() < 0.5:
            os._exit(1)


@awaited
async def test_a_crash_in_a_constructor_costs_that_rollout_and_an_error_there_is_raised(client):
    async with isolate.aio.Rollouts(Brittle, runtime=client) as rollouts:
        said = [await rollouts.start(seed, seed) for seed in range(6)]
        assert {*zip(said, [await rollouts.finish(seed) for seed in range(6)], strict=True)} == {
            (None, 0),
            (ENVIRONMENT_FAILED, None),
        }
    with pytest.raises(isolate.SpecError, match="unexpected keyword"):
        await isolate.aio.Rollouts(Brittle, runtime=client, kwargs={"odd": 1}).start(0)
