"""From what the user wrote to a whole experiment, with the defaults that suit its problem."""

import logging
from pathlib import Path

from ..agents.registry import choose_config
from ..core.env_config import EnvConfig
from ..core.errors import ConfigError
from ..core.extras import require_training
from ..core.settings import Raw, group_of, merge
from ..core.spaces import Spaces
from ..core.validation import validate
from ..offline.config import DatasetConfig
from ..offline.dataset import Dataset
from ..runs.checkpoints import readable_states
from .config import NO_ENV, Experiment, experiment_class, read_loosely
from .tables import table_defaults

log = logging.getLogger(__name__)


def resolve(raw: Raw) -> tuple[Experiment, Spaces]:
    if not raw.keys() & {"env", "dataset"}:
        read_loosely(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    require_training()
    inherited = _inherited(raw)
    raw = merge(inherited, raw) if inherited else raw
    env, spaces = _with_dataset(raw) if "dataset" in raw else _named_env(raw["env"])
    experiment = _with_defaults(raw | {"env": env}, spaces)
    _check_suits(experiment, spaces)
    for stage, later in enumerate(experiment.stage_envs()[1:], start=1):
        try:
            if _named_env(later)[1] != spaces:
                raise ConfigError("Its args change the spaces, which all stages must share.")
        except ConfigError as error:
            raise ConfigError(f"In stage {stage} of the curriculum: {error}") from None
    return experiment, spaces


def _named_env(raw: object) -> tuple[EnvConfig, Spaces]:
    from ..envs.registry import find_spaces

    env = validate(EnvConfig, raw, "env")
    return env, find_spaces(env)


def _with_dataset(raw: Raw) -> tuple[EnvConfig, Spaces]:
    """Works out the spaces of a run on a dataset.

    Cloning needs no environment. But with one, the result can be evaluated and trained on.
    """
    dataset = Dataset(validate(DatasetConfig, raw["dataset"], "dataset").path)
    env = validate(EnvConfig, merge({"env": {"id": NO_ENV}}, raw)["env"], "env")
    if env.id != NO_ENV:
        dataset.check(spaces := _named_env(env)[1])
        return env, spaces
    if dataset.env and "id" not in (given := group_of(raw, "env")):
        try:
            return _with_dataset(raw | {"env": merge(dataset.env.model_dump(), given)})
        except ConfigError as error:
            log.info("Going on without the dataset's environment, %s: %s", dataset.env.id, error)
    return env, dataset.spaces(env.action_masks)


def _inherited(raw: Raw) -> Raw:
    """The settings that a run takes from the one it starts from.

    A resumed run must not need the one that it started from, so that may be gone.
    """
    folder = raw.get("start_from")
    if not (isinstance(folder, str) and (states := readable_states(Path(folder)))):
        return {}
    spec = states[max(states)].spec
    network = spec.network.model_dump(mode="json", exclude={"precision"})
    return {"network": network, "env": {"frame_stack": spec.env.frame_stack}}


def _with_defaults(raw: Raw, spaces: Spaces) -> Experiment:
    if not isinstance(written := raw.get("algorithm", {}), dict):
        validate(Experiment, raw)  # it has the words for that
    agent, algorithm = choose_config(written, "dataset" in raw)
    defaults = merge(table_defaults(agent.table, raw), agent.defaults(spaces))
    return validate(experiment_class(agent), merge(defaults, raw | {"algorithm": algorithm}))


def _check_suits(experiment: Experiment, spaces: Spaces) -> None:
    if experiment.network.type in ("nature", "impala") and not spaces.images:
        raise ConfigError(
            f"{experiment.title} has no uint8 images for a CNN. Set network.type to mlp."
        )
    experiment.algorithm.check(spaces, experiment.network)
