"""A program written against release e64575b."""

import asyncio
import subprocess
import sys
import tempfile

import isolate
from tests.envs import Repl
from tests.release.program_f5dbda1 import attempt, show


def play(runtime):
    for seed in (1, 2):
        env = isolate.textarena.make("TicTacToe-v0", runtime=runtime)
        env.reset(num_players=2, seed=seed)
        env.session.tag(group=seed)
        print(env.step("[0]"), env.step("[3]"))
        with env.session.snapshot() as point:
            print(env.step("[8]"), env.session.restore(point).index)
        print([env.step(move)[0] for move in ("[1]", "[4]", "[2]")], env.close()[0], env.state.turn)
    with runtime.open("textarena:Bandit-v0") as session:
        for seed in (3, 4):
            session.reset(seed)
            show(session.step("[red]"))
        print(attempt(runtime.attach, "never"), [row.steps for row in runtime.episodes()])
        replay = [sys.executable, "-m", "isolate", "replay", session.journal]
        print(subprocess.run(replay, capture_output=True, text=True).stdout.splitlines()[-1])


async def roll_out(runtime):
    async with isolate.aio.Rollouts(Repl, runtime=runtime, checkpoint=1) as rollouts:
        print(await rollouts.start("a", seed=1), await rollouts.call("a", "run", {"code": "x = 2"}))
        print(await rollouts.call("a", "run", {"code": "fault('segfault')"}), await rollouts.finish("a"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with isolate.Runtime(folder, record=True) as runtime:
            play(runtime)
            asyncio.run(roll_out(runtime))
        for episode in isolate.read_run(folder):
            print(episode.seed, episode.tags, episode.steps, episode.reward, episode.outcome, len(episode.branches))
