import asyncio
import inspect
import re

import pytest

import isolate
from isolate.trl import CALL_FAILED, ENVIRONMENT_FAILED, environment
from tests.envs import Base, Repl
from tests.support import ROOT, started


def test_real_training_gives_a_group_one_game_and_outlasts_a_hang_and_a_segfault():
    with started(ROOT / "examples" / "grpo.py", env={"HF_HUB_DISABLE_TELEMETRY": "1"}) as training:
        output = training.stdout.read()
        assert training.wait() == 0
    rollouts = re.findall(r"seed (\d): Play\. Game (\d+)\. -> (.*)", output)
    assert len(rollouts) == 4 and len({game for _, game, _ in rollouts}) == len({each[:2] for each in rollouts}) == 2
    assert {said for *_, said in rollouts} == {"Near.", "Far."}  # no reward function is asked about a lost rollout
    outcomes = [(seed, outcome) for seed in (1, 2) for outcome in ("crashed", "crashed", "done", "done")]
    assert f"outcomes: {outcomes}" in output and "'rewards/Guess/mean'" in output


def test_the_trainer_sees_the_same_tools_all_async_and_they_run_side_by_side(runtime, tmp_path):
    from transformers.utils import get_json_schema

    async def meet(group):
        return await asyncio.gather(*(each.later(str(tmp_path)) for each in group))

    factory = environment(Repl, runtime=runtime, sandbox=isolate.Sandbox(shared=[tmp_path]))
    group = [factory(), factory()]
    names = [name for name, _ in inspect.getmembers(factory, inspect.isfunction) if not name.startswith("_")]
    assert names == ["get_reward", "later", "reset", "run"] and inspect.iscoroutinefunction(group[0].run)
    assert get_json_schema(group[0].run) == get_json_schema(Repl().run)
    assert [each.reset(prompt=[], seed=3) for each in group] == ["ready"] * 2 and len(
        set(asyncio.run(meet(group)))
    ) == 1
    with pytest.raises(ZeroDivisionError, match=r"^division by zero$"):
        asyncio.run(group[0].run("1 / 0"))


@pytest.mark.parametrize("where", ["reset", "tool", "memory", "get_reward"])
def test_a_fault_costs_its_rollout_and_the_instance_is_used_again(runtime, where):
    env = environment(Repl, fault_reward=-2, runtime=runtime, memory_limit=64 << 20)()
    code = {"tool": "fault('segfault')", "memory": "x = bytearray(1 << 30)"}.get(where, "x = 'crash the grader'")
    first, said = env.reset(seed=1, fault="segfault" if where == "reset" else None), asyncio.run(env.run(code))
    assert (first == ENVIRONMENT_FAILED, said == ENVIRONMENT_FAILED) == (where == "reset", where != "get_reward")
    assert env.get_reward() == -2
    assert (env.reset(seed=1), asyncio.run(env.run("x = 1")), env.get_reward()) == ("ready", "1", 1.0)


def test_a_lost_rollout_has_no_reward_and_no_invented_attributes(runtime):
    env = environment(Repl, runtime=runtime)()
    env.reset(prompt=[])
    assert asyncio.run(env.run("fault('segfault')")) == ENVIRONMENT_FAILED and env.get_reward() is None
    with pytest.raises(AttributeError, match="lost to a fault"):
        _ = env.secret


def test_a_rollout_whose_reset_crashed_has_the_fault_reward_in_the_run(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        factory = environment(Repl, fault_reward=-1, runtime=runtime)
        good, lost = factory(), factory()
        good.reset(seed=2, **{f"column{number}": "字" * 1000 for number in range(20)})
        lost.reset(seed=3, fault="segfault")
        assert (good.get_reward(), lost.get_reward()) == (1.0, -1)
    assert sorted((each.seed, each.reward) for each in isolate.read_run(tmp_path)) == [(2, 1.0), (3, -1.0)]


@pytest.mark.parametrize("error", ["StopIteration", "KeyboardInterrupt", "__import__('asyncio').CancelledError"])
def test_an_error_that_an_event_loop_cant_take_arrives_as_one_that_it_can(runtime, error):
    env = environment(Repl, runtime=runtime)()
    env.reset(seed=1)
    with pytest.raises(RuntimeError, match=r"^no match$"):
        asyncio.run(asyncio.wait_for(env.run(f"raise {error}('no match')"), 30))
    assert asyncio.run(env.run("x = 1")) == "1"


def test_with_a_checkpoint_the_rollout_goes_on(runtime):
    env = environment(Repl, runtime=runtime, checkpoint=1)()
    env.reset(seed=1)
    assert [asyncio.run(env.run(code)) for code in ("x = 1", "fault('segfault')", "pass")] == ["1", CALL_FAILED, "1"]
    assert env.get_reward() == 1.0


def test_a_textarena_game_has_one_tool(runtime):
    one, other = (environment("textarena:TicTacToe-v0", runtime=runtime)() for _ in range(2))
    assert one.reset(seed=1, prompt=[]) == other.reset(seed=1, prompt=[]) and one.get_reward() == 0
    said = [asyncio.run(one.move(f"[{cell}]")) for cell in (0, 3, 1, 4, 2, 5)]
    assert "You are Player 0" not in said[1] and said[-1] == "The game is over." and one.get_reward() == 1


def test_what_is_wrong_fails_before_training(runtime):
    class Broken(Base):
        def __init__(self):
            raise OSError("no level")

    for env, fields, said in (
        (Broken, {}, "no level"),
        (object, {}, "no reset"),
        (Repl, {"step_timeout": 0}, "step_timeout"),
        ("gym:CartPole-v1", {}, "a class or"),
        ("textarena:Wordel-v0", {}, "Did you mean"),
    ):
        with pytest.raises(isolate.SpecError, match=said):
            environment(env, runtime=runtime, **fields)
