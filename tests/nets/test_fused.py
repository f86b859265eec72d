"""The compiled kernel for dense layers, against torch's own layers."""

import itertools
import shutil
import threading

import pytest
import torch
from rollouts import make_job, make_model, play, update
from torch import nn

from headrace.nets import fused
from headrace.nets.fused import Mlp, run_mlps

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def compiled():
    kernel = fused._Kernel()
    kernel.rows_until_due, kernel.waits = 0, True
    assert kernel.is_ready_for(1)
    return kernel.run


@pytest.fixture
def calls(compiled, monkeypatch):
    """Turns the kernel on for one test, and lists the threads that each call was given."""
    made = []
    monkeypatch.setattr(fused, "_kernel", fused._Kernel())
    fused._kernel.run = lambda *call: (made.append(call[-1]), compiled(*call))
    return made


def as_mlp(features, layers, activations):
    modules = itertools.chain(*zip(layers, activations, strict=True))
    return Mlp(features, list(filter(None, modules)))


def dense(*arguments):
    return run_mlps(as_mlp(*arguments))[0]


def stack(sizes, activation, has_head=True):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
    return layers, [activation] * (len(layers) - has_head) + [None] * has_head


def with_torch(features, layers, activations):
    for layer, activation in zip(layers, activations, strict=True):
        features = (activation or nn.Identity())(layer(features))
    return features


def outputs_and_gradients(run, features, layers, activations):
    outputs = run(features, layers, activations)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    wanted = [*layers.parameters(), *[features] * features.requires_grad]
    return outputs, *torch.autograd.grad((outputs * weights.to(outputs)).mean(), wanted)


@needs_compiler
@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ReLU()], ids=["tanh", "relu"])
@pytest.mark.parametrize(
    ("sizes", "has_head", "leading"),
    [
        ((3, 64, 64, 1), True, (2049,)),
        ((17, 32, 48, 7), True, (13, 11)),
        ((1, 16, 16), False, (128,)),
        ((32, 256, 16, 16), True, (1031,)),
        ((23, 256, 256, 12), True, (256,)),
    ],
)
def test_outputs_and_gradients_are_those_of_torch(calls, sizes, has_head, leading, activation):
    layers, activations = stack(sizes, activation, has_head)
    features = torch.randn(sizes[0], *leading[::-1]).permute(*range(len(leading), -1, -1))
    features.requires_grad_(sizes[0] > 3)
    found = outputs_and_gradients(dense, features, layers, activations)
    assert len(calls) == 2
    expected = outputs_and_gradients(with_torch, features, layers, activations)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)


@needs_compiler
def test_tanh_is_exact_over_its_range_and_keeps_nan(calls):
    layers, activations = stack((16, 16, 16), nn.Tanh())
    for layer in layers:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    features = torch.cat((torch.linspace(-12, 12, 32_000), torch.logspace(-30, 38, 160)))
    features = features.view(-1, 16)
    features[7] = torch.nan
    with torch.no_grad():
        found = dense(features, layers, activations)
        assert dense(features, layers, [nn.ReLU(), None])[7].isnan().all()
    assert len(calls) == 2
    expected = features.double().tanh()
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-7, equal_nan=True)


@needs_compiler
def test_the_result_does_not_depend_on_the_threads(calls):
    layers, activations = stack((3, 64, 64, 2), nn.Tanh())
    features = torch.randn(4000, 3)
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(outputs_and_gradients(dense, features, layers, activations))
    assert calls == [3, 3, 1, 1]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@needs_compiler
@pytest.mark.parametrize("create_graph", [False, True])
def test_twins_share_a_call_and_get_only_the_gradients_that_reach_them(calls, create_graph):
    twins = [stack((5, 32, 1), nn.ReLU()), stack((5, 16, 16, 2), nn.Tanh())]
    features = torch.randn(300, 5, requires_grad=True)
    wanted = [features, *twins[0][0].parameters(), *twins[1][0].parameters()]

    def gradients(outputs):
        losses = (outputs[0].mean(), outputs[0].mean() + outputs[1].square().mean())
        options = {"retain_graph": True, "allow_unused": True, "create_graph": create_graph}
        every = [torch.autograd.grad(loss, wanted, **options) for loss in losses]
        return [*every, torch.autograd.grad(losses[1], features, **options)]

    found = gradients(run_mlps(*(as_mlp(features, *twin) for twin in twins)))
    assert len(calls) == (1 if create_graph else 4)
    assert found[0][-1] is None
    torch.testing.assert_close(found, gradients([with_torch(features, *twin) for twin in twins]))


@needs_compiler
def test_a_gradient_penalty_is_differentiated(calls):
    layers, activations = stack((16, 32, 1), nn.Tanh())
    features = torch.randn(128, 16, requires_grad=True)

    def slopes(*arguments):
        return torch.autograd.grad(dense(*arguments).sum(), features, create_graph=True)[0]

    def penalty_gradient():
        penalty = slopes(features, layers, activations).square().sum()
        return torch.autograd.grad(penalty, [layer.weight for layer in layers])

    found = penalty_gradient()
    assert calls
    fused._kernel.run = None
    torch.testing.assert_close(found, penalty_gradient())


@needs_compiler
@pytest.mark.parametrize(
    ("sizes", "activation", "change"),
    [
        ((3, 60, 1), nn.Tanh(), None),
        ((3, 272, 1), nn.Tanh(), None),
        ((3, 64, 1), nn.ELU(), None),
        ((3, 1), None, None),
        ((3, *[16] * 9), nn.ReLU(), None),
        ((3, 64, 1), nn.Tanh(), "float64"),
        ((3, 64, 1), nn.Tanh(), "hook"),
        ((3, 64, 1), nn.Tanh(), "no bias"),
        ((3, 64, 1), nn.LayerNorm(64), None),
    ],
)
def test_other_stacks_are_left_to_torch(calls, sizes, activation, change):
    layers, activations = stack(sizes, activation)
    dtype = torch.float64 if change == "float64" else torch.float32
    features = torch.randn(200, 3, dtype=dtype)
    if change == "hook":
        layers[0].register_forward_hook(lambda layer, inputs, output: -output)
    if change == "no bias":
        layers[0].bias = None
    found = dense(features, layers.to(dtype), activations)
    assert not calls
    assert torch.equal(found, with_torch(features, layers, activations))


@needs_compiler
def test_features_of_the_wrong_size_never_reach_the_kernel(calls):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dense(torch.randn(200, 2), *stack((3, 64, 1), nn.Tanh()))
    assert not calls


@needs_compiler
def test_an_update_learns_the_same_with_the_kernel(calls):
    job = make_job("Pendulum-v1", "algorithm={epochs: 1, optimizer: adam}", "actor.envs=32")
    models = [make_model(job), make_model(job)]
    trajectories = play(job.spec, models[0].policy, 1).trajectories
    found = update(models[0], job, trajectories)
    assert len(calls) == 1 + 2 * job.algorithm.minibatches
    fused._kernel.run = None
    assert found == pytest.approx(update(models[1], job, trajectories), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_nothing_needs_a_compiler(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(fused, "_kernel", fused._Kernel())
    fused.allow_kernel(at_once=True)
    arguments = (torch.randn(200, 3), *stack((3, 64, 1), nn.Tanh()))
    assert torch.equal(dense(*arguments), with_torch(*arguments))


def test_compiling_waits_for_enough_work_and_holds_nothing_up(monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(fused, "_kernel", fused._Kernel())
    fused._kernel._compile = lambda: (began.set(), may_end.wait(30))
    assert not fused._kernel.is_ready_for(10**9)
    fused.allow_kernel(at_once=False)
    assert not fused._kernel.is_ready_for(1000)
    assert not began.is_set()
    assert not fused._kernel.is_ready_for(10**6)
    assert began.wait(30)
    may_end.set()
