"""A program written against release f5dbda1."""

import isolate


def attempt(call, *args):
    try:
        return call(*args)
    except isolate.IsolateError as error:
        return type(error).__name__


def show(step):
    print(step.index, step.seed, ascii(step.observation)[-120:], step.reward, step.done, step.info)


def main(client):
    for target, actions in {
        "textarena:Bandit-v0": ["[red]", "[blue]"],
        "textarena:2048-v0": ["[up]", "[left]"],
        "textarena:RushHour-v0": ["[X+]"],
        "python:tests.envs:Draws": ["go", "end"],
        "python:tests.envs:DrawingConstructor": ["go"],
    }.items():
        with client.open(target) as session:
            for seed in (1, 2, 1):
                show(session.reset(seed))
                for action in actions:
                    show(session.step(action))
    with client.open(isolate.Spec("python:tests.envs:History", reuse_worker=True)) as session:
        print([session.reset(1).observation["extra"] for _ in range(3)])
    with client.open(isolate.Spec("python:tests.envs:Draws", replayable=True)) as session:
        print(attempt(session.step, "go"), attempt(session.reset, -1))
        session.set("bonus", 10)
        show(session.reset(7, "named", level=2))
        print(session.call("roll"), attempt(session.step, "raise"), attempt(session.step, "segfault"))
        with session.fork()[0] as fork, client.attach("named") as holder:
            for step in client.step_many([(fork, "go"), (holder, "go")]):
                show(step)
            print(attempt(session.step, "go"), holder.get("taken"), attempt(fork.reset, 1, "named"))
            print([(row.target, row.state, row.steps) for row in client.episodes() if row.episode_id == "named"])
            show(holder.reset(7))
    print(attempt(session.reset), attempt(client.attach, "never"), attempt(client.open, "textarena:None-v0"))


if __name__ == "__main__":
    with isolate.Runtime() as client:
        main(client)
