"""Branch a group of rollouts from one mid-game position of 2048, as group-based policy methods do."""

import random

import isolate

MOVES = ["[up]", "[left]", "[down]", "[right]"]

with isolate.Runtime() as runtime, runtime.open("textarena:2048-v0") as session:
    session.reset(seed=7)
    session.set("state.error_allowance", 100)  # a move that shifts nothing isn't to end the game
    for move in MOVES * 3:
        session.step(move)

    # Each fork has the position and the random stream, so rollouts differ only by their actions.
    group = session.fork(8)
    policies = {fork: random.Random(number) for number, fork in enumerate(group)}
    for _ in range(30):
        runtime.step_many((fork, policy.choice(MOVES)) for fork, policy in policies.items() if not fork.last.done)

    scores = [fork.get("state.game_state.score") for fork in group]
    print(f"{len(group)} rollouts from step {session.last.index}: scores {scores}")
    print("advantages:", [score - sum(scores) / len(scores) for score in scores])
