"""A trained policy, loaded from a run folder."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..core.errors import ConfigError, CorruptError
from ..envs.conversion import Conversion
from ..learner.checkpoints import Checkpoint, best_first, first_good, read_checkpoint
from ..learner.run_folder import CHECKPOINTS, checkpoints_in
from ..policy.network import Network
from ..policy.player import Player
from ..policy.spec import RunSpec


def find_checkpoint(folder: Path, which: str) -> Checkpoint:
    """`which` is `last`, `best`, or the steps of one."""
    if not (found := checkpoints_in(folder)):
        raise ConfigError(f"There are no checkpoints in {folder / CHECKPOINTS}. Name a run folder.")
    if which in ("last", "best"):
        return first_good(best_first(folder) if which == "best" else reversed(found), folder)
    by_steps = {path.name.lstrip("0"): path for path in found}
    if not (path := by_steps.get(which.lstrip("0"))):
        raise ConfigError(
            f"No checkpoint {which!r}. Choose from: last, best, {', '.join(by_steps)}."
        )
    try:
        return read_checkpoint(path)
    except CorruptError as error:
        raise CorruptError(f"The checkpoint {path} is damaged: {error}.") from None


def load_network(checkpoint: Checkpoint, device: str) -> Network:
    """Whatever precision it was trained in, it runs in the one that suits this device."""
    spec = checkpoint.state.spec
    if spec.network.precision == "bf16":
        network = spec.network.model_copy(update={"precision": "auto"})
        spec = spec.model_copy(update={"network": network})
    loaded = Network(spec, torch.device(device)).requires_grad_(False)
    loaded.load_state_dict(safetensors.torch.load(checkpoint.tensors["policy"]))
    return loaded


class Policy:
    """Acts in one environment, on its own observations. Made by `load_policy`."""

    def __init__(self, network: Network, spec: RunSpec) -> None:
        self._player, self._conversion = Player(network, spec, 1), Conversion(spec.spaces)
        self.reset()

    def reset(self) -> None:
        """Call it when an episode starts: it empties the memory and the frame stack."""
        self._is_first = True

    def act(self, observation: Any, *, greedy: bool = True, mask: Any = None) -> Any:
        """An action of the environment's own space. `mask` is for one not in the observation."""
        arrays = self._conversion.observation(observation, mask)
        self._player.observe(arrays, np.array([self._is_first]))
        self._is_first = False
        return self._conversion.action(self._player.act(greedy)[0], 0)
