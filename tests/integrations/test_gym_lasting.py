"""What a Gymnasium environment was given or has learned lasts, and what it has done outside isn't done again."""

import os
import sqlite3
import tempfile

import gymnasium
import numpy as np
import pytest

import isolate
from tests.support import kill


def normalized():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


def test_a_wrapper_that_learns_keeps_its_statistics_across_seeded_resets(runtime):
    ours, theirs = isolate.gym.make_vec([normalized], runtime=runtime), gymnasium.vector.SyncVectorEnv([normalized])
    for seed in (1, 2, 3):
        assert np.array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        assert np.array_equal(ours.step(np.array([1]))[0], theirs.step(np.array([1]))[0])
    ours.close()


class Orders(gymnasium.Wrapper):
    def __init__(self, ledger):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.ledger = ledger

    def step(self, action):
        if self.ledger:
            with open(self.ledger, "a") as file:
                file.write("+")
        return super().step(action)


@pytest.mark.parametrize(("writes", "replayable"), [(True, None), (True, True), (False, None)])
def test_a_recovery_repeats_an_outside_effect_only_if_it_may(runtime, tmp_path, writes, replayable):
    (ledger := tmp_path / "ledger").touch()
    spec = isolate.Spec(Orders, {"ledger": writes and str(ledger)}, replayable=replayable)
    with isolate.gym.make(spec, runtime=runtime) as env:
        env.reset(seed=1), env.step(0)
        kill(env.session.pid)
        if writes and not replayable:
            with pytest.raises(isolate.WorkerDied, match=r"would write .* a second time"):
                env.step(0)
        else:
            env.step(0)
    assert ledger.read_text() == ("" if not writes else "+++" if replayable else "+")


class Levels(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(99), gymnasium.spaces.Discrete(2)

    def __init__(self, source=""):
        self.level, self.source = 1, source

    def promote(self):
        self.level += 10

    place = property(lambda self: self.body["place"], lambda self, value: self.body.update(place=value))

    def reset(self, seed=None, options=None):
        self.body = {"place": 0}
        return self.level, {}

    def step(self, action):
        exec(self.source, {"os": os, "sqlite3": sqlite3, "tempfile": tempfile})
        return self.level, 0.0, False, False, {}


@pytest.mark.parametrize("replayable", [None, True])
@pytest.mark.parametrize(
    "source", ["e.level = 5; e.promote()", "e.promote(); e.level = 5", "e.level = 2; e.promote(); e.level += 1"]
)
def test_what_is_done_before_the_first_reset_is_done_once_and_in_order(runtime, source, replayable):
    with isolate.gym.make(isolate.Spec(Levels, replayable=replayable), runtime=runtime) as env:
        exec(source, {"e": env.unwrapped}), exec(source, {"e": (plain := Levels())})
        assert env.reset(seed=1)[0] == plain.level


def test_an_assignment_that_needs_an_episode_goes_with_it(runtime, caplog):
    with isolate.gym.make(Levels, runtime=runtime) as env:
        env.reset(seed=1)
        env.unwrapped.place = 3
        env.reset(seed=1)
        assert env.unwrapped.place == 0 and "went with its episode" in caplog.text


@pytest.mark.parametrize(
    ("source", "recovers"),
    [
        ("with tempfile.TemporaryDirectory() as folder: open(folder + '/file', 'w').close()", True),
        ("sqlite3.connect('file:{}?mode=ro', uri=True).close()", True),
        ("sqlite3.connect('{}').close()", False),
        ("os.replace(tempfile.mkstemp()[1], '{}')", False),
    ],
)
def test_only_what_reaches_outside_the_session_stops_a_replay(runtime, tmp_path, source, recovers):
    (outside := tmp_path / "outside").touch()
    with isolate.gym.make(isolate.Spec(Levels, {"source": source.format(outside)}), runtime=runtime) as env:
        env.reset(seed=1), env.step(0)
        kill(env.session.pid)
        if recovers:
            assert env.step(0)[0] == 1
        else:
            with pytest.raises(isolate.WorkerDied, match="a second time"):
                env.step(0)


class Spaced:
    def __init__(self):
        self.action_space = gymnasium.spaces.Discrete(1)

    def act(self, action):
        return action


def test_sampling_an_objects_space_is_no_write_into_a_copy(runtime):
    spaced = isolate.isolated(Spaced, runtime=runtime)()
    assert spaced.act(spaced.action_space.sample()) == 0
