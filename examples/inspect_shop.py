"""An Inspect task whose tools have a process for each sample.

Run it in this folder: inspect eval inspect_shop.py --model PROVIDER/MODEL
"""

from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver
from inspect_ai.tool import ToolDef, ToolParams
from shop import Shop

import isolate

# Inspect copies a sample's state, so that holds no object. Its uuid is the key of one here.
rollouts = isolate.aio.Rollouts(Shop, checkpoint=1, step_timeout=10)


def as_tool(key: str, name: str, description: str, parameters: dict) -> object:
    async def call(**kwargs: Any) -> str:
        return await rollouts.call(key, name, kwargs)

    return ToolDef(call, name, description, ToolParams(**parameters)).as_tool()


@solver
def start():
    async def solve(state, generate):
        first = await rollouts.start(state.uuid, seed=state.sample_id, **state.metadata)
        state.messages.append(ChatMessageUser(content=first))
        state.tools = [as_tool(state.uuid, **tool) for tool in rollouts.tools]
        return state

    return solve


@scorer(metrics=[mean()])
def reward():
    async def score(state, target):
        reward = await rollouts.finish(state.uuid)
        return None if reward is None else Score(value=reward)  # a lost rollout stays unscored

    return score


async def clean_up(state):
    if state.uuid in rollouts:  # it failed before it was scored
        await rollouts.finish(state.uuid)


@task
def shop():
    samples = [Sample("Serve the customer.", metadata={"wanted": wanted}) for wanted in ("pear", "plum")]
    return Task(samples, setup=start(), solver=generate(), scorer=reward(), cleanup=clean_up, epochs=2)
