import contextlib
import threading
from types import SimpleNamespace

import pytest
from rollouts import make_job, make_model, scramble

from headrace.actor.rollout import TrainingRollout
from headrace.agents.local_inference import LocalInference
from headrace.client import PolicyClient
from headrace.core.vitals import ACTOR_ACTIVITIES, TimeSplit
from headrace.inference.policy_service import PolicyServer
from headrace.replay.access import SimulatorAccess

SPACES = {
    "observation_space": "{type: box, low: -100, high: 100, shape: [2]}",
    "action_space": "{type: discrete, n: 3}",
}


@pytest.fixture
def remote_job():
    def remote_job(*settings, **spaces):
        typed = (f"env.{name}={text}" for name, text in (SPACES | spaces).items())
        return make_job("remote", *typed, "actor.unroll=4", *settings)

    return remote_job


@pytest.fixture
def acting(remote_job, cleanup, monkeypatch):
    """Starts an actor's server and its rollout on a thread, and keeps what it records."""
    monkeypatch.setattr("headrace.envs.simulators.POLL_SECONDS", 0.01)
    monkeypatch.delenv("HEADRACE_SIMULATOR_TOKEN", raising=False)

    def acting(*settings, listen="127.0.0.1:0", access=SimulatorAccess(), **spaces):  # noqa: B008
        job = remote_job(*settings, **spaces)
        spec = job.spec
        model = make_model(job)
        scramble(model.policy, 0, 0.1)
        server = PolicyServer(spec.spaces, spec.env, listen, access)
        policies = {"": LocalInference(model.policy)}
        clock = TimeSplit(ACTOR_ACTIVITIES)
        rollout = TrainingRollout(spec, server.simulators, policies, 0, 0, "an-actor", clock)
        closed = threading.Event()

        def loop():
            while not closed.is_set():
                rollout.step()

        thread = threading.Thread(target=loop)
        thread.start()

        def finish(is_finished=False):
            """Stops the server, and returns the trajectories' fields and the episodes."""
            if not closed.is_set():
                server.close(is_finished)
                closed.set()
                thread.join()
            trajectories, episodes = rollout.take()
            return [each.fields for each in trajectories], [each for _, each in episodes]

        def client(**options):
            made = PolicyClient(server.address, **{"timeout": 10} | options)
            return cleanup.enter_context(contextlib.closing(made))

        cleanup.callback(finish)
        return SimpleNamespace(
            job=job,
            model=model,
            server=server,
            address=server.address,
            client=client,
            finish=finish,
        )

    return acting
