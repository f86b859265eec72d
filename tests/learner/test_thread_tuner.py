"""The choice of threads, on made-up timings and on threads that really spin."""

import sys

import pytest

from headrace.learner.thread_tuner import ThreadChoice, Window

# By threads: seconds for 256 steps, cores used, and cores idle.
ALONE = {2: (0.1, 1.5, 0.1), 1: (0.15, 1.0, 0.7)}
BESIDE_A_HOG = {2: (4.0, 1.0, 0.0), 1: (0.15, 0.9, 0.0)}
STARVED_BESIDE_A_HOG = {2: (4.0, 1.0, 0.0), 1: (0.15, 0.9, 0.6)}


def share_of_best_speed(choice, machine, start, seconds):
    now, steps = start, 0
    while now < start + seconds:
        each, used, idle = machine[choice.threads]
        chunks = max(1, round(choice.window_seconds / each))
        now += chunks * each
        steps += chunks
        choice.note(Window(256 * chunks, chunks * each, used, idle), now)
    return steps * min(each for each, _, _ in machine.values()) / (now - start)


@pytest.mark.parametrize(
    ("machine", "least"), [(ALONE, 0.99), (BESIDE_A_HOG, 0.99), (STARVED_BESIDE_A_HOG, 0.9)]
)
def test_trials_cost_little(machine, least):
    assert share_of_best_speed(ThreadChoice(2), machine, 0, 1000) > least


def test_it_follows_a_hog_that_comes_and_goes():
    choice = ThreadChoice(2)
    share_of_best_speed(choice, ALONE, 0, 20)
    assert share_of_best_speed(choice, BESIDE_A_HOG, 20, 100) > 0.9
    assert share_of_best_speed(choice, ALONE, 120, 100) > 0.95


SPINNING = """
import os, time, torch
from headrace.learner.thread_tuner import ThreadTuner

torch.set_num_threads(2)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the threads are made later
tuner, values = ThreadTuner(is_adaptive=True, has_peers=True), torch.zeros(100_000)
started, during = None, []
while started is None or time.monotonic() < started + 1:  # until after its trial
    with tuner.working(1):
        during.append(torch.get_num_threads())
        for _ in range(20):
            values.add_(1)
    started = started or (time.monotonic() if during[-1] == 1 else None)
print(during[0], during[-1], torch.get_num_threads())
"""


@pytest.mark.slow
def test_two_threads_on_one_core_become_one_but_not_for_work_that_ranks_share(launch):
    program = launch(sys.executable, "-c", SPINNING, GOMP_SPINCOUNT="INFINITE")
    assert (program.wait(), program.output) == (0, "2 1 2\n")
