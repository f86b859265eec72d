"""How format 1 spells the agents that it knows. This module does not import torch.

It has one set of `algorithm` keys for all four, and two fields of the run spec say how a policy
acts. Stored runs and the public `Algorithm` rely on both. Any other agent needs format 2.
"""

import functools
from typing import Any

from pydantic import create_model

from ..core.imports import is_import_path
from ..core.settings import Arguments, Raw, Settings
from ..core.spaces import EnvConfig, Spaces
from ..nets.config import NetworkConfig
from .bc.config import BcConfig
from .config import DATASET, AgentConfig
from .dqn.config import DqnConfig
from .impala.config import ImpalaConfig
from .ppo.config import PpoConfig

CONFIGS: dict[str, type[AgentConfig]] = {
    "ppo": PpoConfig,
    "impala": ImpalaConfig,
    "dqn": DqnConfig,
    "bc": BcConfig,
}
_FIELDS: dict[str, Any] = {"args": (Arguments, {})} | {
    name: (field.annotation, field)
    for config in CONFIGS.values()
    for name, field in config.model_fields.items()
    if name not in AgentConfig.model_fields
}
FlatKeys = create_model("FlatKeys", __base__=Settings, **_FIELDS)
"""The keys that only some of the four use. A stored config has them all, at their defaults."""


class AlgorithmConfig(AgentConfig):
    """The settings of a user's `Algorithm`: every flat key, and the ways of the one it is like."""

    @property
    def kind(self) -> str:
        return self.like or "ppo"


@functools.cache
def algorithm_config(like: str) -> type[AgentConfig]:
    base = CONFIGS[like]

    class Like(AlgorithmConfig, base):  # type: ignore[misc,valid-type]
        whole_trajectories = False  # it says so with each fit

        @classmethod
        def defaults(cls, spaces: Spaces) -> Raw:
            return base.first_defaults(spaces)  # its author tuned it beside these

    inherited: dict[str, Any] = {n: (f.annotation, f) for n, f in base.model_fields.items()}
    return create_model("AlgorithmConfig", __base__=Like, **_FIELDS | inherited)


def can_hold(env: EnvConfig, network: NetworkConfig, config: AgentConfig, spaces: Spaces) -> bool:
    """Whether the first release could read a checkpoint of this run, if it knows the agent."""
    is_known = network.type in ("mlp", "nature", "impala") or is_import_path(network.type)
    has_text = spaces.observation_layout is not None and spaces.observation_layout.has_text
    return (
        is_known
        and config.optimizer == "adam"
        and not (env.observations or has_text or network.initial_deviation or network.critic_only)
    )


def _fits(config: AgentConfig) -> bool:
    return config.type in CONFIGS or isinstance(config, AlgorithmConfig)


def stored_settings(config: AgentConfig) -> Raw:
    """The `algorithm` of a checkpoint's state."""
    unused = FlatKeys().model_dump(mode="json") if _fits(config) else {}
    return unused | config.model_dump(mode="json")


def spec_fields(config: AgentConfig) -> Raw:
    """What the run spec says of how the policy acts."""
    settings = config.model_dump(mode="json")
    is_adaptive = settings.get("correction") == "adaptive"
    fields = {"sends_values": is_adaptive and config.plan != DATASET}
    if not _fits(config):
        return fields | {"format": 2, "agent": settings}
    if isinstance(config, DqnConfig):
        return fields | {"q": {key: settings[key] for key in ("n_step", "exploration")}}
    return fields


def acting_settings(q: Raw | None, has_dataset: bool, gamma: float) -> Raw:
    """As much of `algorithm` as a run spec of format 1 tells, which is enough to act."""
    if q:
        return {"type": "dqn", "gamma": gamma, **q}
    return {"type": "bc"} if has_dataset else {"type": "ppo"}
