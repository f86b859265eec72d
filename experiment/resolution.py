"""From what the user wrote to a whole experiment, with the defaults that suit its problem."""

import contextlib
import logging
from pathlib import Path

from ..agents.registry import choose_config
from ..agents.spec import RunSpec
from ..core.credentials import check_revealed
from ..core.errors import ConfigError, suggest
from ..core.imports import require_training, require_video
from ..core.settings import Raw, group_of, merge, validate
from ..core.spaces import EnvConfig, Spaces
from ..core.stopping import Stop
from ..envs.layout import grids_of, guess, interpret
from ..envs.names import is_game, user_modules
from ..envs.probe import find_spaces_apart
from ..nets.config import CNNS
from ..offline.coverage import DatasetConfig
from ..offline.dataset import Dataset
from ..runs.checkpoints import readable_states
from ..runs.folder import CONFIG
from .checks import check_sizes
from .config import NO_ENV, Experiment, experiment_class, read_loosely
from .defaults import with_defaults
from .games import arrange_game
from .sources import read_source

log = logging.getLogger(__name__)


def resolve(
    raw: Raw, resumed: Path | None = None, stop: Stop | None = None
) -> tuple[Experiment, Spaces]:
    """`resumed` is the folder of a run to go on with.

    With `stop`, an environment of the user's own is built in a subprocess, where it can harm
    nothing, and which a request to stop ends.
    """
    if not raw.keys() & {"env", "dataset"}:
        read_loosely(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    require_training()
    check_revealed(raw)
    if resumed:  # settings that are named anew must take the defaults that the run began with
        with contextlib.suppress(ConfigError, KeyError):
            raw = {"format": read_source(str(resumed / CONFIG))["format"]} | raw
    earlier = _newest_spec(raw.get("start_from"))
    raw = merge(_inherited(earlier), raw) if earlier else raw
    if "dataset" in raw and is_game(str(group_of(raw, "env").get("id"))):
        raise ConfigError("A dataset holds one agent's episodes, not a game's. Change env.id.")
    env, spaces = _with_dataset(raw, stop) if "dataset" in raw else _named_env(raw["env"], stop)
    # A stored policy goes on reading observations as it was trained to.
    stored = _newest_spec(resumed) or earlier
    named = group_of(raw, "network").get("type")
    guessed = stored.env.observations if stored else guess(spaces, named)
    guessed = {name: meaning for name, meaning in guessed.items() if name in grids_of(spaces)}
    env = env.model_copy(update={"observations": guessed | env.observations})
    spaces = interpret(spaces, env.observations)
    if spaces.policies:
        raw, spaces = arrange_game(raw, spaces)
    experiment = _with_defaults(raw | {"env": env}, spaces)
    _check_suits(experiment, spaces)
    for stage, later in enumerate(experiment.stage_envs()[1:], start=1):
        try:
            if found := _named_env(later, stop)[1].difference(spaces, "there", "in stage 0"):
                raise ConfigError(f"Its args change the spaces, which stages must share: {found}.")
        except ConfigError as error:
            raise ConfigError(f"In stage {stage} of the curriculum: {error}") from None
    _check_evaluation(experiment, spaces, stop)
    for logger in experiment.loggers:
        logger.find_class()
    check_sizes(experiment, experiment.spec(spaces))
    return experiment, spaces


def _check_evaluation(experiment: Experiment, spaces: Spaces, stop: Stop | None) -> None:
    """Now, since a failed evaluation does not stop a run."""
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
        changed = _named_env(env, stop)[1] if config.env_args else spaces
        if found := changed.difference(spaces, "there", "in training"):
            raise ConfigError(f"They change the spaces: {found}.")
    except ConfigError as error:
        raise ConfigError(f"With eval.env_args: {error}") from None


def _named_env(raw: object, stop: Stop | None) -> tuple[EnvConfig, Spaces]:
    env = validate(EnvConfig, raw, "env")
    if stop is not None and user_modules(env):
        return env, find_spaces_apart(env, stop)
    from ..envs.registry import find_spaces

    return env, find_spaces(env)


def _with_dataset(raw: Raw, stop: Stop | None) -> tuple[EnvConfig, Spaces]:
    """Works out the spaces of a run on a dataset.

    Cloning needs no environment. But with one, the result can be evaluated and trained on.
    """
    dataset = Dataset(validate(DatasetConfig, raw["dataset"], "dataset").path)
    env = validate(EnvConfig, merge({"env": {"id": NO_ENV}}, raw)["env"], "env")
    if env.id != NO_ENV:
        dataset.check(spaces := _named_env(env, stop)[1])
        return env, spaces
    if dataset.env and "id" not in (given := group_of(raw, "env")):
        try:
            return _with_dataset(raw | {"env": merge(dataset.env.model_dump(), given)}, stop)
        except ConfigError as error:
            log.info("Going on without the dataset's environment, %s: %s", dataset.env.id, error)
    return env, dataset.spaces(env.action_masks)


def _newest_spec(folder: object) -> RunSpec | None:
    """A resumed run must not need the one that it started from, so that may be gone."""
    states = readable_states(Path(folder)) if isinstance(folder, str | Path) else {}
    return states[max(states)].spec if states else None


def _inherited(spec: RunSpec) -> Raw:
    """The settings that a run takes from the one it starts from."""
    return {"network": spec.network.shaping(), "env": {"frame_stack": spec.env.frame_stack}}


def _with_defaults(raw: Raw, spaces: Spaces) -> Experiment:
    if not isinstance(written := raw.get("algorithm", {}), dict):
        validate(Experiment, raw)  # it has the words for that
    agent, algorithm = choose_config(written, "dataset" in raw)
    settings = with_defaults(raw | {"algorithm": algorithm}, agent, spaces)
    return validate(experiment_class(agent), settings)


def _check_suits(experiment: Experiment, spaces: Spaces) -> None:
    if experiment.network.type in CNNS and not spaces.has_planes:
        raise ConfigError(
            f"{experiment.title} has no images for a CNN. Set network.type to mlp, or name one in "
            "env.observations."
        )
    for own in spaces.each:
        experiment.algorithm.check(own, experiment.network)
        if experiment.network.critic_only:
            _check_critic_only(experiment, own)


def _check_critic_only(experiment: Experiment, spaces: Spaces) -> None:
    network = experiment.network
    if not experiment.algorithm.has_own_critic:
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
