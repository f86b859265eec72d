"""A trained policy, loaded from a run folder."""

from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..agents.agent import Policy
from ..agents.factory import make_policy
from ..agents.local_inference import LocalInference, decode_weights
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..core.state_names import under
from ..envs.conversion import Conversion
from ..nets.tensors import pack_state
from ..runs.checkpoints import Checkpoint


def select_policy(checkpoint: Checkpoint, name: str | None, setting: str) -> Checkpoint:
    """The checkpoint of one of a game's policies, which `name` or one of its agents stands for."""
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
    weights = under(spec.prefix_of(policy), decode_weights(checkpoint.tensors["policy"]))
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
    """Acts in one environment, on its own observations. Made by `load_policy`."""

    def __init__(self, policy: Policy, spec: RunSpec) -> None:
        self._runner = PolicyRunner(LocalInference(policy), spec, 1)
        self._conversion = Conversion(spec.spaces, spec.network.critic_parts(spec.spaces))
        self.reset()

    def reset(self) -> None:
        """Call it when an episode starts: it empties the memory and the frame stack."""
        self._is_first = True

    def act(self, observation: Any, *, greedy: bool = True, mask: Any = None) -> Any:
        """An action of the environment's own space. `mask` is for one not in the observation."""
        arrays = self._conversion.observation(observation, mask)
        self._runner.observe(arrays, np.array([self._is_first]))
        self._is_first = False
        return self._conversion.action(self._runner.act(greedy)[0], 0)
