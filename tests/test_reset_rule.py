"""What the caller has set lasts, nothing of an earlier episode comes with it, and no write is lost."""

import atexit
import collections
import copy
import dataclasses
import datetime
import random
import runpy
import time
from pathlib import Path

import numpy as np
import pytest

import isolate
from isolate._client.lowlevel import driver_of
from isolate._objects.walking import advanced_by_reset
from tests import tools


class Tasks:
    def __init__(self):
        self.log = []

    def reset(self, seed=None):
        pass

    def handle(self):
        return iter(self.log)

    def now(self):
        return time.time()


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


@dataclasses.dataclass
class Card:
    rank: int


class Table:
    def __init__(self):
        self.hand, self.pile, self.prices = [Card(1), Card(2)], collections.deque(), {"pear": 1, ("a", 1): [0]}
        self.top, self.grid, self.rng = self.hand[0], np.zeros((2, 2)), np.random.default_rng(0)
        self.everything = {"hand": self.hand, "pile": self.pile, "seen": set()}

    def reset(self, seed=None):
        return self.show()

    def show(self):
        self.top.rank += 10  # which is seen through whatever else holds that card
        return repr((self.hand, self.pile, self.prices, self.top, self.grid, self.everything))

    def redraw(self):
        self.grid = self.grid.copy()

    @property
    def row(self):
        return self.grid[0]

    @property
    def ranks(self):
        return [card.rank for card in self.hand]


@pytest.mark.parametrize(
    "source",
    [
        "t.hand.append(Card(3))",
        "t.hand.reverse()",
        "t.hand[1].rank = 7",
        "t.top.note = 'new'; assert t.top.note == 'new'",
        "t.grid[1][0] += 2.5",
        "t.prices['a', 1].append(1); del t.prices['pear']",
        "p = t.prices; p['pear'] = p.pop('pear')",
        "e = t.everything; e['pile'].append(e['hand'].pop(0)); e['seen'].add(1)",
        "a, b = t.prices, t.prices; a['x'] = 1; b['y'] = 2",
        "row = t.grid[0]; t.show(); row[1] = 1; t.show(); row[0] = 2",
        "inner = t.prices['a', 1]; t.show(); t.show(); inner.clear()",
        "p = t.prices; p['x'] = 1; t.prices = p; p['y'] = 2",
        "ranks = t.ranks\nwhile ranks: ranks.pop(), t.show()",
        "t.row[0] = 5",
        "t.grid.shape = (4,)",
        "old = t.prices; t.prices = dict(old); old['x'] = 1",
        "old = t.grid; t.redraw(); old += 1",
        "t.other = t.hand; t.other.append(Card(4))",
        "mine = [1]; t.pile = mine; mine.append(2)",
    ],
)
def test_a_write_into_what_was_read_does_what_it_does_to_a_plain_object(runtime, source):
    seen = []
    for table in (Table(), isolate.isolated(Table, runtime=runtime)()):
        table.reset()
        exec(source, {"t": table, "Card": Card})
        seen.append(table.show())
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "source",
    [
        "t.rng.random()",
        "hand = t.hand; t.show(); hand.pop()",
        "p = t.prices; t.reset(seed=1); p['x'] = 1",
        "a, b = t.hand, t.everything; a.pop(); b['hand'].append(0)",
        "first = t.hand; t.show(); t.hand; first.pop()",
    ],
)
def test_a_write_that_cant_be_sent_raises(runtime, source):
    table = isolate.isolated(Table, runtime=runtime)()
    table.reset()
    exec(source, {"t": table})
    with pytest.raises(isolate.ConfigError, match="no effect"):
        table.show()
    table.show()


def test_a_write_lasts_as_an_assignment_does_and_brings_nothing_else_of_its_episode(runtime):
    table, plain = isolate.isolated(Table, runtime=runtime)(), Table()
    table.reset(seed=0)
    isolate.session_of(table).set("prices.plum", 9)
    for each in (table, plain):
        each.prices["pear"] = 5
        each.grid[0, 0] = 1
        each.prices["fig"] = [1]
        each.prices["fig"].append(2)
    assert [table.reset(seed=1), table.reset(seed=2)] == [plain.reset()] * 2


def test_a_write_that_is_made_again_keeps_what_the_constructor_has_shared(runtime):
    table, plain = isolate.isolated(Table, runtime=runtime)(), Table()
    table.hand.append(Card(3)), plain.hand.append(Card(3))
    assert table.reset(seed=1) == table.reset(seed=2) == plain.reset()


def test_a_copy_that_nobody_holds_is_watched_no_longer(runtime):
    table = isolate.isolated(Table, runtime=runtime)()
    driver = driver_of(isolate.session_of(table))
    held = table.everything["hand"][0]
    assert (table.ranks, table.grid.shape, len(table.prices)) == ([1, 2], (2, 2), 2)
    table.show()
    assert driver.is_watching
    del held
    table.show()
    assert not driver.is_watching


class Maze:
    size = 5
    order = random.sample(range(99), 9)

    def area(self):
        return self.size**2, getattr(self, "name", None)


def test_class_data_that_the_program_has_set_is_the_workers(runtime, monkeypatch):
    cls = isolate.isolated(Maze, runtime=runtime)
    assert cls().area() == (25, None)
    monkeypatch.setattr(Maze, "name", "", raising=False)
    monkeypatch.setattr(Maze, "size", 20)
    cls.name = "garden"
    assert cls().area() == Maze().area() == (400, "garden")
    monkeypatch.undo()
    assert cls().area() == (25, None)


@pytest.mark.parametrize(
    ("name", "value"), [("walls", [3]), ("tasks", list(range(999, -1, -1))), ("timeout", 1), ("grid", np.ones(2))]
)
def test_computed_class_data_that_the_program_has_replaced_is_refused(runtime, monkeypatch, name, value):
    assert isolate.isolated(tools.Walled, runtime=runtime)().walls == tools.Walled().walls == [1, 2]
    monkeypatch.setattr(tools.Walled, name, value)
    with pytest.raises(isolate.SpecError, match=rf"Walled\.{name} isn't what importing"):
        isolate.isolated(tools.Walled, runtime=runtime)()


class SeedsItself:
    def __init__(self):
        self.rng = random.Random(42)

    def reset(self):
        return self.rng.random()


def test_a_generator_that_no_seed_reaches_is_an_error_in_one_session_and_a_warning_between_two(runtime, caplog):
    first, second = (isolate.isolated(SeedsItself, runtime=runtime)() for _ in "12")
    first.reset(seed=1), second.reset(seed=2)
    assert "no effect on the generator `rng`" in caplog.text
    with pytest.raises(isolate.SeedError, match="`rng`"):
        first.reset(seed=3)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("self.place += 1; return self.tasks[self.place]", "place"),
        ("self.place = (self.place + 1) % 3\n  self.pick()", "place"),
        ("return next(self.cycle)", "cycle"),
        ("if not self.queue:\n   self.queue = [1, 2]\n  self.task = self.queue.pop()", "queue"),
        ("self.draw()", "tasks"),
        ("super().reset()", "cycle"),
        ("return self.queue.pop(0)['q']", "queue"),
        ("i = self.i\n  self.i = i + 1", "i"),
        ("self.place = 'Solve: ' + task.place", None),
        ("self.header = next(csv.reader(self.file))", None),
        ("self.place = 200\n  if self.place > 100:\n   self.place -= 5", None),
        ("self.resets += 1", None),
        ("self.place = 0\n  self.place += 1", None),
        ("self.queue = [1, 2]\n  self.task = self.queue.pop()", None),
        ("self.task = self.row.pop('task')", None),
        ("while self.files:\n   self.files.pop().close()", None),
        ("self.task = next(each for each in self.tasks if each)", None),
    ],
)
def test_a_reset_that_moves_on_from_the_last_is_told_from_one_that_starts_afresh(tmp_path, body, name):
    base = " def reset(self): next(self.cycle)\n def pick(self): return self.place\n"
    base += " def draw(self): self.task = self.tasks.pop(0)"
    (path := tmp_path / "walker.py").write_text(
        f"class Base:\n{base}\nclass Walker(Base):\n def reset(self):\n  {body}"
    )
    assert advanced_by_reset(runpy.run_path(str(path))["Walker"]) == (name and f"self.{name}")


def test_trl_refuses_a_class_that_walks_through_its_tasks_unless_it_keeps_each_instance(runtime):
    with pytest.raises(isolate.SpecError, match=r"`self.place`.*reuse_worker=True"):
        isolate.trl.environment(tools.Walker, runtime=runtime)
    walker = isolate.trl.environment(tools.Walker, runtime=runtime, reuse_worker=True)()
    assert [walker.reset() for _ in range(3)] == [0, 1, 2]
