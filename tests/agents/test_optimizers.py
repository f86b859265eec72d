"""AdamW and Muon: their steps against torch's, what each holds, and their guards."""

import pytest
import torch
from rollouts import CPU, SMALL, flat_weights, make_job, make_model, play, update

from headrace.agents.optimizers import Adam, Muon, orthogonalize
from headrace.core.errors import ConfigError
from headrace.nets import devices

NOISE = ("toy_envs:Noise-v0", *SMALL, "network={type: nature, hidden: 8}")


def follow(weights, optimizer, steps=5):
    torch.manual_seed(1)
    for _ in range(steps):
        for weight in weights:
            weight.grad = torch.randn(weight.numel()).view(weight.shape)
        optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights])


def ones(*shapes):
    return [torch.nn.Parameter(torch.ones(shape)) for shape in shapes]


def test_adamw_steps_as_torchs_does_and_spares_biases():
    ours, theirs = ones((4, 3), (4,)), ones((4, 3), (4,))
    groups = [
        {"params": theirs[:1], "weight_decay": 0.5},
        {"params": theirs[1:], "weight_decay": 0},
    ]
    expected = follow(theirs, torch.optim.AdamW(groups, 0.1, eps=1e-5))
    torch.testing.assert_close(follow(ours, Adam(ours, 0.1, 0.5)), expected)


def test_muon_steps_a_convolution_as_torchs_steps_its_matrix():
    """torch's iterates in bf16, which is why they agree only roughly."""
    ours, theirs = ones((6, 2, 3, 3)), ones((6, 18))
    ours[0].data = ours[0].data.contiguous(memory_format=torch.channels_last)
    expected = follow(theirs, torch.optim.Muon(theirs, 0.1, weight_decay=0.2, momentum=0.9))
    found = follow(ours, Muon(ours, 0.1, Adam([], 0.01), 0.2))
    assert (expected - 1).abs().max() > 0.2
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_keeps_the_directions_and_evens_their_sizes(shape, scale, dtype):
    torch.manual_seed(0)
    matrix = scale * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalize(matrix[None], dtype)[0] @ right.T
    assert 0.6 < sizes.diag().min() < sizes.diag().max() < 1.25
    assert (sizes - sizes.diag().diag()).abs().max() < 0.05
    assert not orthogonalize(0 * matrix[None], dtype).any()


@pytest.mark.parametrize(
    ("precision", "as_bf16"), [("auto", False), ("fp32", False), ("bf16", True)]
)
def test_muon_computes_in_the_networks_precision_whatever_the_processor_has(
    monkeypatch, precision, as_bf16
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(devices, "has_native_bf16", devices.has_native_bf16.__wrapped__)
    job = make_job("CartPole-v1", "algorithm.optimizer=muon", f"network.precision={precision}")
    weight = torch.nn.Parameter(torch.zeros(8, 8))
    optimizer = make_model(job).agent.make_optimizer([weight], 1 / job.algorithm.muon_scale)
    step = follow([weight], optimizer, steps=1)
    assert step.all()
    assert torch.equal(step, step.bfloat16().float()) == as_bf16


@pytest.mark.parametrize(
    ("job", "inner"),
    [
        (NOISE, ["convolutions.0", "convolutions.2", "convolutions.4", "dense"]),
        (("Pendulum-v1", "algorithm=sac"), ["layers.0", "layers.3"] * 2 + ["layers.0", "layers.2"]),
    ],
)
def test_muon_holds_the_inner_matrices_and_adam_the_outputs_and_vectors(job, inner):
    model = make_model(make_job(*job, "algorithm.optimizer=muon"))
    held = [name for name in model.state()["optimizer"] if name.endswith("/momentum_buffer")]
    assert len(held) == len(inner)
    assert all(f"{layer}.weight/" in name for name, layer in zip(held, inner, strict=True))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_non_finite_gradient_changes_neither_weights_nor_moments(optimizer):
    own = f"algorithm={{type: 'toy_parts:Poisoned', optimizer: {optimizer}, weight_decay: 1}}"
    raw = ("algorithm.normalize_rewards=false", "network.normalize_observations=false")
    job = make_job("CartPole-v1", *SMALL, own, *raw)
    model = make_model(job, CPU)
    trajectories = play(job.spec, model.policy, 2).trajectories
    start = flat_weights(model.agent)
    update(model, job, trajectories)
    before = {name: value.clone() for name, value in model.state()["optimizer"].items()}
    weights = flat_weights(model.agent)
    assert not torch.equal(weights, start)
    trajectories[0]["reward"][:] = 13
    assert update(model, job, trajectories)["optimizer_steps"] == 0
    assert torch.equal(flat_weights(model.agent), weights)
    torch.testing.assert_close(model.state()["optimizer"], before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("algorithm={optimizer: adam, weight_decay: 0.1}", "adam has no weight_decay"),
        ("algorithm={type: 'toy_parts:OwnOptimizer', optimizer: muon}", "builds its own"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_model(make_job("CartPole-v1", setting))
