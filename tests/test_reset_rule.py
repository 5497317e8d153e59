"""What the caller has set lasts, nothing of an earlier episode comes with it, and no write is lost."""

import atexit
import copy
import datetime
import random
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isolate
from tests.support import ended, kill


class Tasks:
    def __init__(self):
        self.level, self.place, self.log, self.reads = 1, -1, [], 0

    def reset(self, seed=None):
        self.place += 1
        return self.place, self.level, list(self.log)

    def work(self, chat):
        self.log.append(self.level)
        chat["turns"].append(len(self.log))
        return self.reads

    @property
    def ticket(self):
        self.reads += 1
        return self.reads

    def handle(self):
        return iter(self.log)

    def now(self):
        return time.time()


OPERATIONS = st.sampled_from(["read", "property", "assign", "new name", "call", "reset", "seeded reset", "kill"])


@settings(max_examples=25, deadline=None)
@given(st.lists(OPERATIONS, max_size=12))
def test_a_generated_program_does_on_an_isolated_object_what_it_does_on_a_plain_one(runtime, program):
    plain, assigned, isolated = Tasks(), {}, isolate.isolated(Tasks, runtime=runtime, replayable=True)()
    with isolate.session_of(isolated) as session:
        for number, operation in enumerate(program):
            if operation in ("assign", "new name"):
                assigned[name := "level" if operation == "assign" else "note"] = number
                setattr(plain, name, number), setattr(isolated, name, number)
            elif operation == "read":
                assert (isolated.log, getattr(isolated, "note", None)) == (plain.log, getattr(plain, "note", None))
            elif operation == "property":
                assert isolated.ticket == plain.ticket
            elif operation == "call":
                ours, theirs = {"turns": [0]}, {"turns": [0]}
                turns = ours["turns"]
                assert (isolated.work(ours), turns) == (plain.work(theirs), theirs["turns"])
            elif operation == "reset":
                assert isolated.reset() == plain.reset()
            elif operation == "seeded reset":
                vars(plain := Tasks()).update(assigned)
                assert isolated.reset(seed=number) == plain.reset(number)
            elif not ended(session.pid):
                kill(session.pid)
        assert (isolated.work({"turns": []}), isolated.level) == (plain.work({"turns": []}), plain.level)


def test_an_assignment_to_a_game_lasts_and_brings_no_earlier_moves(runtime):
    env = isolate.textarena.make("GuessTheNumber-v0", runtime=runtime)
    env.max_turns = 30
    starts = []
    for _ in range(3):
        env.reset(num_players=1, seed=1)
        starts.append((env.get_observation(), env.max_turns))
        env.step("[7]"), env.get_observation()
    env.close()
    assert starts == [starts[0]] * 3 and starts[0][1] == 30


def test_a_program_that_seeds_random_plays_the_same_games_again(runtime):
    env, runs = isolate.textarena.make("2048-v0", runtime=runtime), []
    for seed in (5, 6, 5):
        random.seed(seed), env.reset(num_players=1)
        runs.append(env.get_observation())
    env.close()
    assert runs[0] == runs[2] != runs[1]


def test_dropping_a_reference_leaves_the_clock_alone(runtime):
    times = []
    for drops in (False, True):
        tasks = isolate.isolated(Tasks, runtime=runtime, clock=datetime.datetime(2030, 1, 1))()
        tasks.reset(seed=1)
        held = [tasks.handle()]
        if drops:
            held.clear()
        times.append(tasks.now())
        isolate.session_of(tasks).close()
    assert times[0] == times[1]


class SavesAtExit:
    def __init__(self, path, seconds):
        atexit.register(lambda: (time.sleep(seconds), Path(path).write_text("saved")))


def test_exit_handlers_are_waited_for_and_one_that_is_cut_short_raises(runtime, tmp_path):
    isolate.session_of(isolate.isolated(SavesAtExit, runtime=runtime)(str(tmp_path / "a"), 0.2)).close()
    slow = isolate.isolated(SavesAtExit, runtime=runtime, close_timeout=0.2)(str(tmp_path / "b"), 60)
    with pytest.raises(isolate.StepTimeout, match="exit handler"):
        isolate.session_of(slow).close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["saved"]


class Scratch:
    def __init__(self, path):
        Path(path).touch()
        atexit.register(Path(path).unlink)


def test_a_fork_leaves_its_originals_exit_handlers_alone(runtime, tmp_path):
    original = isolate.isolated(Scratch, runtime=runtime)(str(path := tmp_path / "scratch"))
    isolate.session_of(copy.deepcopy(original)).close()
    assert path.exists()
    isolate.session_of(original).close()
    assert not path.exists()


class Runs:
    def run(self, source, state):
        exec(source, {"s": state})


@pytest.mark.parametrize(
    "source",
    [
        "s['array'] = s['array'] + 1",
        "s['array'] += 1",
        "s['nested'] = {**s['nested'], 'n': 9}",
        "s['rows'].reverse(); s['rows'][0]['score'] = 1",
        "s['before'], s['rows'] = s['rows'], []; s['before'].append(s['nested'])",
        "s['pair'][0].add(2); del s['nested']['n']",
    ],
)
def test_a_method_changes_just_those_of_the_callers_objects_that_it_would_have(runtime, source):
    seen = []
    for runs in (Runs(), isolate.isolated(Runs, runtime=runtime)()):
        held = [np.zeros(1), {"n": 1}, {"row": 1}, {"row": 2}, {1}, np.frombuffer(b"a", np.uint8)]
        state = {"array": held[0], "nested": held[1], "rows": held[2:4], "pair": (held[4], held[5])}
        runs.run(source, state)
        parts = [*state.values(), *state["rows"], *state.get("before", ())]
        seen.append((repr(held), repr(state), [[part is each for each in held] for part in parts]))
    assert seen[0] == seen[1]


class SeedsByTask:
    def __init__(self):
        self.rng = random.Random(0)

    def reset(self, task, seed=None):
        self.rng.seed(task)
        return self.rng.random()


def test_a_generator_that_reset_seeds_from_the_task_is_no_seed_error(runtime):
    tasks = isolate.isolated(SeedsByTask, runtime=runtime)()
    assert [tasks.reset(task=7, seed=seed) for seed in (1, 2)] == [random.Random(7).random()] * 2


def test_a_copy_of_a_game_has_its_assignments_before_any_reset(runtime):
    env = isolate.textarena.make("GuessTheNumber-v0", runtime=runtime)
    env.max_turns = 30
    assert copy.deepcopy(env).max_turns == 30
