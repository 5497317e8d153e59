"""The script that defines the promise, for a new interpreter: plain_script.py ID SEED PLAYERS ACTIONS_JSON."""

import json
import random
import sys

import nltk
import numpy
import textarena

nltk.download = lambda *args, **kwargs: True
env_id, seed, players, actions = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4])


def seed_all():
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


seed_all()
env = textarena.make(env_id)
seed_all()
env.reset(num_players=players, seed=seed)
trajectory = [env.get_observation()]
for action in actions:
    try:
        done, _ = env.step(action)
    except Exception as error:
        trajectory.append(type(error).__name__)
        break
    trajectory.append(env.get_observation())
    if done:
        trajectory.append(env.close())
print(f"\n{trajectory!r}")
