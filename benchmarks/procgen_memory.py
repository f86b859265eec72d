"""How Procgen's own memory grows as play gets further into a level, with no torch and no client.

    python benchmarks/procgen_memory.py

It searches for moves that win the level of `starpilot-mini`, and plays them three times in as many
copies as that preset has. Each line printed is JSON.
"""

import concurrent.futures
import itertools
import json
import multiprocessing

import numpy as np
import psutil

from headrace.core.spaces import EnvConfig
from headrace.core.system import trim_heap
from headrace.envs.factory import make_envs

LEVEL = EnvConfig(id="procgen:starpilot", args={"distribution_mode": "easy", "num_levels": 1})
COPIES, ATTEMPTS, SAMPLE_STEPS = 64, 2000, 60
MOVES = (*range(9), 9, 9, 9)  # 9 fires


def winning_moves():
    """Takes back the last moves before a death, and tries others."""
    env, random, best = make_envs(LEVEL, None, 1, seed=0), np.random.default_rng(0), []
    ids = env.receive().rows[""].ids
    for _ in range(ATTEMPTS):
        moves = best[: -random.integers(5, 60)]
        for count in itertools.count(1):
            if count > len(moves):
                moves += [random.choice(MOVES)] * 3
            env.send("", ids, {"action": np.array([moves[count - 1]])})
            if episodes := env.receive().episodes:
                break
        if episodes[0].info["level_complete"]:
            return moves[:count]
        best = max(best, moves[:count], key=len)
    raise SystemExit(f"None of {ATTEMPTS} attempts won the level.")


def anonymous_mb():
    trim_heap()
    memory = psutil.Process().memory_info()
    return round((memory.rss - memory.shared) / 1e6, 1)


def main():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        moves = apart.submit(winning_moves).result()
    env = make_envs(LEVEL, None, COPIES, seed=0)
    ids = env.receive().rows[""].ids
    for episode in (1, 2, 3):
        sizes = {}
        for count, move in enumerate(moves, start=1):
            env.send("", ids, {"action": np.full(COPIES, move)})
            env.receive()
            if count % SAMPLE_STEPS == 0 or count == len(moves):
                sizes[count] = anonymous_mb()
        print(json.dumps({"episode": episode, "anonymous_mb_by_step": sizes}))


if __name__ == "__main__":
    main()
