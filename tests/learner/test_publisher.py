import torch
from rollouts import make_job, make_model

from headrace.agents.local_inference import decode_weights
from headrace.learner.model import Snapshot, published_state


def test_rounded_weights_are_half_the_size_and_keep_vectors_and_moments_exact():
    job = make_job("CartPole-v1", "network={hidden: 256, normalize_observations: true}")
    policy, loaded = make_model(job).policy, make_model(job).policy
    for tensor in policy.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 10)
    whole, rounded = (Snapshot(published_state(policy, on)).to_bytes() for on in (False, True))
    assert len(rounded) < 0.52 * len(whole)
    loaded.load_state_dict(decode_weights(rounded))
    for name, tensor in policy.state_dict().items():
        error = 2**-8 if tensor.ndim > 1 else 0
        torch.testing.assert_close(loaded.state_dict()[name], tensor, rtol=error, atol=0)
