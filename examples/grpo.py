"""Two steps of TRL's GRPO on the CPU, with tools that hang and crash. It needs the `trl` extra, and a tokenizer.

The model is tiny and random, so its tool calls are scripted. With a real one, use `GRPOTrainer` as it is.
"""

import ctypes
import json
import random
import tempfile
import time
from importlib.resources import files

from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

import isolate


class Guess:
    def reset(self, **row: object) -> str:
        self.secret, self.won = random.randrange(10**6), False  # it ignores its seed, as many do
        return f" Game {self.secret}."

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        if number == 0:
            time.sleep(3600)
        if number == 1:
            ctypes.string_at(0)
        self.won = number % 2 == self.secret % 2
        return "Near." if self.won else "Far."

    def get_reward(self) -> float:
        return float(self.won)


class Scripted(GRPOTrainer):
    """The rollouts of a group guess 0, 1, 2 and 3, and then stop."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        def reply(number, ids):
            call = json.dumps({"name": "guess", "arguments": {"number": number % 4}})
            text = "Done." if "<tool_response>" in tokenizer.decode(ids) else f"<tool_call>\n{call}\n</tool_call>"
            return tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)

        return [reply(number, ids) for number, ids in enumerate(prompt_ids)], None, None


def report(prompts, completions, seed, **kwargs):
    for prompt, completion, each in zip(prompts, completions, seed, strict=True):
        print(f"seed {each}:", prompt[-1]["content"], "->", completion[1]["content"])
    return [0.0] * len(prompts)


tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
rows = [{"prompt": [{"role": "user", "content": "Play."}], "seed": seed} for seed in (1, 2)]

with tempfile.TemporaryDirectory() as folder, isolate.Runtime(f"{folder}/run", record=True) as runtime:
    Scripted(
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        report,
        GRPOConfig(folder, per_device_train_batch_size=4, num_generations=4, max_steps=2, use_cpu=True, bf16=False),
        Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=isolate.trl.environment(Guess, step_timeout=2, fault_reward=-1.0, runtime=runtime),
    ).train()
    print("outcomes:", sorted((episode.tags["seed"], episode.outcome) for episode in isolate.read_run(f"{folder}/run")))
