import copy
import random

import pytest
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.butterfly import cooperative_pong_v6, knights_archers_zombies_v11
from pettingzoo.classic import connect_four_v3, rps_v2, tictactoe_v3
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test
from pettingzoo.utils.wrappers import TerminateIllegalWrapper

import isolate
from tests.support import command, kill

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PettingZoo's tests have opinions on its own games


def turns(env, choose=lambda mask: int(mask.argmax()), most=50):
    seen = []
    for agent in env.agent_iter(most):
        seen.append((agent, last := env.last(), dict(env.rewards)))
        env.step(None if last[2] or last[3] else choose(last[0]["action_mask"]))
    return copy.deepcopy(seen)


@pytest.mark.parametrize("game", [tictactoe_v3, connect_four_v3, rps_v2])
def test_pettingzoos_own_tests_pass(runtime, game):
    api_test(isolate.pettingzoo.env(game.env, runtime=runtime), num_cycles=30)
    seed_test(lambda: isolate.pettingzoo.env(game.env, runtime=runtime), num_cycles=30)


@pytest.mark.parametrize("game", [rps_v2, cooperative_pong_v6, knights_archers_zombies_v11])
def test_and_their_parallel_twins(runtime, game):
    parallel_api_test(isolate.pettingzoo.parallel_env(game.parallel_env, runtime=runtime), num_cycles=20)
    parallel_seed_test(lambda: isolate.pettingzoo.parallel_env(game.parallel_env, runtime=runtime), num_cycles=20)


def test_a_turn_is_one_call_and_a_copy_a_restore_and_a_recovery_equal_stock(client):
    ours, stock = isolate.pettingzoo.env(connect_four_v3.env, runtime=client, replayable=True), connect_four_v3.env()
    ours.reset(seed=1), stock.reset(seed=1)
    assert data_equivalence(turns(ours, most=4), turns(stock, most=4)) and ours._isolate_link.driver.position[1] == 5
    twin, point, rest = copy.deepcopy(ours), ours.session.snapshot(), turns(stock)
    kill(ours.session.pid)
    assert data_equivalence(turns(ours), rest) and data_equivalence(turns(twin), rest) and not ours.agents
    ours.session.restore(point)
    assert data_equivalence(turns(ours), rest)


def test_a_wrapper_in_the_caller_may_change_the_standing(runtime):
    def with_an_illegal_move(env):
        (env := TerminateIllegalWrapper(env, illegal_reward=-3)).reset(seed=1)
        return turns(env, lambda mask: 0)

    stock = with_an_illegal_move(tictactoe_v3.raw_env())
    assert data_equivalence(with_an_illegal_move(isolate.pettingzoo.env(tictactoe_v3.raw_env, runtime=runtime)), stock)
    assert -3 in stock[2][2].values()


def test_the_wrong_way_in_names_the_right_one(runtime):
    with pytest.raises(isolate.SpecError, match=r"isolate\.pettingzoo\.env"):
        runtime.open(tictactoe_v3.env)
    with pytest.raises(isolate.SpecError, match="parallel_env"):
        isolate.pettingzoo.env(rps_v2.parallel_env, runtime=runtime)


def test_the_commands_take_a_game():
    assert "All 4 sessions agree" in command("run", "pettingzoo:pettingzoo.classic.tictactoe_v3:env").stdout


def test_a_noisy_observation_is_the_same_after_a_read_and_in_a_fork_and_an_assignment_stays(runtime):
    class Noisy(tictactoe_v3.raw_env):
        def observe(self, agent):
            return random.random()

    (env := isolate.pettingzoo.env(Noisy, runtime=runtime)).reset(seed=1)
    first = env.observe("player_1")
    env.observe("player_2")
    assert env.observe("player_1") == first == copy.deepcopy(env).observe("player_1")
    env.agent_selection, env.level = "player_2", 2
    env.rewards["player_1"] = 5
    assert ((twin := copy.deepcopy(env)).agent_selection, twin.rewards["player_1"], twin.level) == ("player_2", 5, 2)
