"""Settings with the names of Stable-Baselines3, RL Zoo and CleanRL."""

import re

import pytest
from rollouts import make_job

from headrace.agents.registry import BUILT_IN
from headrace.core.errors import ConfigError
from headrace.core.foreign_settings import TRANSLATIONS
from headrace.core.settings import setting_names
from headrace.experiment.config import config_class, experiment_class


@pytest.mark.parametrize("group", ["", "algorithm.", "actor.", "network.", "env.", "replay."])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("batch_size", r"Did you mean 'algorithm.minibatch_steps'\?"),
        ("n_steps", r"'algorithm.batch_steps'\? .* times the number of environments"),
        ("num-envs", "'actor.envs'"),
        ("vf_coef", r"'algorithm.value_weight'\? .* double Stable-Baselines3's"),
        ("learning_starts", r"'replay.min_size'\? .* divide the steps by actor.unroll"),
        ("total_timesteps", "'steps'"),
        ("use_sde", "Remove it"),
    ],
)
def test_the_counterpart_is_named_wherever_the_setting_is_written(group, name, said):
    with pytest.raises(ConfigError, match=f"Unknown setting '{group}{name}'.*{said}"):
        make_job("CartPole-v1", f"{group}{name}=64")


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("policy_kwargs={net_arch: [64]}", "net_arch is network.hidden"),
        ("actor.gamma=0.9", "'algorithm.gamma'"),
        ("epochs=3", "'algorithm.epochs'"),
        ("algorithm.learning_rate=lin_0.001", "'algorithm.learning_rate': .* write a schedule"),
        ("algorithm.clip=lin_0.2", "'algorithm.clip': .* write a schedule"),
    ],
)
def test_other_habits_get_advice(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_job("CartPole-v1", setting)


def test_the_advice_names_only_settings_that_exist():
    classes = (experiment_class(config_class(agent)) for agent in BUILT_IN)
    known = {name for each in classes for name in setting_names(each)}
    advised = {row.setting for row in TRANSLATIONS if row.setting}
    advised |= {name for row in TRANSLATIONS for name in re.findall(r"\w+\.\w*[a-z]\w*", row.note)}
    assert advised - known == set()
