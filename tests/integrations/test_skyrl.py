import json
import pickle
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.envs.gsm8k.env import GSM8kEnv
from skyrl_gym.envs.sql.env import SQLEnv

import isolate
from tests.envs import fault
from tests.support import command

PROMPT = [{"role": "user", "content": "Go."}]


class Dice(BaseTextEnv):
    def __init__(self, env_config=None, extras=None):
        super().__init__()
        fault((extras or {}).get("built", "well"))
        self.rolls = [random.random()]

    def step(self, action):
        fault(action)
        self.rolls.append(random.random())
        said = [{"role": "user", "content": str(self.rolls)}]
        return {"observations": said, "reward": 1.0, "done": action == "stop", "metadata": {}}

    def get_metrics(self):
        return {"rolls": len(self.rolls)}


def roll_out(entry_point, actions, **arguments):
    """As SkyRL's generator does."""
    env = skyrl_gym.make(skyrl_gym.envs.registration.EnvSpec("any", entry_point), **arguments)
    seen = [env.init(PROMPT)]
    for action in actions:
        seen.append(env.step(action))
        if seen[-1]["done"]:
            break
    metrics = env.get_metrics()
    env.close()
    return seen, metrics


@pytest.mark.parametrize("answer", ["#### 42", "#### 41"])
def test_gsm8k_equals_stock(client, answer):
    arguments = {"env_config": None, "extras": {"reward_spec": {"ground_truth": "42"}}}
    stock = roll_out(GSM8kEnv, [answer], **arguments)
    assert roll_out(isolate.skyrl.environment(GSM8kEnv, runtime=client), [answer], **arguments) == stock
    assert stock[0][1]["reward"] == (answer == "#### 42")


def test_sql_equals_stock(runtime, tmp_path):
    (folder := tmp_path / "spider" / "database" / "shop").mkdir(parents=True)
    sqlite3.connect(folder / "shop.sqlite").executescript("create table t(x); insert into t values (7)").close()
    extras = {"db_id": "shop", "data": "spider", "reward_spec": {"ground_truth": "select x from t"}}
    arguments = {"env_config": OmegaConf.create({"db_path": str(tmp_path)}), "extras": extras}
    actions = [f"<think>So.</think><{tag}>select x from t</{tag}>" for tag in ("sql", "solution")]
    stock = roll_out(SQLEnv, actions, **arguments)
    assert roll_out(isolate.skyrl.environment(SQLEnv, runtime=runtime), actions, **arguments) == stock
    assert "7" in str(stock[0][1]) and stock[0][2]["reward"] == 1


def test_a_fault_ends_one_rollout_of_a_batch_and_a_group_agrees(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime, ThreadPoolExecutor(8) as pool:
        entry_point = isolate.skyrl.environment(Dice, runtime=runtime, step_timeout=2, fault_reward=-5)
        entry_point = pickle.loads(pickle.dumps(entry_point))
        batch = [(1, "stop"), (1, "stop"), (2, "stop"), (3, "segfault"), (4, "hang")]
        results = list(
            pool.map(lambda row: roll_out(entry_point, ["go", row[1]], extras={"task": row[0], "seed": row[0]}), batch)
        )
    assert results[0] == results[1] != results[2]
    assert [(seen[-1]["reward"], seen[-1]["done"]) for seen, _ in results] == [(1, True)] * 3 + [(-5, True)] * 2
    assert entry_point.aggregate_metrics([metrics for _, metrics in results]) == {"rolls": 3}
    found = sorted((each.task["task"], each.steps, each.reward, each.outcome) for each in isolate.read_run(tmp_path))
    assert found == [(1, 2, 2, "done")] * 2 + [(2, 2, 2, "done"), (3, 1, -4, "crashed"), (4, 1, -4, "crashed")]
    command("export", tmp_path, "--out", tmp_path / "run.jsonl", "--messages", "--tag", "task=2")
    messages = json.loads((tmp_path / "run.jsonl").read_text())["messages"]
    assert messages[:3] == [*PROMPT, {"role": "assistant", "content": "go"}, *results[2][0][1]["observations"]]


def test_a_read_before_init_changes_nothing_and_a_rollout_that_is_cut_short_has_metrics(runtime):
    touched, untouched = (isolate.skyrl.environment(Dice, runtime=runtime)(extras={"seed": 1}) for _ in "12")
    assert touched.max_turns == 1 and touched.init(PROMPT) == untouched.init(PROMPT)
    assert touched.step("go") == untouched.step("go") and touched.get_metrics() == {"rolls": 2}


def test_by_default_a_lost_rollout_is_below_every_honest_one_and_out_of_the_metrics(runtime):
    class Strict(Dice):
        @staticmethod
        def aggregate_metrics(metrics):
            return {"most": max(each["rolls"] for each in metrics)}

    entry_point = isolate.skyrl.environment(Strict, runtime=runtime)
    results = [roll_out(entry_point, ["go", last], extras={}) for last in ("stop", "stop", "segfault")]
    assert [sum(step["reward"] for step in seen[1:]) for seen, _ in results] == [2, 2, isolate.skyrl.LOST_REWARD]
    assert results[0] != results[1] and entry_point.aggregate_metrics([each for _, each in results]) == {"most": 3}


def test_another_kind_of_class_is_refused():
    with pytest.raises(isolate.SpecError, match=r"skyrl_gym\.Env"):
        isolate.skyrl.environment(dict)


def test_a_crash_in_a_rows_constructor_costs_that_rollout(runtime):
    entry_point = isolate.skyrl.environment(Dice, runtime=runtime, fault_reward=-5)
    (first, step), metrics = roll_out(entry_point, ["go"], extras={"built": "segfault"})
    assert (first, step["reward"], step["done"], metrics) == ((PROMPT, {}), -5, True, {"isolate_fault": True})
