import pytest
import torch
from gymnasium import register, spaces
from rollouts import CPU, as_batch, make_job, make_model, play, predict_all, scramble
from toy_envs import Spaced

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError
from headrace.experiment.resolution import resolve
from headrace.runs.progress import Counters

SMALL = ("actor={envs: 2, unroll: 8}", "algorithm={batch_steps: 16, minibatch_steps: 16}")


def job_with(kind, *settings):
    hidden = "network.critic_only=[secret]"
    return make_job("toy_envs:Spaced-v0", f"env.args.kind={kind}", hidden, *settings)


def with_another_secret(trajectories):
    return [t | {"observation.secret": 1 - t["observation.secret"]} for t in trajectories]


@pytest.mark.parametrize(
    "setting", ["algorithm=ppo", "algorithm=ppg", "algorithm=impala", "network.memory=gru"]
)
def test_the_value_sees_a_secret_and_the_policy_does_not(setting):
    job = job_with("everything", setting, *SMALL)
    scramble((model := make_model(job)).policy, seed=0, deviation=0.1)
    played = play(job.spec, model.policy, 1).trajectories
    one, other = (
        predict_all(model, as_batch(job.spec, each))
        for each in (played, with_another_secret(played))
    )
    assert torch.equal(one.log_probs, other.log_probs)
    assert (one.values != other.values).all()
    assert model.update(as_batch(job.spec, played), [2], Counters())["optimizer_steps"]


def test_only_the_critics_of_sac_see_a_secret():
    job = job_with("steering", "algorithm=sac", *SMALL, "algorithm.policy_delay=1")
    played = play(job.spec, make_model(job).policy, 1).trajectories
    one, other = (
        make_model(job).update(as_batch(job.spec, each), [2], Counters())
        for each in (played, with_another_secret(played))
    )
    assert one["entropy"] == other["entropy"]
    assert one["action_value"] != other["action_value"]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("network.critic_only=[secrte]", "no key 'secrte'. Did you mean"),
        ("network.critic_only=[secret, state, action]", "nothing to see"),
    ],
)
def test_what_could_not_be_kept_from_the_policy_is_refused(setting, complaint):
    with pytest.raises(ConfigError, match=complaint):
        job_with("choosing", setting)


class IsaacKeys(Spaced):
    def __init__(self, keys=("policy", "critic"), kind="steering"):
        super().__init__(kind)
        self.observation_space = spaces.Dict({key: spaces.Box(0, 1, (2,)) for key in keys})


register("IsaacKeys-v0", IsaacKeys, max_episode_steps=5)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("algorithm=ppo", ("critic",)),
        ("algorithm=sac", ("critic",)),
        ("network.critic_only=[]", ()),
        ("env.args.keys=[state, critic]", ()),
    ],
)
def test_isaac_labs_critic_key_is_kept_from_the_policy_by_default(setting, expected):
    assert make_job("IsaacKeys-v0", setting).spec.network.critic_only == expected


def test_a_stored_run_whose_policy_saw_that_key_goes_on_seeing_it(tmp_path):
    (tmp_path / "config.yaml").write_text("env: IsaacKeys-v0")
    assert resolve({"env": {"id": "IsaacKeys-v0"}}, tmp_path)[0].network.critic_only == ()


def test_dqn_neither_reads_nor_needs_the_critics_key():
    spec = make_job("IsaacKeys-v0", "env.args.kind=choosing", "algorithm=dqn").spec
    policy = make_policy(spec, CPU)
    decision = policy.act({"observation.policy": torch.rand(3, 2)}, None, greedy=True)
    assert decision.extras["value"].shape == (3,)
