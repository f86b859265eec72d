"""The sizes and the activation of dense layers."""

import onnx
import pytest
import torch
from rollouts import CPU, SMALL, flat_weights, make_job, make_model, play, scramble, update
from torch import nn
from torch.nn import functional

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError
from headrace.evaluation.export import export_onnx
from headrace.learner.model import Snapshot
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import Counters


def sizes_of(module):
    return [part.out_features for part in module.modules() if isinstance(part, nn.Linear)]


def pixels(*settings):
    return make_job("toy_envs:Spaced-v0", "env.args.kind=pixels", *settings)


@pytest.mark.parametrize("agent", ["ppo", "ppg", "impala", "dqn"])
@pytest.mark.parametrize(("hidden", "sizes"), [(7, [7, 7]), ([7], [7]), ([9, 7, 5], [9, 7, 5])])
def test_an_mlp_has_the_layers_that_were_asked_for(agent, hidden, sizes):
    job = make_job("CartPole-v1", f"algorithm={agent}", f"network.hidden={hidden}")
    policy = make_policy(job.spec, CPU)
    assert sizes_of(policy.encoder) == sizes
    assert agent == "dqn" or sizes_of(policy.value_encoder) == sizes


def test_sacs_actor_and_critics_have_them_too():
    agent = make_model(make_job("Pendulum-v1", "algorithm=sac", "network.hidden=[9, 7, 5]")).agent
    assert sizes_of(agent.policy.actor) == [9, 7, 5, 2]
    assert [sizes_of(critic) for critic in agent.critics] == [[9, 7, 5, 101]] * 2


@pytest.mark.parametrize(("hidden", "sizes"), [(7, [7]), ([9, 7], [9, 7])])
@pytest.mark.parametrize(("network", "heads"), [("strips", []), ("attention", [4])])
def test_they_follow_a_cnn(network, heads, hidden, sizes):
    job = pixels(f"network={network}", f"network.hidden={hidden}")
    encoder = make_policy(job.spec, CPU).encoder
    assert sizes_of(encoder) == heads + sizes
    assert encoder({"observation": torch.rand(2, 3, 40, 44)}).shape == (2, sizes[-1])


@pytest.mark.parametrize("name", ["null", "tanh", "relu", "leaky_relu", "elu", "gelu", "silu"])
def test_each_dense_layer_has_the_activation_and_keeps_its_name(name):
    job = make_job("CartPole-v1", f"network.activation={name}")
    encoder = make_policy(job.spec, CPU).encoder
    function = getattr(functional, "tanh" if name == "null" else name)
    weights, inputs = encoder.state_dict(), torch.randn(5, 4)
    expected = inputs
    for layer in ("first", "second"):
        expected = function(expected @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"])
    torch.testing.assert_close(encoder({"observation": inputs}), expected)


def test_the_activation_replaces_relu_after_a_cnn_and_in_sac():
    for setting, has_negatives in (("null", False), ("elu", True)):
        chosen = f"network.activation={setting}"
        cnn = make_policy(pixels(chosen).spec, CPU).encoder
        actor = make_policy(make_job("Pendulum-v1", "algorithm=sac", chosen).spec, CPU).actor
        assert (cnn({"observation": torch.rand(2, 3, 40, 44)}) < 0).any() == has_negatives
        assert (actor.layers[:-1](torch.randn(2, 3)) < 0).any() == has_negatives


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("network.hidden=[]", "'network.hidden': should have at least 1"),
        ("network.hidden=[64, 0]", "'network.hidden.1': should be greater than 0"),
        ("network.hidden={pi: [64], vf: [64]}", "'network.hidden': should be a list"),
        ("network.hidden=true", "should be a number"),
        ("network.hidden=[1e6, 1e6]", "Lower network.hidden"),
        ("network.activation=ReLU", "Did you mean 'relu'"),
        ("network={type: 'toy_parts:Normed', activation: elu}", "activation does not apply"),
    ],
)
def test_mistakes_are_named(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_job("CartPole-v1", setting)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elu", "leaky_relu", "gelu", "silu"])
def test_the_layers_export_to_onnx(name, tmp_path):
    """Exporting raises unless the model takes the policy's actions."""
    job = make_job("Pendulum-v1", f"network={{hidden: [9, 7, 5], activation: {name}}}")
    scramble((model := make_model(job)).policy, seed=0)
    state = CheckpointState(spec=job.spec, algorithm={}, counters=Counters(), seconds=0)
    tensors = {file: Snapshot(part).to_bytes() for file, part in model.state().items()}
    write_checkpoint(Checkpoint(path_for(tmp_path, 1), state, tensors))
    export_onnx(tmp_path, "last", tmp_path / "policy.onnx")
    shapes = [sorted(t.dims) for t in onnx.load(tmp_path / "policy.onnx").graph.initializer]
    assert all(shape in shapes for shape in ([3, 9], [7, 9], [5, 7]))


@pytest.mark.parametrize(
    ("env_id", "agent"), [("CartPole-v1", "ppo"), ("CartPole-v1", "dqn"), ("Pendulum-v1", "sac")]
)
def test_with_layer_norm_a_policy_ignores_the_size_of_its_first_layer_and_trains(env_id, agent):
    job = make_job(env_id, *SMALL, f"algorithm={agent}", "network.layer_norm=true")
    model = make_model(job)
    scramble(model.policy, 0)
    trajectories = play(job.spec, model.policy, 2).trajectories
    first = next(layer for layer in model.policy.modules() if isinstance(layer, torch.nn.Linear))
    for weight in first.parameters():
        weight.data *= 10
    again = play(job.spec, model.policy, 2).trajectories
    for name in ("action", "log_prob"):
        assert again[0][name] == pytest.approx(trajectories[0][name], abs=0.01)
    norm = next(layer for layer in model.policy.modules() if isinstance(layer, torch.nn.LayerNorm))
    before = flat_weights(norm)
    update(model, job, trajectories)
    assert not torch.equal(flat_weights(norm), before)
