"""A trained policy, loaded from a run folder."""

from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..agents.agent import Policy
from ..agents.factory import make_policy
from ..agents.inference import PolicyRunner
from ..agents.local_inference import LocalInference, decode_weights
from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..envs.conversion import Conversion
from ..nets.tensors import pack_state
from ..runs.checkpoints import Checkpoint

_ONLY_ROW = np.zeros(1, np.int64)


def select_policy(checkpoint: Checkpoint, name: str | None, setting: str) -> Checkpoint:
    """Returns the checkpoint of one policy of a game, given its name or that of an agent."""
    spec = checkpoint.state.spec
    groups = spec.spaces.policies
    if not groups:
        if name is not None:
            raise ConfigError(f"{spec.env.id} has one agent and one policy. Leave out {setting}.")
        return checkpoint
    by_name = {agent: key for key, group in groups.items() for agent in group.agents}
    by_name |= {key: key for key in groups}
    if not (policy := by_name.get(name or "") or (not name and len(groups) == 1 and min(groups))):
        raise ConfigError(f"With {setting}, name an agent, or one of: {', '.join(groups)}.")
    weights = spec.weights_of(policy, decode_weights(checkpoint.tensors["policy"]))
    state = checkpoint.state.model_copy(update={"spec": spec.policies[policy]})
    return Checkpoint(
        checkpoint.path, state, {"policy": safetensors.torch.save(pack_state(weights))}
    )


def restore_policy(checkpoint: Checkpoint, device: str) -> Policy:
    """Loads a checkpoint's policy, in the precision that suits this device."""
    spec = checkpoint.state.spec
    if spec.network.precision == "bf16":
        network = spec.network.model_copy(update={"precision": "auto"})
        spec = spec.model_copy(update={"network": network})
    loaded = make_policy(spec, torch.device(device)).requires_grad_(False)
    loaded.load_state_dict(decode_weights(checkpoint.tensors["policy"]))
    return loaded


class TrainedPolicy:
    """Acts in one environment, on its own observations. `load_policy` returns one."""

    def __init__(self, policy: Policy, spec: RunSpec) -> None:
        self._runner = PolicyRunner(LocalInference(policy), spec, 1)
        self._conversion = Conversion(spec.spaces, spec.network.critic_parts(spec.spaces))

    def reset(self) -> None:
        """Clears the recurrent state and the frame stack. Call it when an episode starts."""
        self._runner.end_episodes(_ONLY_ROW)

    def act(self, observation: Any, *, greedy: bool = True, mask: Any = None) -> Any:
        """Returns an action of the environment's own space.

        `mask` is the action mask of an environment that does not put it in the observation.
        """
        arrays = self._conversion.observation(observation, mask)
        return self._conversion.actions(self._runner.act(_ONLY_ROW, arrays, greedy).answer.actions)[
            0
        ]
