"""The script that defines the promise. It reads lines of JSON, [id, seed, players, actions], and answers each.

Importing TextArena takes seconds, so each episode is played in a fork of an interpreter that has done nothing else.
"""

import contextlib
import json
import os
import random
import sys

import nltk
import numpy
import textarena

nltk.download = lambda *args, **kwargs: True


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def play(env_id, seed, players, actions):
    seed_all(seed)
    env = textarena.make(env_id)
    seed_all(seed)
    env.reset(num_players=players, seed=seed)
    trajectory = [env.get_observation()]
    for action in actions:
        try:
            done, _ = env.step(action)
        except Exception as error:
            return [*trajectory, type(error).__name__]
        trajectory.append(env.get_observation())
        if done:
            trajectory.append(env.close())
    return trajectory


for line in sys.stdin:
    if not os.fork():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = play(*json.loads(line))
        except Exception as error:
            result = error
        print(ascii(result), flush=True)
        os._exit(0)
    os.wait()
