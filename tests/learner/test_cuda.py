"""The CUDA path, against the CPU's. All of these are skipped without a GPU."""

import json

import pytest
import safetensors.torch
import torch
from rollouts import as_batch, make_job, make_model, play, update

from headrace.learner.model import Snapshot
from headrace.nets.devices import choose_device
from headrace.runs.progress import Counters

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
SMALL = ("actor={envs: 2, unroll: 8}", "algorithm={batch_steps: 32, minibatch_steps: 32}")


def parameters_to_vector(model):
    return torch.cat([weight.detach().flatten() for weight in model.agent.parameters()])


def test_a_simulators_tensors_on_the_gpu_give_the_trajectories_of_numpy():
    def recorded(device):
        settings = (f"env.args.device={device}", "env.frame_stack=2", "actor={envs: 3, unroll: 8}")
        job = make_job("toy_simulators:Clocks-v0", *settings)
        assert (job.spec.actor.device == "cuda") == (device == "cuda")
        policy = make_model(job, CUDA).policy
        return play(job.spec, policy, 2, keeps_tensors=True).trajectories

    for ours, theirs in zip(recorded("cuda"), recorded("null"), strict=True):
        for name in ("observation", "final_observation", "terminated", "truncated"):
            assert ours[name].tolist() == theirs[name].tolist()


def noise(*settings):
    job = make_job("toy_envs:Noise-v0", *SMALL, "algorithm.epochs=1", *settings)
    trajectories = play(job.spec, make_model(job).policy, 2).trajectories
    for trajectory in trajectories:
        trajectory["reward"] = trajectory["action"].astype("float32")
    return job, trajectories


@pytest.mark.parametrize(
    "settings",
    [
        ["network=mlp"],
        ["network=impala", "env.frame_stack=2"],
        ["network.memory=lstm", "algorithm=impala"],
        ["network.memory=gru"],
        ["network=impala", "learner.compile=true"],
    ],
)
@pytest.mark.timeout(300)
def test_the_gradient_in_bf16_follows_the_cpus_in_fp32(settings):
    job, trajectories = noise(*settings, "network.precision=fp32", "learner.compile=false")
    rounded = make_job(
        "toy_envs:Noise-v0", *SMALL, "algorithm.epochs=1", *settings, "network.precision=bf16"
    )
    models = make_model(job), make_model(rounded, CUDA)
    for model in models:
        update(model, job, trajectories)
    exact, found = (model.optimizations["main"].gradient.cpu() for model in models)
    assert torch.cosine_similarity(exact, found, dim=0) > 0.95


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_the_host_waits_for_the_gpu_no_more_in_a_long_update_than_in_a_short_one(algorithm):
    waits = []
    for epochs in (1, 4):
        job, trajectories = noise(f"algorithm={{type: {algorithm}, epochs: {epochs}}}")
        model, batch = make_model(job, CUDA), as_batch(job.spec, trajectories, CUDA)
        update(model, job, trajectories)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                model.update(batch, [len(batch)], Counters())
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(len(caught))
    assert waits[0] == waits[1] <= 3


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", ["algorithm.max_kl=0.01"]),
        ("CartPole-v1", ["algorithm=impala", "network.memory=lstm"]),
        ("CartPole-v1", ["algorithm=dqn"]),
        ("Pendulum-v1", ["algorithm=sac", "algorithm.policy_delay=1"]),
        ("toy_envs:Noise-v0", ["network=impoola", "network.precision=fp32"]),
    ],
)
def test_steps_from_a_graph_move_the_weights_as_others_do(env, settings):
    sizes = (*SMALL, "algorithm.minibatch_steps=8", "env.args.max_episode_steps=5")
    jobs = [make_job(env, *settings, *sizes, f"learner.cuda_graph={on}") for on in (False, True)]
    trajectories = play(jobs[0].spec, make_model(jobs[0]).policy, 2).trajectories
    moves = []
    for job in jobs:
        model = make_model(job, CUDA)
        before = parameters_to_vector(model)
        for count in range(3):
            update(model, job, trajectories, Counters(updates=count))
        moves.append(parameters_to_vector(model) - before)
    assert torch.cosine_similarity(*moves, dim=0) > 0.99


def test_a_snapshot_holds_the_values_of_its_moment():
    tensor = torch.zeros(50_000_000, device=CUDA)
    snapshot = Snapshot({"tensor": tensor.add_(1)})
    tensor.add_(1)
    assert safetensors.torch.load(snapshot.to_bytes())["tensor"].eq(1).all()


def test_a_run_with_actor_and_learner_on_the_gpu_resumes_on_the_cpu(headrace, tmp_path):
    on = ("--set=learner.device=cuda", "--set=actor.device=cuda", "--set=target_return=150")
    first = headrace("train", "cartpole", "--out", "run", *on)
    assert first.wait(100) == 0, first.output
    off = ("--set=learner.device=cpu", "--set=actor.device=cpu", "--set=target_return=200")
    assert headrace("train", "--resume", "--out", "run", *off).wait() == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["mean_return"] >= 200


def test_fp32_convolutions_keep_all_their_bits():
    layer, images = torch.nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)
    expected, device = layer(images), choose_device("cuda", "device")
    torch.testing.assert_close(
        layer.to(device)(images.to(device)).cpu(), expected, atol=2e-5, rtol=0
    )
