"""A perfect player for PettingZoo's tic-tac-toe: `--opponent examples/tictactoe.py:perfect`."""

import functools
import random

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def perfect(observation):
    """Choose at random among the moves that minimax rates best."""
    own, other = observation["observation"].reshape(9, 2).T
    values = move_values(frozenset(own.nonzero()[0]), frozenset(other.nonzero()[0]))
    return random.choice([move for move, value in values.items() if value == max(values.values())])


@functools.cache
def move_values(own, other):
    """For each free square, 1 if taking it wins against best play, 0 for a draw, -1 for a loss."""
    values = {}
    for move in sorted(set(range(9)) - own - other):
        taken = own | {move}
        has_won = any(taken.issuperset(line) for line in LINES)
        values[move] = 1 if has_won else -max(move_values(other, taken).values(), default=0)
    return values
