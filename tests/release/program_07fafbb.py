"""A program written against release 07fafbb."""

import copy
import datetime
import os

import isolate
from tests.envs import Repl
from tests.release.program_f5dbda1 import attempt, show


def main(client):
    with client.open("textarena:Bandit-v0") as one, client.open("textarena:Bandit-v0") as other:
        for seed in (1, 2):
            for step in client.reset_many([(one, seed), (other, 3)]) + client.step_many([(one, "[red]")]):
                show(step)
            one.tag(group=seed)
    for options in ({"checkpoint": 1}, {"checkpoint": 2, "replayable": True}, {"renew": True, "replayable": True}):
        with client.open(isolate.Spec("python:tests.envs:Draws", **options)) as session:
            for seed in (4, 5):
                show(session.reset(seed))
                for action in ("go", "segfault", "go", "os._exit", "go"):
                    print(getattr(result := attempt(session.step, action), "observation", result))
            with session.fork()[0] as fork:
                print(attempt(fork.step, "segfault"), fork.step("go").observation, "last words" in fork.output())
    shown = "os.urandom(4).hex(), time.time(), os.listdir()"
    surroundings = {"seed_entropy": True, "clock": datetime.datetime(2020, 1, 1), "private_cwd": True}
    with client.open(isolate.Spec("python:tests.envs:Evaluates", {"show": shown}, **surroundings)) as session:
        show(session.reset(6))
        show(session.step("open('file', 'w').close()"))
    tools = isolate.isolated(Repl, runtime=client, checkpoint=1)(greeting="hello", x=5)
    print(tools.reset(seed=1), tools.run("x += 1"), attempt(tools.run, "x = 0; fault('segfault')"), tools.secret)
    print(copy.deepcopy(tools).run("x += 1"), tools.run("pass"), isolate.session_of(tools).pid != os.getpid())


if __name__ == "__main__":
    with isolate.Runtime() as client:
        main(client)
