"""This actor of your own plays CartPole with a linear policy. It needs Gymnasium, but no torch.

python examples/own_actor.py 127.0.0.1:50051
"""

import contextlib
import sys

import gymnasium
import numpy as np

from headrace.client import Client

env = gymnasium.make("CartPole-v1")
rng = np.random.default_rng(0)
env.reset(seed=0)

with Client(sys.argv[1]) as client:
    weights = client.weights()  # waits for the learner
    writer = client.writer("default", producer="own-actor", buffer_bytes=1)
    steps = writer.step_writer(length=500)
    while "done" not in weights.metadata:
        theta = np.frombuffer(weights.data, np.float32)
        observation, _ = env.reset()
        ended = False
        while not ended:
            action = int(rng.random() < 1 / (1 + np.exp(-theta @ observation)))
            next_observation, reward, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
            step = {"observation": observation, "action": action, "reward": reward}
            steps.append(step, last=ended, policy_version=weights.version)
            observation = next_observation
        with contextlib.suppress(TimeoutError):
            weights = client.weights(newer_than=weights.version, timeout=0)
