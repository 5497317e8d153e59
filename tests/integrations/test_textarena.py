import asyncio
import copy
import random

import pytest
import textarena

import isolate
from bench.work import Game, Locked
from tests.support import play, script


def loop(env, actions):
    """A loop as TextArena's users write it."""
    env.reset(num_players=2, seed=7)
    env.state.error_allowance = 3
    transcript = []
    for action in actions:
        transcript.append((env.get_observation(), env.state.turn))
        done, info = env.step(action=action)
        transcript.append((done, info))
        if done:
            break
    return transcript, env.close(), env.state.game_state, env.state.error_allowance


@pytest.mark.parametrize("name", ["TicTacToe-v0", "TicTacToe-v0-raw", "TicTacToe-v0-train"])
def test_an_existing_loop_runs_unchanged(runtime, name):
    actions = ["[0]", "[0]", "[0]", "[0]", "[3]", "[1]", "[4]", "[2]"]
    env = isolate.textarena.make(name, runtime=runtime)
    assert isinstance(env, textarena.Env) and env.env_id == name and not hasattr(env, "nothing")
    expected = loop(textarena.make(name), actions)
    assert expected[1][0] == {0: 1, 1: -1}
    for _ in range(2):
        assert loop(env, actions) == expected
        assert env.session.episode_id not in [row.episode_id for row in runtime.episodes()]


@pytest.mark.parametrize("name", ["TicTacToe-v0", "TicTacToe-v0-raw"])
def test_changes_show_at_once_and_a_copy_goes_its_own_way(runtime, name):
    def meddle(env):
        env.reset(num_players=2, seed=7)
        env.state.add_observation(message="A hint", observation_type=textarena.ObservationType.GAME_MESSAGE)
        seen = [env.get_observation()]
        env.state.current_player_id = 1
        seen.append(env.get_observation())
        while hasattr(env, "env") and len(seen) < 20:
            env = env.env
            seen.append("a layer")
        return seen

    env = isolate.textarena.make(name, runtime=runtime)
    assert meddle(env) == meddle(textarena.make(name))
    twin = copy.deepcopy(env)
    twin.step("[4]")
    assert (env.state.turn, twin.state.turn) == (0, 1)


@pytest.mark.parametrize("closed", [True, False])
def test_a_state_that_is_kept_stays_that_of_its_own_game(runtime, closed):
    def kept(env):
        states = []
        for moves in ((0, 3, 1, 4, 2), (4,)):
            env.reset(num_players=2, seed=1)
            states.append(env.state)
            for cell in moves:
                env.step(f"[{cell}]")
            if closed:
                env.close()
        return [(state.rewards, state.game_state) for state in states]

    name = "TicTacToe-v0-raw"
    assert kept(isolate.textarena.make(name, runtime=runtime)) == kept(textarena.make(name))


def test_textarenas_own_wrappers_go_around_it_and_the_shared_runtime_starts_by_itself():
    wrap = textarena.wrappers.LLMObservationWrapper
    assert loop(wrap(isolate.textarena.make("TicTacToe-v0-raw")), ["[4]"]) == loop(
        wrap(textarena.make("TicTacToe-v0-raw")), ["[4]"]
    )


def test_the_last_step_has_the_movers_reward_and_everyones(runtime):
    with runtime.open("textarena:TicTacToe-v0") as session:
        *earlier, (_, _, reward, done, info) = play(session, 1, ["[0]", "[3]", "[1]", "[4]", "[8]", "[5]"])
    assert [step[2] for step in earlier] == [0.0] * 6 and [step[4]["player_id"] for step in earlier[:2]] == [0, 1]
    assert (reward, done, info["rewards"]) == (1, True, {0: -1, 1: 1}) and "reason" in info["game_info"][0]


def test_kwargs_and_player_counts_reach_the_game(runtime):
    with (
        runtime.open(isolate.Spec("textarena:Bandit-v0", {"num_turns": 3})) as bandit,
        runtime.open("textarena:Poker-v0") as poker,
    ):
        assert "3 time steps" in bandit.reset().observation
        assert [poker.reset(**kwargs) and poker.get("state.num_players") for kwargs in ({}, {"num_players": 5})] == [
            2,
            5,
        ]


def test_a_users_own_game_gets_its_log_written(runtime, tmp_path):
    def make():
        game = textarena.make("TicTacToe-v0-raw")
        game.log = open(tmp_path / "log", "w")  # noqa: SIM115
        game.log.write("built")
        return game

    runtime.open(make).close()
    assert (tmp_path / "log").read_text() == "built"


@pytest.mark.full
def test_a_lock_that_swaps_random_isnt_enough_and_isolate_is(runtime):
    sessions = [runtime.open("textarena:SpellingBee-v0") for _ in range(4)]
    under_lock = {Locked(lambda: Game("SpellingBee-v0", players=2)).reset(123) for _ in range(4)}
    assert len(under_lock) > 1
    assert len({session.reset(123).observation for session in sessions}) == 1


def test_a_game_that_the_host_registered_opens(runtime):
    wrappers = [textarena.wrappers.LLMObservationWrapper]
    textarena.register("Mine-v0", "textarena.envs.Nim.env:NimEnv", wrappers, piles=[1, 2])
    assert loop(isolate.textarena.make("Mine-v0", runtime=runtime), ["[0 1]"]) == loop(
        textarena.make("Mine-v0"), ["[0 1]"]
    )


@pytest.mark.parametrize("name", [name for name in textarena.wrappers.__all__ if "Catan" not in name])
def test_two_episodes_and_a_copy_under_each_of_textarenas_wrappers_are_stock(runtime, name, capsys):
    def use(env):
        sized = {"ClipWordsActionWrapper": [5], "ClipCharactersActionWrapper": [9]}
        env = getattr(textarena.wrappers, name)(env, *sized.get(name, []))
        seen = [loop(env, ["[0]", "[3]", "[1]"]), loop(env, ["[4]"])]
        env.reset(num_players=2, seed=1), env.get_observation(), env.step("[8]")
        if not name.startswith(("Clip", "SimpleRender")):  # TextArena can't copy those
            twin = copy.deepcopy(env)
            seen += twin.get_observation(), twin.step("[0]"), twin.get_observation()
        return seen, env.get_observation(), capsys.readouterr().out

    assert use(isolate.textarena.make("TicTacToe-v0-raw", runtime=runtime)) == use(textarena.make("TicTacToe-v0-raw"))


@pytest.mark.parametrize("name", ["TicTacToe-v0", "TicTacToe-v0-raw", "TicTacToe-v0-train"])
def test_its_layers_its_unread_messages_and_its_attributes_after_close_are_stock(runtime, name):
    def look(env):
        env.reset(num_players=2, seed=1)
        seen = [copy.deepcopy(env.state.observations), env.get_observation(), copy.deepcopy(env.state.observations)]
        env.step("[4]")
        layer = env
        while isinstance(layer, textarena.Wrapper):
            seen.append(
                [layer.is_wrapped_with(getattr(textarena.wrappers, each)) for each in textarena.wrappers.__all__]
            )
            layer = layer.env
        assert isinstance(layer, textarena.Env) and not hasattr(layer, "env")
        return seen, env.close(), env.state.observations, env.cell_mapping, layer.state.turn, layer.env_id

    assert look(isolate.textarena.make(name, runtime=runtime)) == look(textarena.make(name))


def test_wrapping_twice_is_refused_as_it_is_in_stock(runtime):
    (wrapper,) = {type(textarena.make("TicTacToe-v0-train"))}
    with pytest.raises(ValueError, match="already wrapped"):
        wrapper(isolate.textarena.make("TicTacToe-v0-train", runtime=runtime))


def test_the_choice_from_a_list_follows_the_hosts_seed(runtime):
    def chosen(make, **more):
        random.seed(3)
        return [make(["Nim-v0", "TicTacToe-v0"], **more).env_id for _ in range(5)]

    assert chosen(isolate.textarena.make, runtime=runtime) == chosen(textarena.make)


def test_an_entry_that_the_host_has_edited_is_the_hosts(runtime, monkeypatch):
    monkeypatch.setitem(textarena.envs.registration.ENV_REGISTRY["GuessTheNumber-v0"].kwargs, "max_turns", 2)
    assert isolate.textarena.make("GuessTheNumber-v0", runtime=runtime).max_turns == 2
    assert "textarena:Nim-v0" in repr(isolate.textarena.make("Nim-v0", runtime=runtime).session)


def test_a_game_is_copied_before_its_reset_and_no_new_one_passes_for_it_after_its_close(runtime):
    env = copy.deepcopy(isolate.textarena.make("TicTacToe-v0", runtime=runtime))
    env.reset(2, seed=1), env.step("[4]"), env.close()
    with pytest.raises(isolate.EpisodeOver, match="has freed the game"):
        env.get_board_str()
    twin = copy.deepcopy(env)
    twin.reset(2, seed=1)
    assert env.state.turn == 1 and twin.state.turn == 0


def test_finding_how_many_can_play_leaves_no_trace(runtime):
    from textarena.envs.TicTacToe.env import TicTacToeEnv

    class Counting(TicTacToeEnv):  # TextArena's main branch too notes things before a game checks the number
        resets = 0

        def reset(self, num_players, seed=None):
            self.resets += 1
            super().reset(num_players, seed)

    with runtime.open(Counting) as session:
        session.reset(1)
        assert (session.get("resets"), session.get("state.num_players")) == (1, 2)


def test_a_game_shows_the_position_of_a_snapshot_that_its_session_went_to(runtime):
    game = isolate.textarena.make("TicTacToe-v0", runtime=runtime)
    game.reset(2, seed=1), game.step("[4]")
    point, seen = game.session.snapshot(), game.get_observation()
    game.step("[0]"), game.session.restore(point)
    assert game.get_observation() == seen


def test_the_loop_of_make_and_close_keeps_one_process_and_each_closed_game_its_values(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        closed = []
        for moves in (["[0]", "[3]", "[1]", "[4]", "[2]"], ["[8]", "[3]", "[1]", "[4]", "[2]", "[5]"], ["[4]"]):
            env, stock = isolate.textarena.make("TicTacToe-v0", runtime=runtime), textarena.make("TicTacToe-v0")
            for each in (env, stock):
                each.reset(num_players=2, seed=1)
                for move in moves:
                    each.get_observation(), each.step(move)
            rewards, _ = result = env.close()
            assert result == stock.close()
            env.session.tag(winner=rewards and max(rewards, key=rewards.get))
            closed.append((env, stock))
        assert len({env.session.pid for env, _ in closed}) == 1
        for env, stock in closed:
            assert (env.state.logs, env.state.game_state) == (stock.state.logs, stock.state.game_state)
            assert env.state.observations == stock.state.observations
    assert [episode.tags["winner"] for episode in isolate.read_run(tmp_path)] == [0, 1, None]


def test_an_awaited_game_plays_as_a_stock_one(client):
    async def play(seed):
        env = await isolate.aio.textarena.make("2048-v0", runtime=client)
        await env.reset(num_players=1, seed=seed)
        await env.state.add_observation(message="Hello.", observation_type=textarena.ObservationType.GAME_MESSAGE)
        turns = [(env.get_observation(), await env.step(move)) for move in ("[up]", "[left]")]
        with pytest.raises(TypeError, match=r"session\.set"):
            env.state.turn = 0
        turn, result = await env.state.turn, await env.close()
        await env.session.tag(seed=seed)
        with pytest.raises(isolate.EpisodeOver, match="freed"):
            await env.state.add_observation(message="Too late.")
        return turns, turn, result, await env.state.game_state

    def stock(seed):
        env = textarena.make("2048-v0")
        env.reset(num_players=1, seed=seed)
        env.state.add_observation(message="Hello.", observation_type=textarena.ObservationType.GAME_MESSAGE)
        turns = [(env.get_observation(), env.step(move)) for move in ("[up]", "[left]")]
        return turns, env.state.turn, env.close(), env.state.game_state

    async def main():
        return await asyncio.gather(*map(play, range(4)))

    assert asyncio.run(main()) == list(map(stock, range(4)))


def test_an_awaited_game_leaves_the_loop_free_and_textarena_unimported(tmp_path):
    source = """
        import asyncio, sys, isolate.aio.textarena
        from pathlib import Path

        def slow_game(folder):
            import textarena, time
            Path(folder, "begun").touch()
            while not Path(folder, "go").exists():
                time.sleep(0.005)
            return textarena.make("TicTacToe-v0")

        async def main():
            making = asyncio.create_task(isolate.aio.textarena.make(slow_game, folder=sys.argv[1]))
            while not Path(sys.argv[1], "begun").exists():
                await asyncio.sleep(0.005)
            Path(sys.argv[1], "go").touch()
            env = await making
            await env.reset(2, 1)
            print(await env.step("[4]"), env.get_observation()[0], "textarena" in sys.modules)

        asyncio.run(main())
    """
    with script(source, tmp_path) as host:
        assert host.stdout.read() == "(False, {}) 1 False\n"
