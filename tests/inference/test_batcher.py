"""When a batch starts, and that each request gets its own rows of it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rollouts import CPU, make_job, scramble

from headrace.agents.factory import make_policy
from headrace.agents.inference import Answer
from headrace.agents.local_inference import LocalInference
from headrace.core.errors import RefusedError
from headrace.core.vitals import Vitals
from headrace.inference.batcher import Batcher, Request, RequestLayout, act_at_once


class Echo:
    def __init__(self):
        self.batches = []

    def act(self, observations, state, greedy):
        self.batches.append(observations["id"].tolist())
        return Answer({"action": observations["id"]}, {}, None, 1)


def batches_of(script, batch_size=100, deadline=60):
    """`script` gets a function that asks for a caller, and checks the answer."""

    async def main():
        async def ask(caller, rows=1, greedy=False):
            request = Request(echo, {"id": np.full(rows, caller)}, None, greedy)
            answer = await batcher.act(request, str(caller))
            assert answer.actions["action"].tolist() == [caller] * rows

        with ThreadPoolExecutor(1) as thread:
            batcher, echo = Batcher(thread, batch_size, deadline, Vitals()), Echo()
            running = asyncio.create_task(batcher.run())
            await asyncio.wait_for(script(ask), 20)
            running.cancel()
        return echo.batches

    return asyncio.run(main())


def test_a_batch_waits_for_all_callers_but_no_longer(monkeypatch):
    monkeypatch.setattr("headrace.inference.batcher._PRESENT_SECONDS", 60)

    async def script(ask):
        await ask(1)
        second = asyncio.create_task(ask(2))
        await asyncio.sleep(0.05)
        await ask(1)
        await second

    assert batches_of(script) == [[1], [2, 1]]


def test_a_caller_that_is_gone_costs_only_the_deadline():
    async def script(ask):
        await ask(1)
        await ask(2)

    assert batches_of(script, deadline=0.01) == [[1], [2]]


def test_batches_are_bounded_in_order_and_of_one_kind():
    async def script(ask):
        await asyncio.gather(ask(1, 2), ask(2, 1, True), ask(3, 2), ask(4, 9), ask(5, 1))

    assert batches_of(script, 4, 0.01) == [[1, 1, 3, 3], [2], [4] * 9, [5]]


def test_a_cancelled_request_leaves_the_queue(monkeypatch):
    monkeypatch.setattr("headrace.inference.batcher._PRESENT_SECONDS", 60)

    async def script(ask):
        await ask(1)
        gone = asyncio.create_task(ask(2))
        await asyncio.sleep(0.01)
        gone.cancel()
        await asyncio.sleep(0.01)
        await asyncio.gather(ask(1), ask(2, 2))

    assert batches_of(script) == [[1], [1, 2, 2]]


def test_a_batch_answers_as_each_request_alone_would():
    spec = make_job("CartPole-v1", "network.memory=lstm").spec
    scramble(policy := make_policy(spec, CPU), seed=0)
    inference, rng = LocalInference(policy), np.random.default_rng(0)
    sizes = (4, spec.network.state_size)
    drawn = [[rng.normal(size=(rows, n)).astype("f4") for n in sizes] for rows in (3, 1, 5)]
    requests = [Request(inference, {"observation": seen}, state, True) for seen, state in drawn]
    for request, together in zip(requests, act_at_once(requests), strict=True):
        alone = inference.act(*request[1:])
        assert together.actions["action"].tolist() == alone.actions["action"].tolist()
        np.testing.assert_allclose(together.state, alone.state, atol=1e-5)
        for name, values in alone.records.items():
            np.testing.assert_allclose(together.records[name], values, atol=1e-4)


@pytest.mark.parametrize(
    ("observation", "complaint"),
    [
        (np.zeros((2, 1), "f4"), "should be rows of int64"),
        (np.zeros((2, 2), "i8"), "should be rows of int64"),
        (np.zeros((), "i8"), "should be rows of int64"),
        (np.zeros((0, 1), "i8"), "0 rows"),
        (np.zeros((5, 1), "i8"), "actor.envs allows 4"),
        (np.full((2, 1), 16), "outside its space"),
        (np.full((2, 1), -1), "outside its space"),
    ],
)
def test_a_request_that_would_spoil_a_batch_is_refused(observation, complaint):
    layout = RequestLayout(make_job("FrozenLake-v1", "actor.envs=4").spec, "", {})
    layout.check(good := Request(None, {"observation": np.full((4, 1), 15)}, None, False))
    with pytest.raises(RefusedError, match=complaint):
        layout.check(Request(None, {"observation": observation}, None, False))
    with pytest.raises(RefusedError, match="The policy takes"):
        layout.check(good._replace(state=np.zeros((4, 1), "f4")))
