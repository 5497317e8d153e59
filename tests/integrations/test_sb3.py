import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

import isolate
from tests.integrations.test_gym import Fragile, same
from tests.support import kill

torch.set_num_threads(1)


class Kill(BaseCallback):
    def _on_step(self):
        if self.n_calls == 70 and hasattr(self.training_env, "sessions"):
            kill(self.training_env.sessions[1].pid)
        return True


def both(runtime, *args, **kwargs):
    ours = make_vec_env(*args, vec_env_cls=isolate.sb3.VecEnv, vec_env_kwargs={"runtime": runtime}, **kwargs)
    return ours, make_vec_env(*args, **kwargs)


@pytest.mark.parametrize("masked", [False, True])
def test_ppo_ends_with_the_weights_that_it_has_on_a_dummy_vec_env_though_a_worker_is_killed(runtime, masked):
    def mask(env):
        return ActionMasker(env, lambda env: np.array([True, env.unwrapped.state[2] > -0.02]))

    weights = []
    for envs in both(runtime, "CartPole-v1", 2, seed=1, wrapper_class=mask if masked else None):
        model = (MaskablePPO if masked else PPO)("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=1, device="cpu")
        weights.append(torch.nn.utils.parameters_to_vector(model.learn(256, Kill()).policy.parameters()))
        assert len(model.ep_info_buffer) > 2
        envs.close()
    assert torch.equal(*weights)


def test_steps_attributes_and_methods_are_a_dummy_vec_envs(runtime):
    def use(envs):
        envs.seed(3), envs.set_options({"low": -0.01, "high": 0.01})
        seen = [envs.reset()]
        for _ in range(25):
            *results, infos = envs.step(np.array([0, 1]))
            [info.get("episode", {}).pop("t", None) for info in infos]
            seen += [*results, *infos]
        assert {info["TimeLimit.truncated"] for info in seen if isinstance(info, dict) and "episode" in info} == {True}
        envs.set_attr("note", 7, indices=1)
        wrapped = [envs.env_is_wrapped(kind) for kind in (Monitor, gymnasium.wrappers.ClipAction)]
        asked = envs.get_attr("note", 1), envs.has_attr("note"), envs.env_method("get_episode_lengths", indices=[1, 1])
        return tuple(seen), wrapped, asked, envs.get_attr("gravity")

    ours, theirs = both(runtime, "CartPole-v1", 2, env_kwargs={"max_episode_steps": 6})
    assert same(use(ours), use(theirs))


def test_a_fault_may_end_one_episode_and_no_more(runtime):
    envs = isolate.sb3.VecEnv([Fragile] * 2, on_fault="truncate", runtime=runtime)
    envs.reset(), envs.step(np.array([0, 0]))
    observations, _, dones, infos = envs.step(np.array([1, 0]))
    assert (observations.tolist(), dones.tolist(), infos[0]["terminal_observation"]) == ([0, 2], [True, False], 1)
    assert infos[0]["TimeLimit.truncated"] and "SIGSEGV" in infos[0]["isolate_fault"]


def test_a_wrapper_that_is_defined_in_a_function_is_recognised(runtime):
    class Own(gymnasium.Wrapper):
        pass

    envs = isolate.sb3.VecEnv([lambda: Own(gymnasium.make("CartPole-v1"))], runtime=runtime)
    assert envs.env_is_wrapped(Own) == [True]
