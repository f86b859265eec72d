"""From what the user wrote to a whole experiment, with the defaults that suit its problem."""

import logging
from pathlib import Path

from ..core.env_config import EnvConfig
from ..core.errors import ConfigError
from ..core.extras import require_training
from ..core.spaces import Spaces
from ..core.validation import validate
from ..offline.config import DatasetConfig
from ..offline.dataset import Dataset
from ..runs.checkpoints import readable_states
from .config import NO_ENV, Experiment, replay_config
from .job import ONLY_FOR
from .sources import Raw, group_of, merge
from .tables import kind_of, table_defaults

log = logging.getLogger(__name__)

# The declared defaults suit PPO with vectors and discrete actions. These lie over them, in order.
_CONTINUOUS: Raw = {
    "network": {"normalize_observations": True},
    "algorithm": {"batch_steps": 2048, "epochs": 10, "learning_rate": 3e-4, "entropy_weight": 0},
}
_IMAGES: Raw = {
    "network": {"type": "nature"},
    "actor": {"envs": 32},
    "algorithm": {
        "batch_steps": 2048,
        "epochs": 2,
        "learning_rate": 5e-4,
        "gae_lambda": 0.9,
        "correction": "adaptive",
    },
}
_OFF_POLICY: Raw = {"batch_steps": 1024, "epochs": 1, "normalize_rewards": False}
_BY_KIND: dict[str, Raw] = {
    "impala": {"algorithm": {"batch_steps": 512, "epochs": 1}},
    "dqn": {"actor": {"unroll": 8}, "algorithm": _OFF_POLICY | {"max_gradient_norm": 10}},
    "bc": {
        "steps": None,
        "actor": {"unroll": 8},
        "algorithm": _OFF_POLICY | {"type": "bc", "batch_steps": 256},
    },
}


def resolve(raw: Raw) -> tuple[Experiment, Spaces]:
    if not raw.keys() & {"env", "dataset"}:
        replay_config(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    require_training()
    inherited = _inherited(raw)
    raw = merge(inherited, raw) if inherited else raw
    env, spaces = _with_dataset(raw) if "dataset" in raw else _named_env(raw["env"])
    experiment = validate(Experiment, merge(_defaults(spaces, raw), raw | {"env": env}))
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
    """Cloning needs no environment. But with one, the result can be evaluated and trained on."""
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
    """A resumed run must not need the one that it started from, so that may be gone."""
    folder = raw.get("start_from")
    if not (isinstance(folder, str) and (states := readable_states(Path(folder)))):
        return {}
    spec = states[max(states)].spec
    network = spec.network.model_dump(mode="json", exclude={"precision"})
    return {"network": network, "env": {"frame_stack": spec.env.frame_stack}}


def _defaults(spaces: Spaces, raw: Raw) -> Raw:
    kind, defaults = kind_of(raw), table_defaults(raw)
    for applies, values in (
        (any(head.kind == "continuous" for head in spaces.actions.values()), _CONTINUOUS),
        (bool(spaces.images), _IMAGES),
        (kind in _BY_KIND, _BY_KIND.get(kind, {})),
    ):
        defaults = merge(defaults, values) if applies else defaults
    algorithm = defaults.get("algorithm", {})
    apt = {key: value for key, value in algorithm.items() if kind in ONLY_FOR.get(key, (kind,))}
    if "dataset" in raw and ":" in str(group_of(raw, "algorithm").get("type")):
        apt["like"] = kind
    return defaults | {"algorithm": apt}


def _check_suits(experiment: Experiment, spaces: Spaces) -> None:
    name = experiment.title
    if experiment.network.type in ("nature", "impala") and not spaces.images:
        raise ConfigError(f"{name} has no uint8 images for a CNN. Set network.type to mlp.")
    for head, found in spaces.actions.items():
        if experiment.algorithm.kind == "dqn" and found.kind != "choice":
            raise ConfigError(
                f"DQN needs Discrete or MultiDiscrete actions, and {head!r} of {name} is neither. "
                "Set algorithm.type to ppo."
            )
