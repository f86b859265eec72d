"""A perfect player of tic-tac-toe. A board is nine cells: 1 is the mover's, and -1 the other's."""

import functools
import statistics

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
EMPTY = (0,) * 9


def is_lost(board):
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


def moves(board):
    return [] if is_lost(board) else [cell for cell in range(9) if not board[cell]]


def after(board, move):
    return tuple(-1 if cell == move else -mark for cell, mark in enumerate(board))


@functools.cache
def value(board):
    return max((-value(after(board, move)) for move in moves(board)), default=-is_lost(board))


def best_moves(board):
    return [move for move in moves(board) if -value(after(board, move)) == value(board)]


def chances_to_lose(choose):
    """As first and as second player, against one who draws among all the best moves.

    They are exact, since every game is played. `choose` takes a board.
    """

    @functools.cache
    def chance(board, is_ours):
        if not moves(board):
            return float(is_ours and is_lost(board))
        tried = [choose(board)] if is_ours else best_moves(board)
        return statistics.fmean(chance(after(board, move), not is_ours) for move in tried)

    return chance(EMPTY, True), chance(EMPTY, False)


def as_chooser(policy):
    def choose(board):
        marks = np.reshape(board, (3, 3))
        planes = np.stack([marks == 1, marks == -1], 2).astype(np.int8)
        return int(policy.act({"observation": planes, "action_mask": (marks == 0).ravel()}))

    return choose
