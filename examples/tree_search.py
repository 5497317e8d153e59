"""Play tic-tac-toe perfectly from a mid-game position, by a search in which each node is a fork."""

import isolate


def search(node: isolate.Session) -> tuple[int, str]:
    """Return the value of the position for the player to move, and the move that gets it."""
    cells = [cell for row in node.get("state.game_state.board") for cell in row]
    best = -2, ""
    for move in (f"[{number}]" for number, cell in enumerate(cells) if not cell):
        with node.fork()[0] as child:
            step = child.step(move)
            best = max(best, (step.reward if step.done else -search(child)[0], move))
        if best[0] == 1:
            break
    return best


with isolate.Runtime() as runtime, runtime.open("textarena:TicTacToe-v0") as game:
    game.reset(seed=0)
    for opening in ("[4]", "[1]", "[0]", "[8]"):
        game.step(opening)
    while not game.last.done:
        value, move = search(game)
        print(f"player {game.last.info['player_id']} plays {move}, worth {value}")
        game.step(move)
    print("rewards:", game.last.info["rewards"])
