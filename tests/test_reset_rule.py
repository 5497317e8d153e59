"""What the caller has set lasts, nothing of an earlier episode comes with it, and no write is lost."""

import atexit
import datetime
import random
import time
from pathlib import Path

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
