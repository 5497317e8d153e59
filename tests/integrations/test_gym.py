import contextlib
import copy
import dataclasses
import functools
import logging
import multiprocessing
import os
import random
import signal
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import isolate
from tests.envs import fault
from tests.support import kill, play, tiny

BOX = spaces.Box(-1, 1, (2,))
SPACES = [
    *(BOX, spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 3]), spaces.Text(5)),
    *(spaces.Tuple([BOX, spaces.Discrete(2)]), spaces.Sequence(BOX), spaces.Sequence(BOX, stack=True)),
    *(
        spaces.Graph(BOX, spaces.Discrete(2)),
        spaces.OneOf([BOX, spaces.Discrete(2)]),
        spaces.Dict(a=BOX, b=spaces.Discrete(4)),
    ),
]


class Mirror(gymnasium.Env):
    def __init__(self, index=-1):
        self.observation_space = self.action_space = SPACES[index]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 1.0, bool(self.np_random.random() < 0.2), False, {"luck": self.np_random.random()}


class Fragile(gymnasium.Env):
    """It shows how many steps it has taken. Action 1 is a segfault, 2 raises, and 3 takes its time."""

    observation_space, action_space, bonus = spaces.Discrete(99), spaces.Discrete(4), 0

    def reset(self, *, seed=None, options=None):
        self.count, self.resets = self.bonus, getattr(self, "resets", 0) + 1
        return self.count, {"seed": str(seed), "resets": self.resets}

    def step(self, action):
        time.sleep(60) if action == 3 else fault([None, "segfault", "raise"][action])
        self.count += 1
        return self.count, 1.0, False, False, {}

    def action_masks(self):
        return [self.count > 0]

    def raise_bonus(self):
        self.bonus += 5


gymnasium.register("Mirror-v0", Mirror)
gymnasium.register("DryLake-v0", gymnasium.spec("FrozenLake-v1").entry_point, kwargs={"is_slippery": False})


def same(one, other):
    if isinstance(one, np.ndarray) and one.dtype == object:
        return all(map(same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    return all(map(same, one, other)) if isinstance(one, tuple) else data_equivalence(one, other, exact=True)


@pytest.mark.parametrize("index", range(len(SPACES)), ids=[type(space).__name__ for space in SPACES])
def test_every_standard_space_crosses(client, index):
    with client.open(isolate.Spec("python:tests.integrations.test_gym:Mirror", {"index": index})) as session:
        session.reset(1)
        assert session.get("action_space") == SPACES[index]
        action = SPACES[index].sample()
        assert same(session.step(action).observation, action)


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "Mirror-v0"])
def test_gymnasiums_checker_passes(runtime, name):
    with isolate.gym.make(name, runtime=runtime) as env:
        check_env(env, skip_render_check=True)
        assert env.spec.id == name


def test_render_and_attributes_reach_the_worker(runtime):
    with isolate.gym.make("CartPole-v1", render_mode="rgb_array", runtime=runtime) as env:
        plain = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        for each in (env, plain):
            gymnasium.wrappers.RecordEpisodeStatistics(each).set_wrapper_attr("gravity", 30.0)
            each.reset(seed=1), each.step(1)
        assert same(env.step(1), plain.step(1)) and same(env.render(), plain.render())
        assert env.get_wrapper_attr("gravity") == 30.0 and not env.has_wrapper_attr("nothing")


def test_unseeded_resets_continue_the_seeded_stream_across_a_kill_and_a_fork(runtime):
    with isolate.gym.make("CartPole-v1", runtime=runtime) as env, gymnasium.make("CartPole-v1") as plain:
        for seed in (3, None, None, 3, None):
            assert same(env.reset(seed=seed), plain.reset(seed=seed))
            kill(env.session.pid)
        assert same(env.session.fork()[0].step(1).observation, plain.step(1)[0])


def test_a_reused_buffer_doesnt_change_what_was_kept(runtime):
    with runtime.open(tiny("Buffer")) as session:
        assert len({step[1][0] for step in play(session, 1, [0, 0])}) == 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "Mirror-v0"])
def test_make_vec_equals_sync_vector_env_even_with_a_worker_killed(runtime, name, mode):
    ours = isolate.gym.make_vec(name, 3, autoreset_mode=mode, runtime=runtime, max_episode_steps=15)
    theirs = SyncVectorEnv([lambda: gymnasium.make(name, max_episode_steps=15)] * 3, autoreset_mode=mode)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    for seed in (5, [9, None, 7], None):
        assert same(ours.reset(seed=seed), theirs.reset(seed=seed))
        for index in range(40):
            if index == 20:
                kill(ours.sessions[1].pid)
            actions = ours.action_space.sample()
            result = ours.step(actions)
            assert same(result, theirs.step(actions))
            if mode is AutoresetMode.DISABLED and (mask := result[2] | result[3]).any():
                assert same(ours.reset(options={"reset_mask": mask}), theirs.reset(options={"reset_mask": mask}))
    ours.close()


def test_vector_wrappers_and_attributes_work(runtime):
    def wrapped(envs):
        envs.set_attr("gravity", [5.0, 20.0])
        wrappers = gymnasium.wrappers.vector
        envs = wrappers.NormalizeObservation(wrappers.ClipReward(wrappers.RecordEpisodeStatistics(envs), 0, 0.5))
        envs.reset(seed=1)
        steps = [envs.step(np.array([1, 0]))[:4] for _ in range(30)]
        return tuple(steps), envs.unwrapped.get_attr("gravity"), envs.unwrapped.call("get_wrapper_attr", "length")

    def make():
        return gymnasium.make("CartPole-v1")

    assert same(wrapped(isolate.gym.make_vec(make, 2, runtime=runtime)), wrapped(SyncVectorEnv([make] * 2)))


def test_unwrapped_is_the_environment_in_the_worker_and_a_copy_is_a_fork(runtime):
    def meddle(env):
        env.unwrapped.force_mag, env.notes = 100.0, []
        env.notes.append(1)
        assert env.notes == [1]
        env.reset(seed=0)
        twin = copy.deepcopy(env)
        return twin.step(1), env.step(0), env.unwrapped.tau, hasattr(env.unwrapped, "nothing"), twin.unwrapped.force_mag

    with isolate.gym.make("CartPole-v1", runtime=runtime) as env:
        assert same(meddle(env), meddle(gymnasium.make("CartPole-v1")))


@pytest.mark.parametrize("id", ["DryLake-v0", "DryLake", isolate.Spec("gym:DryLake-v0")])
def test_an_id_that_the_host_registered_is_found(runtime, id):
    with isolate.gym.make(id, runtime=runtime) as env:
        assert env.unwrapped.P == gymnasium.make("DryLake-v0").unwrapped.P


def test_make_vec_takes_gymnasiums_own_arguments(runtime):
    def played(make_vec, **more):
        wrappers = [gymnasium.wrappers.TimeAwareObservation]
        envs = make_vec("CartPole-v1", np.int64(2), wrappers=wrappers, vectorization_mode="sync", **more)
        return envs.reset(seed=3), envs.step(np.array([0, 1])), envs.np_random_seed, envs.spec.id

    assert same(played(isolate.gym.make_vec, runtime=runtime), played(gymnasium.make_vec))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_vector_goes_on_after_being_interrupted_at_any_moment(runtime):
    envs, rng = isolate.gym.make_vec("CartPole-v1", 4, runtime=runtime, max_episode_steps=3), random.Random(0)
    envs.reset(seed=0)
    earlier = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for _ in range(150):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_PROF, rng.uniform(0.001, 0.003))
                for _ in range(1000):
                    envs.step([0] * 4)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    assert same(envs.reset(seed=1), gymnasium.make_vec("CartPole-v1", 4, "sync").reset(seed=1))


def test_a_list_of_functions_is_a_vector_whose_own_seeding_an_unseeded_reset_leaves(runtime):
    def make(rank):
        def thunk():
            env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", g=rank, max_episode_steps=3))
            env.reset(seed=rank)
            return env

        return thunk

    ours, theirs = isolate.gym.make_vec([make(1), make(2)], runtime=runtime), SyncVectorEnv([make(1), make(2)])
    assert same(ours.reset(), theirs.reset())
    for index in range(9):
        if index == 6:  # after an episode's statistics, with their duration
            kill(ours.sessions[0].pid)
        ours.step_async(actions := ours.action_space.sample())
        assert same(ours.step_wait()[:4], theirs.step(actions)[:4])
    assert isolate.gym.make(Fragile, runtime=runtime).reset()[1]["seed"] == "None"


def test_spaces_must_agree_and_calls_take_turns(runtime):
    with pytest.raises(RuntimeError, match="Environment 1 has the action space"):
        isolate.gym.make_vec([lambda: Mirror(0), lambda: Mirror(1)], runtime=runtime)
    envs = isolate.gym.make_vec([Fragile], runtime=runtime, shared_memory=False)
    envs.reset()
    with pytest.raises(gymnasium.error.NoAsyncCallError):
        envs.step_wait()
    with pytest.raises(ValueError, match="asked to") as raised:
        envs.step([2])
    assert isinstance(raised.value, isolate.EnvError)
    envs.step_async([3])
    with pytest.raises(gymnasium.error.AlreadyPendingCallError):
        envs.reset()
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    envs.close()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("action", "said"), [(1, "SIGSEGV"), (2, "asked to"), (3, "deadline")])
def test_a_fault_may_truncate_one_episode_while_the_batch_goes_on(runtime, mode, action, said):
    spec = isolate.Spec(Fragile, step_timeout=2 if action == 3 else 60, replayable=action != 3)
    envs = isolate.gym.make_vec(spec, 2, autoreset_mode=mode, on_fault="truncate", runtime=runtime)
    envs.reset(seed=0), envs.step([0, 0])
    observations, rewards, terminated, truncated, infos = envs.step([action, 0])
    assert (rewards.tolist(), terminated.tolist(), truncated.tolist()) == ([0, 1], [False] * 2, [True, False])
    assert said in infos["isolate_fault"][0] and infos["_isolate_fault"].tolist() == [True, False]
    assert observations.tolist() == [0 if mode is AutoresetMode.SAME_STEP else 1, 2]
    if mode is AutoresetMode.SAME_STEP:
        assert infos["final_obs"][0] == 1
    if mode is AutoresetMode.DISABLED:
        envs.reset(options={"reset_mask": truncated})
    assert envs.step([0, 0])[0].tolist() == [0 if mode is AutoresetMode.NEXT_STEP else 1, 3]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_level_that_crashes_its_autoreset_isnt_drawn_for_ever(runtime, mode):
    class Unlucky(Fragile):
        def reset(self, **kwargs):
            fault("segfault" if hasattr(self, "resets") else None)
            return super().reset(**kwargs)

        def step(self, action):
            return 7, 1.0, True, False, {}

    envs = isolate.gym.make_vec([Unlucky], autoreset_mode=mode, on_fault="truncate", runtime=runtime)
    envs.reset(seed=0)
    assert sum(envs.step([0])[1][0] for _ in range(7)) >= 3


def test_private_attributes_reach_the_worker_too(runtime):
    def shortened(env):
        env._max_episode_steps, env._mine = 1, []
        env.reset(seed=0), env._mine.append(1)
        return env.step(0)[3], env._elapsed_steps, env._mine, hasattr(env, "_nothing")

    with isolate.gym.make("CartPole-v1", runtime=runtime) as env:
        assert shortened(env) == shortened(gymnasium.make("CartPole-v1")) == (True, 1, [1], False)
    counting = type("Counting", (Fragile,), {"_elapsed_steps": 100})
    with isolate.gym.make(lambda: gymnasium.wrappers.TimeLimit(counting(), 5), runtime=runtime) as env:
        assert env.reset(seed=0) and env.unwrapped._elapsed_steps == 100


@pytest.mark.parametrize("kind", ["method", "partial", "closure"])
def test_a_method_that_swaps_a_function_counts_as_a_change(runtime, kind):
    class Tuned(Fragile):
        def __init__(self):
            self.log = logging.getLogger("tuned")
            self.tune(1)

        def tune(self, worth):
            choices = {"partial": functools.partial(int, worth), "closure": lambda: worth}
            self.worth = choices.get(kind, self.one if worth == 1 else self.five)

        def one(self):
            return 1

        def five(self):
            return 5

    with isolate.gym.make(Tuned, runtime=runtime) as env:
        assert env.reset(seed=1) and env.one() == 1 and env.reset(seed=1)[1]["resets"] == 1
        env.tune(5), env.reset(seed=1)
        assert env.worth() == 5


def test_a_vector_doesnt_repeat_a_fatal_step_that_isnt_replayable(runtime, tmp_path):
    class Noted(Fragile):
        def step(self, action):
            with open(tmp_path / "steps", "a") as file:
                file.write("step\n")
            os._exit(1)

    envs = isolate.gym.make_vec(isolate.Spec(Noted, replayable=False, checkpoint=1), 1, runtime=runtime)
    envs.reset(seed=0)
    with pytest.raises(isolate.WorkerDied):
        envs.step([0])
    assert (tmp_path / "steps").read_text() == "step\n"


def test_only_a_method_that_changes_something_changes_what_a_seeded_reset_gives(runtime, caplog):
    with isolate.gym.make(Fragile, runtime=runtime) as env:
        first = env.reset(seed=1)
        assert env.action_masks() == [False] and env.reset(seed=1) == first and not caplog.messages
        env.raise_bonus()
        assert env.reset(seed=1)[0] == 5 and "raise_bonus() changed" in caplog.text


@pytest.mark.parametrize("make", ["env", "parallel_env"])
def test_pettingzoo_is_refused_at_open(runtime, make):
    with pytest.raises(isolate.SpecError, match=r"PettingZoo.*isolate\.pettingzoo"):
        runtime.open(f"python:pettingzoo.classic.rps.rps:{make}")


def test_a_reset_may_require_its_options_as_it_may_in_gymnasiums_vectors(runtime):
    class Demanding(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed, options):
            return int(options is None), {}

    envs = isolate.gym.make_vec([Demanding], runtime=runtime)
    assert envs.reset(seed=1)[0].tolist() == [1]
    envs.close()


def test_an_id_that_the_host_has_edited_or_added_is_the_hosts(runtime, monkeypatch):
    monkeypatch.setattr(gymnasium.registry["MountainCar-v0"], "max_episode_steps", 1)
    monkeypatch.setitem(
        gymnasium.registry, "Own-v0", dataclasses.replace(gymnasium.spec("MountainCar-v0"), id="Own-v0")
    )
    envs = isolate.gym.make_vec(["MountainCar-v0", "gymnasium.envs:MountainCar-v0", "Own-v0"], runtime=runtime)
    envs.reset(seed=0)
    assert envs.step([0, 0, 0])[3].tolist() == [True] * 3
    monkeypatch.undo()
    with isolate.gym.make("MountainCar-v0", runtime=runtime) as env:
        assert env.reset(seed=0) and not env.step(0)[3] and "gym:MountainCar-v0" in repr(env.session)


def test_a_method_that_only_reports_a_time_doesnt_stop_a_recovery(runtime):
    class Timed(Fragile):
        def now(self):
            return time.time()

    envs = isolate.gym.make_vec([Timed], runtime=runtime)
    envs.reset(seed=0), envs.call("now"), kill(envs.sessions[0].pid)
    assert envs.step([0])[0].tolist() == [1]
