"""Chooses an agent's defaults for a task, and adjusts them to the user's own settings."""

import math

from ..agents.config import AgentConfig, Schedule
from ..agents.spec import ActorConfig
from ..core.imports import is_import_path
from ..core.settings import Raw, group_of, merge, validate
from ..core.spaces import Spaces
from .config import table_defaults
from .job import LearnerConfig

_MIN_GAMMA = 0.9
_MAX_BATCHES_PER_UNROLL = 2
_MAX_MINIBATCHES = 32


def with_defaults(raw: Raw, agent: type[AgentConfig], spaces: Spaces, stored: Raw) -> Raw:
    """Returns the agent's defaults, overridden by the user's settings.

    `stored` holds the settings of a run that is being resumed. They take the place of the agent's
    defaults, so that a release with other defaults does not change a run halfway.
    """
    defaults = merge(table_defaults(agent.table, raw), agent.defaults(spaces))
    if spaces.policies:
        defaults = merge(defaults, _game_defaults(defaults, agent, spaces))
    if "vector" in raw["env"].observations.values():  # flattened bytes may be as large as 255
        defaults = merge(defaults, {"network": {"normalize_observations": True}})
    if is_import_path(str(group_of(raw, "network").get("type"))):  # it has its own sizes
        defaults = merge(defaults, {"network": {"hidden": None}})
    if "type" in group_of(raw, "network"):  # the default width is that of the default type
        defaults = merge(defaults, {"network": {"width": 1}})
    if group_of(raw, "actor").get("inference") == "central":  # its purpose is to use a GPU
        defaults = merge(defaults, {"actor": {"device": "auto"}})
    if group_of(stored, "algorithm").get("type") == raw["algorithm"]["type"]:
        defaults = merge(defaults, _stored_defaults(stored, raw))
    if raw.get("steps", 1) is None:
        defaults = merge(defaults, {"algorithm": _as_constants(group_of(defaults, "algorithm"))})
    merged = merge(defaults, raw)
    if "batch_steps" in raw["algorithm"]:
        return merged
    return merge(merged, {"algorithm": _batch_that_fits(merged, agent, spaces, raw["algorithm"])})


def _game_defaults(defaults: Raw, agent: type[AgentConfig], spaces: Spaces) -> Raw:
    # Each agent fills a trajectory of its own, so more agents need fewer games for one batch.
    envs = group_of(defaults, "actor").get("envs", ActorConfig().envs)
    algorithm = {}
    if spaces.time_limit:  # values that look far past the limit depend on untrained states
        gamma = group_of(defaults, "algorithm").get("gamma", agent.model_fields["gamma"].default)
        algorithm["gamma"] = min(gamma, max(_MIN_GAMMA, round(1 - 1 / spaces.time_limit, 3)))
    return {"actor": {"envs": math.ceil(2 * envs / len(spaces.agents))}, "algorithm": algorithm}


def _stored_defaults(stored: Raw, raw: Raw) -> Raw:
    """Returns the stored values that agents have defaults for, and that the user has not set."""
    actor = {k: v for k, v in group_of(stored, "actor").items() if k in ("envs", "unroll")}
    groups = {"actor": actor} | {name: group_of(stored, name) for name in ("network", "algorithm")}
    return {
        name: {key: value for key, value in group.items() if key not in group_of(raw, name)}
        for name, group in groups.items()
    }


def _as_constants(algorithm: Raw) -> Raw:
    """Returns the start of each schedule that needs a limit on steps in order to end."""
    written = {k: v.model_dump() if isinstance(v, Schedule) else v for k, v in algorithm.items()}
    schedules = {k: v for k, v in written.items() if isinstance(v, dict) and "start" in v}
    return {key: value["start"] for key, value in schedules.items() if not value.get("steps")}


def _batch_that_fits(settings: Raw, agent: type[AgentConfig], spaces: Spaces, user_set: Raw) -> Raw:
    """Returns the default batch, grown to suit the actors and to be divided evenly.

    An actor's environments all finish their trajectories at once. If those made many batches, the
    last would be trained on many updates late.
    """
    actor = validate(ActorConfig, settings.get("actor", {}), "actor")
    learner = validate(LearnerConfig, settings.get("learner", {}), "learner")
    batch, minibatch = (
        settings["algorithm"].get(key, agent.model_fields[key].default)
        for key in ("batch_steps", "minibatch_steps")
    )
    if not isinstance(minibatch, int) or minibatch < 1:  # validation will report it
        return {}
    if agent.plan.is_on_policy:
        rows = actor.envs * max(map(spaces.rows_in_a_copy, spaces.policy_names))
        if (needed := rows * actor.unroll // _MAX_BATCHES_PER_UNROLL) > batch:
            batch = needed
            if "minibatch_steps" not in user_set:
                minibatch *= math.ceil(batch / minibatch / _MAX_MINIBATCHES)
    from_actors = 1 if learner.fixed_lag is None else actor.steps_of_all
    unit = math.lcm(minibatch, actor.unroll * learner.count, from_actors)
    return {"batch_steps": math.ceil(batch / unit) * unit, "minibatch_steps": minibatch}
