"""Your own learner: REINFORCE on whole episodes from own_actor.py. Needs only NumPy.

headrace replay --on-full drop-oldest --set replay.max_items=32
python examples/own_learner.py 127.0.0.1:50051
"""

import sys

import numpy as np

from headrace.client import Client

slopes = np.zeros(4, np.float32)

with Client(sys.argv[1]) as client, client.batches("default", 16, prefetch=0) as batches:
    version = client.weights_version() + 1
    client.publish_weights(slopes.tobytes(), version)
    for batch in batches:
        # Episodes are padded with zeros to the longest, and a zero observation adds no gradient.
        observations, actions = batch.data["observation"], batch.data["action"]
        returns = batch.data["reward"].sum(axis=1)
        print(f"version {version}: mean return {returns.mean():.0f}", flush=True)
        version += 1
        if returns.mean() >= 100:
            client.publish_weights(slopes.tobytes(), version, metadata={"done": "yes"})
            break
        surprise = actions - 1 / (1 + np.exp(-observations @ slopes))
        gradient = np.einsum("b,bt,bti->i", returns - returns.mean(), surprise, observations)
        slopes += 0.3 * gradient / (np.linalg.norm(gradient) + 1e-8)
        client.publish_weights(slopes.tobytes(), version)
