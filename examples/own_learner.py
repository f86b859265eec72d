"""This learner of your own runs REINFORCE on episodes from own_actor.py. It needs only NumPy.

headrace replay --on-full drop-oldest --set replay.max_items=32
python examples/own_learner.py 127.0.0.1:50051
"""

import sys

import numpy as np

from headrace.client import Client

theta = np.zeros(4, np.float32)

with Client(sys.argv[1]) as client, client.batches("default", 16, prefetch=0) as batches:
    version = client.weights_version() + 1
    client.publish_weights(theta.tobytes(), version)
    for batch in batches:
        # Episodes are padded with zeros to the longest, and a zero observation adds no gradient.
        observations, actions = batch.data["observation"], batch.data["action"]
        returns = batch.data["reward"].sum(axis=1)
        print(f"version {version}: mean return {returns.mean():.0f}", flush=True)
        version += 1
        if returns.mean() >= 100:
            client.publish_weights(theta.tobytes(), version, metadata={"done": "yes"})
            break
        # For a logistic policy, the gradient of log pi(a|s) is (a - P(a = 1)) * s.
        probs = 1 / (1 + np.exp(-observations @ theta))
        gradient = np.einsum("b,bt,bti->i", returns - returns.mean(), actions - probs, observations)
        theta += 0.3 * gradient / (np.linalg.norm(gradient) + 1e-8)
        client.publish_weights(theta.tobytes(), version)
