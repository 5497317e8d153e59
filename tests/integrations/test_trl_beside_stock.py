"""The same class in a real `GRPOTrainer`, plain and isolated: the trainer must see the same."""

import functools
import json
import os
import random
import threading
import time

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import isolate
from tests.integrations.tiny_model import tiny_model
from tests.support import script


class Handle:
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return "a handle"


class Till:
    @classmethod
    def from_config(cls, config):
        return cls()

    @functools.cache  # noqa: B019
    def solution(self) -> int:
        """The answer, which no model may see."""
        return 12

    def reset(self, start=0, draw=False, **row):
        self.total = start
        return f" It holds {random.random() if draw else start}."

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        self.total += 1 // amount * 0 + amount
        return self.total

    async def double(self) -> int:
        """Double the total."""
        self.total *= 2
        return self.total

    def handle(self) -> object:
        """Get what can't be pickled."""
        return Handle()

    def meet(self, folder: str) -> str:
        """Wait for another rollout.

        Args:
            folder: Where.
        """
        open(f"{folder}/{os.getpid()}", "w").close()
        deadline = time.monotonic() + 20
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return f"met {len(os.listdir(folder))}"

    def get_reward(self) -> float:
        return float(self.total)


def weather(city: str) -> str:
    """Look the weather up.

    Args:
        city: Where.
    """
    return "sunny"


def train(factory, folder, calls, rows):
    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            seen.extend(prompts := tokenizer.batch_decode(prompt_ids))
            turn = "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)
            texts = ["Done." if "<tool_response>" in prompt else turn for prompt in prompts]
            return [tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False) for text in texts], None, None

    def solved(environments, **kwargs):
        seen.append([(isinstance(env, Till), env.total, env.solution()) for env in environments])
        return [0.0] * len(environments)

    (model, tokenizer), seen = tiny_model(), []
    options = {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": len(rows), "logging_steps": 1}
    config = GRPOConfig(str(folder), use_cpu=True, bf16=False, save_strategy="no", max_completion_length=999, **options)
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}], **row} for row in rows])
    trainer = Scripted(
        model, solved, config, rows, processing_class=tokenizer, tools=[weather], environment_factory=factory
    )
    trainer.train()
    return seen, [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


def test_prompts_tool_results_and_rewards_are_those_of_stock(runtime, tmp_path):
    calls = [("double", {}), ("add", {"amount": 5}), ("weather", {"city": "Oslo"}), ("solution", {}), ("handle", {})]
    calls += [("add", {"amount": 0}), ("add", {"cents": 1}), ("add", {"amount": 1})]
    rows = [{"start": 1, "seed": "first"}, {"start": 2, "seed": "second"}]
    stock = train(Till, tmp_path, calls, rows)
    assert train(isolate.trl.environment(Till, runtime=runtime), tmp_path, calls, rows) == stock
    assert sorted(stock[1]) == [14, 16] and "a handle" in stock[0][2] and "answer" not in stock[0][0]


def test_the_trainers_seed_repeats_a_run_and_rollouts_overlap(runtime, tmp_path):
    factory, runs = isolate.trl.environment(Till, runtime=runtime, sandbox=isolate.Sandbox(shared=[tmp_path])), []
    for _ in range(2):
        (folder := tmp_path / "meeting").mkdir()
        runs.append(train(factory, tmp_path, [("meet", {"folder": str(folder)})], [{"draw": True}])[0])
        folder.rename(tmp_path / f"met {len(runs)}")
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1] and all("met 2" in prompt for prompt in runs[0][2:4])


def test_a_lost_rollout_leaves_the_advantages_of_its_group_as_they_are_without_it(runtime, tmp_path):
    class Fragile(Till):
        def add(self, amount: int) -> int:
            """Add to the total.

            Args:
                amount: How much.
            """
            return super().add(amount) if amount else os._exit(1)

    def advantages(amounts):
        class Scripted(GRPOTrainer):
            def _generate_single_turn(self, prompt_ids, *args, **kwargs):
                calls = [json.dumps({"name": "add", "arguments": {"amount": amount}}) for amount in amounts]
                is_first = "<tool_response>" not in tokenizer.decode(prompt_ids[0])
                texts = (
                    [f"<tool_call>\n{call}\n</tool_call>" for call in calls] if is_first else ["."] * len(prompt_ids)
                )
                return [tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False) for text in texts], None, None

        async def squared(environments, **kwargs):
            return [-float(env.total**2) for env in environments]

        model, tokenizer = tiny_model()
        sizes = {"per_device_train_batch_size": len(amounts), "num_generations": len(amounts), "max_steps": 1}
        config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, save_strategy="no", max_completion_length=999, **sizes)
        rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}]}])
        factory = isolate.trl.environment(Fragile, runtime=runtime)
        trainer = Scripted(model, squared, config, rows, processing_class=tokenizer, environment_factory=factory)
        trainer.train()
        return list(trainer._logs["advantages"])

    first, lost, *rest = advantages([-1, 0, -2, -5])
    assert [first, *rest] == pytest.approx(advantages([-1, -2, -5])) and lost == 0 and first > 0.5


def test_two_ranks_record_one_run(tmp_path):
    source = """
        import os, pickle, sys, isolate
        from tests.envs import Repl
        with isolate.Runtime(sys.argv[1], record=True) as runtime:
            env = pickle.loads(pickle.dumps(isolate.trl.environment(Repl, runtime=runtime, fault_reward=-1)))()
            print(env.reset(rank=os.environ["RANK"], fault="segfault" * int(os.environ["RANK"])), env.get_reward())
            sys.stdin.read()
    """
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    with script(source, tmp_path, env=ranks[0]) as first, script(source, tmp_path, env=ranks[1]) as second:
        assert [each.stdout.readline().split()[-1] for each in (first, second)] == ["1.0", "-1.0"]
    assert sorted((each.task["rank"], each.reward) for each in isolate.read_run(tmp_path)) == [("0", 1), ("1", -1)]
