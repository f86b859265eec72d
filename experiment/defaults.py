"""The agent's defaults for a task, made to agree with what the user did set."""

import math

from ..agents.config import AgentConfig, Schedule
from ..agents.spec import ActorConfig
from ..core.imports import is_import_path
from ..core.settings import Raw, group_of, merge, validate
from ..core.spaces import Spaces
from .config import table_defaults
from .job import LearnerConfig

_LEAST_GAMMA = 0.9


def with_defaults(raw: Raw, agent: type[AgentConfig], spaces: Spaces) -> Raw:
    is_first = raw.get("format") == 1
    # The later defaults take large steps, and were tuned only for runs that start from nothing.
    is_gentle = is_first or "start_from" in raw
    defaults = agent.first_defaults(spaces) if is_gentle else agent.defaults(spaces)
    defaults = merge(table_defaults(agent.table, raw), defaults)
    if spaces.policies:
        defaults = merge(defaults, _for_a_game(defaults, agent, spaces))
    if "vector" in raw["env"].observations.values():  # a table of bytes may run up to 255
        defaults = merge(defaults, {"network": {"normalize_observations": True}})
    if is_import_path(str(group_of(raw, "network").get("type"))):  # it has its own sizes
        defaults = merge(defaults, {"network": {"hidden": None}})
    if "type" in group_of(raw, "network"):  # the default width is that of the default type
        defaults = merge(defaults, {"network": {"width": 1}})
    if group_of(raw, "actor").get("inference") == "central":  # a GPU is what it is for
        defaults = merge(defaults, {"actor": {"device": "auto"}})
    if "learning_rate" in raw["algorithm"]:  # a rate that suits Adam may wreck Muon
        defaults = merge(defaults, {"algorithm": {"optimizer": "adam"}})
    if raw.get("steps", 1) is None:  # there is no end for a schedule to reach
        constants = {
            key: value.start
            for key, value in group_of(defaults, "algorithm").items()
            if isinstance(value, Schedule) and not value.steps
        }
        defaults = merge(defaults, {"algorithm": constants})
    merged = merge(defaults, raw)
    is_fixed = is_first and "fixed_lag" not in group_of(raw, "learner")
    if is_fixed or "batch_steps" in raw["algorithm"]:
        return merged
    return merge(merged, {"algorithm": {"batch_steps": _whole_batch(merged, agent)}})


def _for_a_game(defaults: Raw, agent: type[AgentConfig], spaces: Spaces) -> Raw:
    # Each agent fills a trajectory of its own, so a crowd needs fewer games for one batch.
    envs = group_of(defaults, "actor").get("envs", ActorConfig().envs)
    algorithm: Raw = {"correction": "decoupled"} if "correction" in agent.model_fields else {}
    if spaces.time_limit:  # values that look far past it rest on states that are never trained on
        gamma = group_of(defaults, "algorithm").get("gamma", agent.model_fields["gamma"].default)
        algorithm["gamma"] = min(gamma, max(_LEAST_GAMMA, round(1 - 1 / spaces.time_limit, 3)))
    return {"actor": {"envs": math.ceil(2 * envs / len(spaces.agents))}, "algorithm": algorithm}


def _whole_batch(settings: Raw, agent: type[AgentConfig]) -> int:
    """The default batch, rounded up so that minibatches, ranks and actors divide it."""
    actor = validate(ActorConfig, settings.get("actor", {}), "actor")
    learner = validate(LearnerConfig, settings.get("learner", {}), "learner")
    batch, minibatch = (
        settings["algorithm"].get(key, agent.model_fields[key].default)
        for key in ("batch_steps", "minibatch_steps")
    )
    if not isinstance(minibatch, int) or minibatch < 1:  # validation has the words for that
        return int(batch)
    from_actors = 1 if learner.fixed_lag is None else actor.steps_of_all
    unit = math.lcm(minibatch, actor.unroll * learner.count, from_actors)
    return int(-(-batch // unit) * unit)
