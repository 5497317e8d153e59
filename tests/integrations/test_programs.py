"""Generated programs of reads, writes, calls, resets and kills do the same through a proxy as on the original.

A seeded reset gives a new environment with the caller's settings, so that is what the plain side is given there.
"""

import gymnasium
import numpy as np
import pytest
import textarena
from hypothesis import given, settings
from hypothesis import strategies as st

import isolate
from tests.support import ended, kill


class Tasks:
    def __init__(self):
        self.level, self.place, self.log, self.reads = 1, -1, [], 0
        self.table = {"weights": np.zeros(2)}

    def reset(self, seed=None):
        self.place += 1
        self.hand = [[0]]
        return self.place, self.level, list(self.log)

    def work(self, chat):
        self.log.append(self.level)
        chat["turns"].append(len(self.log))
        return self.reads, repr(self.table), repr(self.hand)

    @property
    def ticket(self):
        self.reads += 1
        return self.reads


class Walk(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(10**6)

    def __init__(self):
        self.level, self.steps, self.table = 1, 0, {"weights": np.zeros(2)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand = [[0]]
        return self.steps, {}

    def step(self, action):
        self.steps += self.level
        return int(self.np_random.integers(10**6)), 0.0, False, False, {"all": repr((self.table, self.hand))}

    def peek(self):
        return self.steps


SETTINGS = ["e.level = n", "e.note = n", "e.table[n % 2] = n", "e.table['weights'][:] = n"]
READS = ["e.level", "getattr(e, 'note', None)", "repr(e.table)", "e.hand", "e.hand[0].append(n)"]
KINDS = {
    "object": {
        "plain": Tasks,
        "isolated": lambda runtime: isolate.isolated(Tasks, runtime=runtime, replayable=True)(),
        "settings": SETTINGS,
        "others": [*READS, "e.ticket", "e.log", "e.work(chat := {'turns': [n]}), chat", "e.reset()"],
        "seeded reset": "e.reset(seed=n)",
    },
    "gymnasium": {
        "plain": Walk,
        "isolated": lambda runtime: isolate.gym.make(Walk, runtime=runtime),
        "settings": SETTINGS,
        "others": [*READS, "e.step(0)", "e.peek()", "e.reset()"],
        "seeded reset": "e.reset(seed=n)",
    },
    "textarena": {
        "plain": lambda: textarena.make("GuessTheNumber-v0"),
        "isolated": lambda runtime: isolate.textarena.make("GuessTheNumber-v0", runtime=runtime),
        "settings": ["e.env.env.max_turns = 50 + n", "e.note = n"],
        "others": [
            *("getattr(e, 'note', None)", "e.state.max_turns", "e.state.game_state", "e.state.logs"),
            "e.state.game_state.update(game_number=19)",
            "setattr(e.state, 'error_allowance', 99 + n)",
            "e.guessed_numbers if hasattr(e, 'guessed_numbers') else None",
            "e.state.add_observation(message=str(n), observation_type=MESSAGE), e.get_observation()",
            "e.state.done or (e.step(f'[{n + 1}]'), e.get_observation())",
        ],
        "seeded reset": "e.reset(num_players=1, seed=n), e.get_observation()",
    },
}


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=30)
@given(data=st.data())
def test_a_generated_program_does_through_a_proxy_what_it_does_on_the_original(runtime, name, data):
    kind, made = KINDS[name], []
    operations = st.sampled_from([*kind["settings"], *kind["others"], "seeded reset", "kill"])
    program = ["seeded reset", *data.draw(st.lists(operations, min_size=4, max_size=14)), *kind["others"]]
    isolated = kind["isolated"](runtime)
    with isolate.session_of(isolated) if name == "object" else isolated.session as session:
        for number, operation in enumerate(program):
            if operation == "kill":
                if not ended(session.pid):
                    kill(session.pid)
                continue
            if operation == "seeded reset":
                plain, operation = kind["plain"](), kind["seeded reset"]
                for setting, earlier in made:
                    exec(setting, {"e": plain, "n": earlier})
            run = exec if operation in kind["settings"] else eval
            made += [(operation, number)] if run is exec else []
            names = {"n": number, "MESSAGE": textarena.ObservationType.GAME_MESSAGE}
            assert run(operation, {"e": isolated, **names}) == run(operation, {"e": plain, **names}), operation
