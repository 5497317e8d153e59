"""What a Gymnasium wrapper has learned isn't forgotten, and what it has done outside isn't done again."""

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
