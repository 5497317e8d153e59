"""An OpenEnv environment that launches Unity as OpenEnv's own does, on the real `mlagents_envs` and its mock."""

import subprocess
import sys
from unittest import mock

from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

import isolate


class Unity(Environment):
    state, unity = State(), None

    def reset(self):
        from mlagents_envs.environment import UnityEnvironment
        from mlagents_envs.mock_communicator import MockCommunicator

        if self.unity is None:
            self.communicator = mock.Mock(wraps=MockCommunicator())
            with (
                mock.patch("mlagents_envs.env_utils.launch_executable"),
                mock.patch.object(UnityEnvironment, "_get_communicator", return_value=self.communicator),
            ):
                self.unity = UnityEnvironment("game", worker_id=0, seed=0)
        self.unity.reset()
        (launch,) = self.communicator.initialize.call_args_list
        return Observation(metadata={"launched": launch.args[0].rl_initialization_input.seed, "port": self.unity._port})

    def step(self, action: Action) -> Observation:
        return Observation()


def test_the_seed_reaches_the_launch_and_no_two_sessions_share_a_port(runtime, tmp_path, monkeypatch):
    # It asks for Python 3.10 and an old protobuf, so it goes in a folder that only the workers import from.
    packages = ["mlagents-envs==1.1.0", "protobuf==3.20.3", "--no-deps", "--ignore-requires-python", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, *packages], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    proxy = isolate.openenv.isolated(Unity, runtime=runtime, reuse_worker=True)
    one, other = proxy(), proxy()
    seen = [env.reset(seed=seed).metadata for env, seed in ((one, 7), (other, 8), (one, 9))]
    assert [each["launched"] for each in seen] == [7, 8, 7] and seen[0]["port"] == seen[2]["port"] != seen[1]["port"]
    one.close(), other.close()
