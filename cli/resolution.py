"""From what the user wrote to a whole experiment, with the defaults that suit the environment."""

from ..core.env_config import EnvConfig
from ..core.errors import ConfigError
from ..core.extras import require_training
from ..core.spaces import Spaces
from ..core.validation import validate
from .experiment import Experiment, replay_config
from .sources import Raw, merge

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
        "correction": "vtrace",
    },
}
_IMPALA: Raw = {"algorithm": {"batch_steps": 512, "epochs": 1}}


def resolve(raw: Raw) -> tuple[Experiment, Spaces]:
    if "env" not in raw:
        replay_config(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    env = validate(EnvConfig, raw["env"], "env")
    require_training()
    from ..envs.registry import find_spaces

    spaces = find_spaces(env)
    experiment = validate(Experiment, merge(_defaults(spaces, raw), raw))
    if experiment.network.type in ("nature", "impala") and not spaces.images:
        raise ConfigError(f"{env.id} has no uint8 images for a CNN. Set network.type to mlp.")
    for stage, later in enumerate(experiment.stage_envs()[1:], start=1):
        try:
            if find_spaces(later) != spaces:
                raise ConfigError("Its args change the spaces, which all stages must share.")
        except ConfigError as error:
            raise ConfigError(f"In stage {stage} of the curriculum: {error}") from None
    return experiment, spaces


def _defaults(spaces: Spaces, raw: Raw) -> Raw:
    algorithm, defaults = raw.get("algorithm"), Raw()
    for applies, values in (
        (any(head.kind == "continuous" for head in spaces.actions.values()), _CONTINUOUS),
        (bool(spaces.images), _IMAGES),
        (isinstance(algorithm, dict) and algorithm.get("type") == "impala", _IMPALA),
    ):
        defaults = merge(defaults, values) if applies else defaults
    return defaults
