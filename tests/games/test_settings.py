"""How a game's agents are grouped, when it is self-play, and what is refused."""

import pytest
from rollouts import make_job

from headrace.core.errors import ConfigError
from headrace.experiment.config import replay_config
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather

SKIRMISH = "pettingzoo:toy_games"
NIM = "pettingzoo:toy_games:Nim"


def groups(job):
    return {name: list(group.agents) for name, group in job.spec.spaces.policies.items()}


def test_agents_with_equal_spaces_share_a_policy_unless_they_are_given_their_own():
    job = make_job(SKIRMISH)
    assert groups(job) == {"scout": ["scout_0", "scout_1"], "medic": ["medic"]}
    assert [own.spaces.mask_source for own in job.spec.policies.values()] == ["info", None]
    assert groups(make_job(SKIRMISH, "policies.scout=s*_1")) == {
        "scout": ["scout_1"],
        "scout-2": ["scout_0"],
        "medic": ["medic"],
    }


def test_the_stored_settings_give_the_same_run_and_tell_the_server_its_tables(tmp_path):
    experiment, spaces = resolve(gather(None, {"env.id": SKIRMISH}, ["replay.max_bytes=10MB"]))
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    stored = gather(str(tmp_path / "config.yaml"), {}, [])
    assert resolve(stored) == (experiment, spaces)
    tables = replay_config(stored).all_tables
    assert {name: table.max_bytes for name, table in tables.items()} == {
        "policy-scout": 5e6,
        "policy-medic": 5e6,
    }


@pytest.mark.parametrize(
    ("env_id", "settings", "is_on"),
    [
        (NIM, [], True),
        (NIM, ["self_play=false"], False),
        ("pettingzoo:pettingzoo.classic.rps_v2", [], True),
        (SKIRMISH, [], False),
        (SKIRMISH, ["self_play.pool_size=3"], True),
    ],
)
def test_a_zero_sum_game_is_self_play_unless_told_otherwise(env_id, settings, is_on):
    assert bool(make_job(env_id, *settings).spec.self_play) == is_on


def test_the_discount_stays_within_a_time_limit():
    assert make_job("pettingzoo:mpe2.simple_spread_v4").algorithm.gamma == 0.96
    assert make_job(NIM).algorithm.gamma > 0.98


@pytest.mark.parametrize(
    ("env_id", "setting", "complaint"),
    [
        (SKIRMISH, "policies.all=['*']", "policies.all: its agents need equal spaces"),
        (SKIRMISH, "policies.a=[scuot_0]", "no agent like 'scuot_0'. Did you mean"),
        (SKIRMISH, "policies={a: scout_*, b: scout_1}", "'scout_1' is in a, and in b"),
        (SKIRMISH, "policies={../a: medic}", "policies"),
        (SKIRMISH, "self_play.sides=[[scout_0], [medic]]", "'scout_1' is on no side"),
        (SKIRMISH, "self_play.sides=[['*']]", "only one side"),
        (SKIRMISH, "learner.fixed_lag=0", "remove learner.fixed_lag"),
        (SKIRMISH, "env.args.colour=red", "from env.id and env.args failed"),
        (SKIRMISH, "dataset=somewhere", "not a game's"),
        (NIM, "target_return=1", "use eval.target_return"),
        (NIM, "env.global_state=true", r"state\(\) of .* for env.global_state"),
        ("pettingzoo:toy_parts", "seed=1", "has no function `parallel_env` or `env`"),
        ("pettingzoo:toy_games:Nimm", "seed=1", "no ParallelEnv or AECEnv named 'Nimm'"),
        ("pettingzoo:no_such_game", "seed=1", "Cannot import 'no_such_game' for env.id"),
        ("CartPole-v1", "self_play=true", "for a game of several agents"),
    ],
)
def test_what_cannot_work_is_refused_with_the_setting_to_change(env_id, setting, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_job(env_id, setting)
