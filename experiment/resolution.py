"""Resolves the user's settings into a whole experiment, with defaults that suit its task."""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Self

from ..agents.config import DATASET, QUEUE, AgentConfig, BaseConfig
from ..agents.registry import BUILT_IN, DEFAULT_AGENTS, built_in_config, nearest_built_in
from ..agents.spec import ActorConfig, HindsightConfig, RunSpec, SelfPlayConfig, Sides
from ..core.credentials import check_revealed
from ..core.errors import ConfigError, suggest
from ..core.imports import require_training, require_video
from ..core.settings import NonNegativeInt, Raw, Settings, group_of, merge, validate
from ..core.spaces import NO_ENV, EnvConfig, Group, Spaces
from ..envs.layout import grids_of, guess, has_unbounded_actions, interpret
from ..envs.names import GAMES, assign_agents, is_game, name_for, patterns_for
from ..nets.config import CNNS
from ..offline.config import DatasetConfig
from ..offline.dataset import open_dataset
from ..offline.demonstrations import open_demonstrations
from ..runs.checkpoints import readable_states
from ..runs.folder import CONFIG
from ..runs.migrations import upgrade_settings
from .checks import base_for, check_sizes
from .config import Experiment, Policies, config_class, experiment_class, read_loosely
from .defaults import with_defaults
from .sources import read_source

log = logging.getLogger(__name__)

Inspect = Callable[[EnvConfig, int | None, int], Spaces]
"""It takes an environment's settings, the copies to ask of a batched simulator, and a seed."""
SpacesOf = Callable[[EnvConfig], Spaces]

_MAX_POLICIES = 64
_ACTION_LIMIT = 5.0


def _in_this_process(config: EnvConfig, copies: int | None, seed: int) -> Spaces:
    from ..envs.factory import find_spaces

    return find_spaces(config, copies, seed)


def resolve(
    raw: Raw, resumed: Path | None = None, inspect: Inspect = _in_this_process
) -> tuple[Experiment, Spaces]:
    """Returns the validated experiment, and the spaces of its environment.

    Args:
        raw: the settings as the user wrote them.
        resumed: the folder of a run that is being resumed.
        inspect: builds an environment and returns its spaces, as an `Inspector` does.
    """
    if not raw.keys() & {"env", "dataset"}:
        read_loosely(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    require_training()
    check_revealed(raw)
    stored_settings: Raw = {}
    if resumed:
        with contextlib.suppress(ConfigError):
            stored_settings = read_source(str(resumed / CONFIG))
    start_spec = _newest_spec(raw.get("start_from"))
    raw = merge(_inherited(start_spec, stored_settings), raw) if start_spec else raw
    if "dataset" in raw and is_game(str(group_of(raw, "env").get("id"))):
        raise ConfigError("A dataset holds one agent's episodes, not a game's. Change env.id.")
    stored_spec = _newest_spec(resumed) or start_spec
    if stored_spec and (resumed or stored_spec.env.wrappers):  # its policy must see what it saw
        raw = merge({"env": {"manage_wrappers": stored_spec.env.manage_wrappers}}, raw)
    copies = _CopySettings.of(raw, stored_settings)

    def spaces_of(env: EnvConfig) -> Spaces:
        return inspect(env, copies.in_a_process(env), copies.seed)

    if "dataset" in raw:
        env, spaces = _with_dataset(raw, spaces_of)
    else:
        env = validate(EnvConfig, raw["env"], "env")
        spaces = spaces_of(env)
        raw = copies.settle(raw, env, spaces)
    env = _completed(env, spaces, raw, stored_spec)
    spaces = interpret(spaces, env)
    if spaces.policies:
        if resumed and stored_spec:  # a later release may judge the game's nature otherwise
            stored_sides = {"sides": stored_spec.self_play.sides} if stored_spec.self_play else {}
            raw = merge({"self_play": {"enabled": bool(stored_sides), **stored_sides}}, raw)
        raw, spaces = _arrange_game(raw, spaces)
    if start_spec and not resumed:
        raw = _with_base(raw, start_spec, spaces)
    raw = _with_hindsight(raw, spaces, stored_spec if resumed else None)
    experiment = _with_defaults(
        _with_normalizers(raw, spaces) | {"env": env}, spaces, stored_settings, start_spec
    )
    _check_suits(experiment, spaces)
    if experiment.demonstrations and experiment.demonstrations.path:
        open_demonstrations(experiment.demonstrations, spaces)
    for stage, later in enumerate(experiment.stage_envs()[1:], start=1):
        try:
            if found := spaces_of(later).difference(spaces, "there", "in stage 0"):
                raise ConfigError(f"Its args change the spaces, which stages must share: {found}.")
        except ConfigError as error:
            raise ConfigError(f"In stage {stage} of the curriculum: {error}") from None
    _check_evaluation(experiment, spaces, spaces_of)
    for logger in experiment.loggers:
        logger.find_class()
    check_sizes(experiment, experiment.spec(spaces))
    return experiment, spaces


def _check_evaluation(experiment: Experiment, spaces: Spaces, spaces_of: SpacesOf) -> None:
    """Checks the evaluation's settings now, since a failed evaluation does not stop a run."""
    config = experiment.eval
    if not config.every_steps:
        return
    if experiment.env.id == NO_ENV:
        raise ConfigError("eval.every_steps needs an environment to play in. Set env.id.")
    env = experiment.env.model_copy(update={"args": merge(experiment.env.args, config.env_args)})
    if config.video:
        require_video()
    if config.held_out:
        from ..envs.procgen import held_out

        held_out([*experiment.stage_envs(), env])
    try:
        changed = spaces_of(env) if config.env_args else spaces
        if found := changed.difference(spaces, "there", "in training"):
            raise ConfigError(f"They change the spaces: {found}.")
    except ConfigError as error:
        raise ConfigError(f"With eval.env_args: {error}") from None


class _CopySettings(Settings):
    """These settings decide how many copies a batched simulator is asked for, and its seed."""

    actor: ActorConfig = ActorConfig()
    seed: NonNegativeInt = 0

    @classmethod
    def of(cls, raw: Raw, stored: Raw) -> Self:
        stored_count = {k: v for k, v in group_of(stored, "actor").items() if k == "envs"}
        given = {key: raw[key] for key in cls.model_fields if key in raw}
        return validate(cls, merge({"actor": stored_count}, given))

    def in_a_process(self, env: EnvConfig) -> int | None:
        """Returns the number of copies for each simulator, or None if that is left to it."""
        if "envs" not in self.actor.model_fields_set:
            return None
        return math.ceil(self.actor.envs / max(1, self.actor.processes(env)))

    def settle(self, raw: Raw, env: EnvConfig, spaces: Spaces) -> Raw:
        """Returns the settings with the copies and the device that a batched simulator has."""
        if not (built := spaces.batched_copies):
            return raw
        total = built * max(1, self.actor.processes(env))
        if self.in_a_process(env) not in (None, built):
            raise ConfigError(
                f"{env.id} builds {built} copies, whatever it is asked for. Set actor.envs to "
                f"{total}, or leave it out."
            )
        actor: Raw = {"envs": total if self.in_a_process(env) is None else self.actor.envs}
        return merge({"actor": actor | ({"device": "cuda"} if spaces.is_on_gpu else {})}, raw)


def _completed(env: EnvConfig, spaces: Spaces, raw: Raw, stored: RunSpec | None) -> EnvConfig:
    """Returns the `env` settings with all that follows from the spaces written out."""
    # A stored policy goes on reading observations as it was trained to.
    network_type = group_of(raw, "network").get("type")
    guessed = stored.env.observations if stored else guess(spaces, network_type)
    guessed = {name: meaning for name, meaning in guessed.items() if name in grids_of(spaces)}
    changes: Raw = {"observations": guessed | env.observations}
    if spaces.policies and not is_game(env.id):  # a function from Python has returned a game
        changes["id"] = f"{GAMES}:{env.id}"
    if has_unbounded_actions(spaces):
        agent, _ = _choose_agent(group_of(raw, "algorithm"), "dataset" in raw)
        limit = stored.env.action_limit if stored else None
        changes["action_limit"] = limit or (_ACTION_LIMIT if agent.plan.is_replayed else None)
        if changes["action_limit"]:
            log.info(
                "Unbounded actions are limited to \N{PLUS-MINUS SIGN}%g (env.action_limit).",
                changes["action_limit"],
            )
    return env.model_copy(update=changes)


def _with_hindsight(raw: Raw, spaces: Spaces, resumed: RunSpec | None) -> Raw:
    """Returns the settings with `hindsight.enabled` decided."""
    config = validate(HindsightConfig, raw.get("hindsight", {}), "hindsight")
    is_replayed = _choose_agent(group_of(raw, "algorithm"), "dataset" in raw)[0].plan.is_replayed
    if (is_on := config.enabled) is None and resumed:
        is_on = bool(resumed.hindsight)
    elif is_on is None:
        is_on = is_replayed and spaces.has_goals
        if is_on and spaces.goal_problem:
            is_on = False
            log.warning(
                "Warning: hindsight replay is off, because %s. To relabel steps with the rewards "
                "of compute_reward all the same, set hindsight to true.",
                spaces.goal_problem,
            )
    if is_on and not is_replayed:
        raise ConfigError(
            "Hindsight replay needs a replay buffer. Set algorithm.type to sac or dqn, or set "
            "hindsight to false."
        )
    if is_on and not spaces.has_goals:
        raise ConfigError(
            "Hindsight replay needs a Gymnasium environment with a method compute_reward, whose "
            "observation is a Dict with the keys achieved_goal and desired_goal, of equal spaces. "
            "Add those, or set hindsight to false."
        )
    return raw | {"hindsight": config.model_copy(update={"enabled": is_on})}


def _with_normalizers(raw: Raw, spaces: Spaces) -> Raw:
    """Turns the run's own normalisers on, where they take the place of Gymnasium's."""
    for kind in spaces.normalized:
        if kind == "rewards" and "dataset" in raw:  # cloning uses none
            continue
        group = "network" if kind == "observations" else "algorithm"
        key = f"normalize_{kind}"
        if group_of(raw, group).get(key) is False:
            raise ConfigError(
                f"{group}.{key} takes the place of the environment's wrapper that normalises "
                f"{kind}, so it cannot be false. Remove that wrapper, or the setting."
            )
        raw = merge({group: {key: True}}, raw)
    return raw


def _with_dataset(raw: Raw, spaces_of: SpacesOf) -> tuple[EnvConfig, Spaces]:
    """Returns the environment and the spaces of a run on a dataset.

    Cloning needs no environment. But with one, the result can be evaluated and trained further.
    """
    dataset = open_dataset(validate(DatasetConfig, raw["dataset"], "dataset"))
    given = group_of(raw, "env")
    env = validate(EnvConfig, merge({"env": {"id": NO_ENV}}, raw)["env"], "env")

    def fitted(env: EnvConfig) -> tuple[EnvConfig, Spaces]:
        spaces = spaces_of(env)
        dataset.check(spaces)
        return env, spaces

    recorded = dataset.env
    if env.id != NO_ENV:
        # `MODULE:ID` only says where the recorded environment is registered.
        if recorded and env.id.endswith(f":{recorded.id}"):
            env = validate(EnvConfig, recorded.model_dump() | given, "env")
        return fitted(env)
    why_not = dataset.why_no_env
    if recorded and "id" not in given:
        try:
            return fitted(validate(EnvConfig, merge(recorded.model_dump(), given), "env"))
        except ConfigError as error:
            why_not = f"{error} If a package registers it, write PACKAGE:{recorded.id}."
    if why_not and "id" not in given:
        log.warning(
            "Warning: going on without the dataset's environment, so the run cannot be evaluated "
            "unless you set env.id. %s",
            why_not,
        )
    return env, dataset.spaces(env.action_masks)


def _newest_spec(folder: object) -> RunSpec | None:
    """Returns the last checkpoint's spec, or None. A resume must work if `start_from` is gone."""
    states = readable_states(Path(folder)) if isinstance(folder, str | Path) else {}
    return states[max(states)].spec if states else None


def _inherited(spec: RunSpec, stored: Raw) -> Raw:
    """Returns what a run takes from the one that it starts from. On a resume it has a network."""
    network = group_of(stored, "network") or spec.network.shaping()
    return {"network": network, "env": {"frame_stack": spec.env.frame_stack}}


def _with_base(raw: Raw, start: RunSpec, spaces: Spaces) -> Raw:
    """Fills in `algorithm.base`, for an agent that can correct a policy of another kind."""
    agent, algorithm = _choose_agent(group_of(raw, "algorithm"), "dataset" in raw)
    field = agent.model_fields.get("base")
    if not (field and field.annotation == BaseConfig | None and group_of(raw, "network")):
        return raw
    base = base_for(start, algorithm["type"], spaces)
    network = raw["network"]
    if base != start.agent.get("base"):  # sizes that were left open follow the new agent's defaults
        network = {key: value for key, value in network.items() if value is not None}
    return raw | {"algorithm": algorithm | {"base": base}, "network": network}


def _with_defaults(raw: Raw, spaces: Spaces, stored: Raw, start: RunSpec | None) -> Experiment:
    if not isinstance(written := raw.get("algorithm", {}), dict):
        validate(Experiment, raw)  # raises the usual message
    agent, algorithm = _choose_agent(written, "dataset" in raw)
    raw = upgrade_settings(raw | {"algorithm": algorithm}, agent.model_fields)
    _check_keys_apply(raw["algorithm"], agent)
    stored = upgrade_settings(stored, agent.model_fields)
    settings = with_defaults(raw, agent, spaces, stored, start)
    return validate(experiment_class(agent), settings)


def _choose_agent(written: Raw, has_dataset: bool) -> tuple[type[AgentConfig], Raw]:
    """Returns the agent's settings class, and the `algorithm` group with its type filled in."""
    nearest = nearest_built_in(written, has_dataset)
    algorithm = {"type": DEFAULT_AGENTS[DATASET if has_dataset else QUEUE]} | written
    agent = config_class(algorithm["type"])
    if algorithm["type"] in BUILT_IN:
        if algorithm.get("like"):
            raise ConfigError(
                "Bad settings in 'algorithm': like is for your own agent: set type to its import "
                "path."
            )
    elif not algorithm.get("like"):
        # `like` tells the server and the feeders the kind of data: they never import the agent.
        bases = (name for name in BUILT_IN if built_in_config(name) in agent.__mro__)
        like = next((name for name in bases if built_in_config(name).plan == agent.plan), None)
        algorithm["like"] = like or DEFAULT_AGENTS[agent.plan]
    elif nearest.plan != agent.plan:
        suitable = [name for name in BUILT_IN if built_in_config(name).plan == agent.plan]
        raise ConfigError(
            f"{algorithm['type']} learns from a {agent.plan.name}. Remove algorithm.like, or set "
            f"it to {' or '.join(suitable)}."
        )
    return agent, algorithm


def _check_keys_apply(algorithm: Raw, agent: type[AgentConfig]) -> None:
    built_in_keys = {key for name in BUILT_IN for key in built_in_config(name).model_fields}
    for key in sorted(built_in_keys & algorithm.keys() - agent.model_fields.keys()):
        raise ConfigError(
            f"Bad settings in 'algorithm': {key} does not apply to {algorithm['type']}."
        )


class _GameSettings(Settings):
    policies: Policies = {}
    self_play: SelfPlayConfig = SelfPlayConfig()


def _arrange_game(raw: Raw, spaces: Spaces) -> tuple[Raw, Spaces]:
    """Groups the agents and decides on self-play. The returned settings state both explicitly."""
    given = validate(_GameSettings, {k: raw[k] for k in _GameSettings.model_fields if k in raw})
    groups = _group_agents(given.policies, spaces)
    if len(groups) > _MAX_POLICIES:
        raise ConfigError(
            f"The game needs {len(groups)} policies, and a run has {_MAX_POLICIES} at most. "
            "Give more agents equal spaces, or change `policies`."
        )
    config = given.self_play
    if (is_on := config.enabled) is None:
        is_on = spaces.nature == "competitive" or config != SelfPlayConfig()
        if spaces.nature == "unknown" and len(spaces.agents) > 1 and not is_on:
            log.warning(
                "Warning: random play earned no reward, so it is not known whether the agents are "
                "rivals. They will learn together. If they are rivals, set self_play to true."
            )
    if is_on and "sides" not in config.model_fields_set:
        config = config.model_copy(update={"sides": _sides_of(spaces, groups)})
    spaces = spaces.model_copy(update={"policies": groups, "is_competitive": is_on})
    if is_on:
        Sides(spaces, config)
    settings = {
        "policies": patterns_for(spaces),
        "self_play": config.model_copy(update={"enabled": is_on}),
    }
    return raw | settings, spaces


def _sides_of(spaces: Spaces, groups: dict[str, Group]) -> tuple[tuple[str, ...], ...]:
    """Returns the teams that random play has shown, unless they are the default sides."""
    default = Sides(spaces.model_copy(update={"policies": groups}), None)
    is_default = len(spaces.teams) == default.count and all(
        len({default.of_agent[agent] for agent in team}) == 1 for team in spaces.teams
    )
    return () if is_default else spaces.teams


def _group_agents(policies: Policies, spaces: Spaces) -> dict[str, Group]:
    policy_of = assign_agents(policies, spaces.agents, "policies")
    spaces_of = {
        agent: group.spaces for group in spaces.policies.values() for agent in group.agents
    }
    members = {name: [a for a in spaces.agents if policy_of.get(a) == name] for name in policies}
    for group in spaces.policies.values():
        if unassigned := [agent for agent in group.agents if agent not in policy_of]:
            members[name_for(unassigned, members)] = unassigned
    for name, (first, *others) in members.items():
        for other in others:
            if found := spaces_of[first].difference(
                spaces_of[other], f"for {first}", f"for {other}"
            ):
                raise ConfigError(f"policies.{name}: its agents need equal spaces, but {found}.")
    return {
        name: Group(agents=tuple(each), spaces=spaces_of[each[0]]) for name, each in members.items()
    }


def _check_suits(experiment: Experiment, spaces: Spaces) -> None:
    if experiment.network.type in CNNS and not spaces.has_planes:
        raise ConfigError(
            f"{experiment.title} has no images for a CNN. Set network.type to mlp, or name one in "
            "env.observations."
        )
    for own in spaces.each:
        experiment.algorithm.check(own, experiment.network)
        if experiment.env.global_state and not experiment.algorithm.has_own_critic:
            raise ConfigError(
                f"{experiment.algorithm.type} has no critic apart from its policy. Remove "
                "env.global_state, or use ppo or sac."
            )
        if experiment.network.critic_only:
            _check_critic_only(experiment, own)


def _check_critic_only(experiment: Experiment, spaces: Spaces) -> None:
    network = experiment.network
    if not experiment.algorithm.allows_critic_only():
        raise ConfigError(
            f"{experiment.algorithm.type} has no critic apart from its policy. Remove "
            "network.critic_only, or use ppo or sac."
        )
    parts = {name for name, part in spaces.observations.items() if part.kind != "mask"}
    for key in network.critic_only:
        if not any(f"{name}.".startswith(f"observation.{key}.") for name in parts):
            keys = sorted(name.removeprefix("observation.") for name in parts - {"observation"})
            hint = suggest(key, keys) if keys else "It is not a Dict."
            raise ConfigError(f"network.critic_only: the observation has no key {key!r}. {hint}")
    if parts <= network.critic_parts(spaces):
        raise ConfigError("network.critic_only leaves the policy nothing to see. Take a key out.")
