"""Places where a stand-in could differ from Gymnasium, Stable-Baselines3 and their simulators without a word."""

import copy
import functools
import os
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

import isolate
from tests.support import kill


class Shows(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observation=0):
        self.observation_space, self.observation = space or spaces.Discrete(9), observation
        self.lock, self.heap = threading.Lock(), []

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.observation, {"options": repr(options)}

    def step(self, action):
        self.place += 1
        self.heap.append(bytearray(int(action) << 24))
        return self.observation, 1.0, self.place == 9, False, {}


def both(runtime, make):
    return gym.vector.SyncVectorEnv([make] * 2), isolate.gym.make_vec(make, 2, runtime=runtime)


def test_vectors_and_an_environment_that_was_never_reset_are_copied(runtime):
    make = functools.partial(gym.make, "CartPole-v1")
    seen = []
    for envs in both(runtime, make):
        envs.reset(seed=1), envs.step(np.array([0, 1]))
        twin = copy.deepcopy(envs)
        seen.append(
            [each.step(np.array([action] * 2))[:4] for action, each in enumerate((envs, twin)) for _ in range(20)]
        )
    assert data_equivalence(*seen)
    (envs := isolate.sb3.VecEnv([make] * 2, runtime=runtime)).reset()
    assert data_equivalence(copy.deepcopy(envs).step(np.array([0, 1]))[0], envs.step(np.array([0, 1]))[0])
    assert data_equivalence(copy.deepcopy(isolate.gym.make(make, runtime=runtime)).reset(seed=3), make().reset(seed=3))


def test_a_vector_keeps_an_action_seed_passes_empty_options_and_refuses_a_lossy_cast(runtime):
    seen = []
    for envs in both(runtime, Shows):
        envs.action_space.seed(5), envs.reset(seed=0)
        samples = [envs.action_space.sample().tolist() for _ in range(9)]
        seen.append((samples, envs.reset(options={"reset_mask": np.array([True, False])})[1]["options"][0]))
    assert seen[0] == seen[1]
    for envs in both(runtime, functools.partial(Shows, spaces.Box(0, 9, (1,), np.uint8), np.array([0.7]))):
        with pytest.raises(TypeError):
            envs.reset()


def test_a_spec_has_its_arguments_and_makes_the_same_again(runtime):
    assert isolate.gym.make("Pendulum-v1", runtime=runtime, g=3.0).spec.kwargs == {"g": 3.0}
    again = isolate.gym.make_vec(gym.make_vec("Pendulum-v1", 3, "sync", g=3.0).spec, runtime=runtime)
    assert again.get_attr("g") == (3.0,) * 3


def test_unwrapped_steps_past_the_wrappers_and_an_earlier_state_can_be_put_back(runtime):
    env = isolate.gym.make(lambda: gym.wrappers.TransformReward(Shows(), lambda reward: -reward), runtime=runtime)
    env.reset(seed=1)
    assert (env.step(0)[1], env.unwrapped.step(0)[1]) == (-1, 1) and [env.step(0)[2] for _ in range(7)][-1]
    env.unwrapped.place = 3
    assert not env.step(0)[2]


@pytest.mark.parametrize("shown", [(spaces.MultiBinary(2), np.zeros(2)), (spaces.Box(0, 1, (1,)), 0.5)])
def test_stable_baselines_casts_observations_and_knows_what_cant_be_pickled(runtime, shown):
    ours, stock = isolate.sb3.VecEnv([lambda: Shows(*shown)], runtime=runtime), DummyVecEnv([lambda: Shows(*shown)])
    assert data_equivalence(ours.reset(), stock.reset()) and ours.has_attr("lock") and not ours.has_attr("key")


def test_a_monitors_file_has_every_seeded_episode(runtime, tmp_path):
    with isolate.gym.make(lambda: Monitor(Shows(), str(tmp_path / "log")), runtime=runtime) as env:
        for seed in range(3):
            env.reset(seed=seed), [env.step(0) for _ in range(9)]
    assert len(load_results(str(tmp_path))) == 3


def test_an_episode_that_is_given_up_leaves_its_leak_behind(runtime):
    envs = isolate.gym.make_vec([isolate.Spec(Shows, memory_limit=80 << 20)], runtime=runtime, on_fault="truncate")
    envs.reset(seed=1)
    faults = ["isolate_fault" in envs.step(np.array([1]))[4] for _ in range(16)]
    assert 2 <= sum(faults) <= 4


def test_ataris_preprocessing_wraps_an_isolated_game(runtime):
    def make():
        return gym.make("ale_py:ALE/Breakout-v5", frameskip=1, repeat_action_probability=0)

    seen = []
    for env in (make(), isolate.gym.make(isolate.Spec(make, replayable=True), runtime=runtime)):
        wrapped = gym.wrappers.AtariPreprocessing(env, noop_max=0, terminal_on_life_loss=True)
        seen.append([wrapped.reset(seed=1), *(wrapped.step(1) for _ in range(5))])
        if hasattr(env, "session"):
            kill(env.session.pid)
        seen[-1] += [wrapped.step(2) for _ in range(5)]
    assert data_equivalence(*seen) and seen[0][-1][0].any()


def test_a_write_into_mujocos_model_says_that_it_cant_and_an_assignment_works(runtime):
    env = isolate.gym.make("InvertedPendulum-v5", runtime=runtime)
    env.reset(seed=1)
    env.unwrapped.model.opt.gravity[2] = -1.0
    with pytest.raises(isolate.ConfigError, match="no effect"):
        env.step(np.zeros(1, np.float32))
    env.session.set("unwrapped.model.opt.gravity", [0, 0, -1.0])
    assert env.session.get("unwrapped.model.opt.gravity")[2] == -1.0


class Camera(gym.Env):
    """Its observations are large enough to come through shared memory, but for the one at step 4."""

    observation_space = spaces.Box(0, 255, (100, 100, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.integers(256, size=(100, 100, 3), dtype=np.uint8), {}

    def step(self, action):
        if action == 2:
            os._exit(1)
        self.steps += 1
        picture = self.np_random.integers(256, size=(100, 100, 3), dtype=np.uint8)
        return picture.astype(np.uint16 if self.steps == 4 else np.uint8), 1.0, self.steps == 6, False, {}


def test_large_observations_come_through_shared_memory_and_are_never_overwritten(runtime):
    ours = isolate.gym.make_vec(Camera, 3, runtime=runtime, on_fault="truncate")
    theirs = gym.vector.SyncVectorEnv([Camera] * 3)
    seen, expected = [ours.reset(seed=1)[0]], [theirs.reset(seed=1)[0]]
    for number in range(16):
        if number == 2:
            assert Path(f"/proc/{ours.sessions[0].pid}/maps").read_text().count("memfd:isolate") == 2  # with the table
            kill(ours.sessions[1].pid)
        if number == 9:
            ours = copy.deepcopy(ours)
        seen.append(ours.step(np.zeros(3, int))[0]), expected.append(theirs.step(np.zeros(3, int))[0])
    assert np.array_equal(seen, expected) and np.array_equal(ours.sessions[2].last.observation, expected[-1][2])
    observations, _, _, truncated, _ = ours.step(np.array([0, 2, 0]))
    assert truncated.tolist() == [False, True, False] and np.array_equal(observations[1], expected[-1][1])
