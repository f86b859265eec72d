"""A trained policy, loaded from a run folder."""

import copy
from collections.abc import Mapping, Sequence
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
from ..core.objects import current_objects, using
from ..envs.arrays import is_tensor, to_numpy
from ..envs.conversion import Conversion
from ..envs.rows import Arrays
from ..nets.tensors import pack_state
from ..runs.checkpoints import Checkpoint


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
    return _build(checkpoint.state.spec, checkpoint.tensors["policy"], device)


def _build(spec: RunSpec, weights: bytes, device: str) -> Policy:
    if spec.network.precision == "bf16":
        network = spec.network.model_copy(update={"precision": "auto"})
        spec = spec.model_copy(update={"network": network})
    loaded = make_policy(spec, torch.device(device)).requires_grad_(False)
    try:
        loaded.load_state_dict(decode_weights(weights))
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"The network is not the one that was trained: {reason}") from None
    return loaded


class TrainedPolicy:
    """A trained policy acts on an environment's own observations, one at a time or in batches.

    `Run.policy` and `load_policy` return one. It keeps a recurrent state and a frame stack for each
    row of a batch, where the network has them. It can be pickled, and so passed to other processes,
    with that state and with a network that was defined in a script or a notebook.
    """

    def __init__(self, policy: Policy, spec: RunSpec) -> None:
        self._policy = policy
        self._spec = spec
        self._objects = current_objects().only((spec.network.type, spec.agent_type))
        self._inference = LocalInference(policy)
        self._conversion = Conversion(spec.spaces, spec.network.critic_parts(spec.spaces))
        self._runner: PolicyRunner | None = None

    def reset(self, rows: Any = None) -> None:
        """Clears the recurrent state and the frame stack. Call it when episodes start.

        Args:
            rows: The rows of the batch whose next observation starts an episode, as indices or as
                one boolean for each row. The default is all, after which the batch may have another
                size.
        """
        if rows is None:
            self._runner = None
        elif self._runner:
            chosen = to_numpy(rows)
            if chosen.size:
                self._runner.end_episodes(np.arange(self._runner.rows)[chosen])

    def act(self, observation: Any, *, greedy: bool = True, mask: Any = None) -> Any:
        """Returns the action for one observation, as the environment's `step` takes it.

        Args:
            observation: An observation, as the environment gives it.
            greedy: Whether to take the likeliest action. Otherwise it is sampled.
            mask: The action mask, if the environment does not put it in the observation.
        """
        return self._conversion.actions(self._choose([observation], [mask], greedy))[0]

    def act_batch(self, observations: Any, *, greedy: bool = True, masks: Any = None) -> Any:
        """Returns the actions for a batch, as a vector environment's `step` takes them.

        With a recurrent network or a frame stack, each row must follow one episode from call to
        call, until it is `reset`.

        Args:
            observations: A list of observations, or a batch as a vector environment gives it: an
                array or tensor with one row for each copy, or a dict or tuple of those.
            greedy: Whether to take the likeliest actions. Otherwise they are sampled.
            masks: One action mask for each row, if the observations do not hold them.

        Raises:
            HeadraceError: If the observations do not fit the environment's space, or if a policy
                with state gets a batch of another size with no `reset()` before it.
        """
        layout = self._spec.spaces.observation_layout
        if isinstance(observations, tuple) and not (layout and layout.type == "Tuple"):
            observations = list(observations)
        rows = _rows_of(observations)
        row_masks = [None] * len(rows) if masks is None else _rows_of(masks)
        if not len(rows) or len(row_masks) != len(rows):
            raise ConfigError(
                f"act_batch needs at least one observation, and one mask for each if any. It got "
                f"{len(rows)} and {len(row_masks)}."
            )
        return self._conversion.batched_actions(self._choose(rows, row_masks, greedy))

    def _choose(self, rows: Sequence[Any], masks: Sequence[Any], greedy: bool) -> Arrays:
        arrays = self._conversion.observations(rows, masks)
        if self._runner and self._runner.rows != len(rows):
            if self._spec.network.state_size or self._spec.env.frame_stack > 1:
                raise ConfigError(
                    f"The policy holds the state of {self._runner.rows} episodes, and got "
                    f"{len(rows)} observations. Call reset() before changing the batch's size."
                )
            self._runner = None
        self._runner = self._runner or PolicyRunner(self._inference, self._spec, len(rows))
        return self._runner.act(np.arange(len(rows)), arrays, greedy).answer.actions

    def __getstate__(self) -> tuple[Any, ...]:
        """Returns the weights and not the network, whose class plain pickle may not find."""
        weights = safetensors.torch.save(pack_state(self._policy.state_dict()))
        device = next(self._policy.parameters(), torch.empty(0)).device
        runner = copy.copy(self._runner)
        if runner:
            del runner.inference
        return self._spec, self._objects, weights, str(device), runner

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        spec, objects, weights, device, runner = state
        with using(objects):
            TrainedPolicy.__init__(self, _build(spec, weights, device), spec)
        if runner:
            self._runner = copy.deepcopy(runner)  # `copy.copy` would share its arrays
            self._runner.inference = self._inference


def _rows_of(batch: Any) -> Any:
    """Returns a sequence with one value for each row of a batch."""
    if isinstance(batch, Mapping):
        columns = zip(*map(_rows_of, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in columns]
    if isinstance(batch, tuple) and not all(isinstance(text, str) for text in batch):
        return list(zip(*map(_rows_of, batch), strict=True))
    if isinstance(batch, list | tuple):
        return [to_numpy(row) if is_tensor(row) else row for row in batch]
    if not (rows := to_numpy(batch)).ndim:
        raise ConfigError("act_batch takes a batch. For one observation, call act.")
    return rows
