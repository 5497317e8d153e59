import pytest

import isolate

WINS = {0: "03142", 1: "031485"}


@pytest.fixture(scope="session")
def self_play(tmp_path_factory, private_state_home):
    """In group 0 the first seat wins once and loses once. In group 1 it wins twice. The last mover always wins."""
    folder = tmp_path_factory.mktemp("games")
    with isolate.Runtime(folder, record=True) as runtime, runtime.open("textarena:TicTacToe-v0") as game:
        for number, (group, winner) in enumerate([(0, 0), (0, 1), (1, 0), (1, 0)]):
            game.reset(1, f"game-{number}", num_players=2), game.tag(group=group, half=number % 2)
            for move in WINS[winner]:
                game.step(f"[{move}]")
    return folder
