"""Acts by action values, with a chance of a random action that differs by environment."""

import math

import torch
from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Features
from ..agent import Decision
from ..prediction import Predictor
from ..spec import RunSpec
from ..trajectories import Steps, Trajectories
from .action_values import ActionValues
from .config import DqnConfig, Exploration
from .targets import n_step_targets, priorities_of

_TANH_VALUE_SCALE = 10.0
"""Action values are not normalised. To reach 100 from small weights, tanh units would saturate."""
_GOLDEN = (math.sqrt(5) - 1) / 2


class EpsilonGreedy(ActorCritic):
    """The actor-critic's two heads, read as duelling ones."""

    config: DqnConfig

    def __init__(self, spec: RunSpec) -> None:
        scale = _TANH_VALUE_SCALE if spec.network.type == "mlp" else 1.0
        super().__init__(spec, may_split=False, value_scale=scale)

    def exploration(self, envs: int, ticket: int) -> tuple[Tensors, range]:
        """Only the calmer half of the environments tell how good the policy is."""
        epsilons = spread_epsilons(self.config.exploration, envs, ticket)
        return {"epsilon": epsilons}, range(envs // 2, envs)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        features, state = self(observations, state)
        values = _dueling(self, features, observations)
        if (epsilons := observations.get("epsilon")) is None:
            least = self.config.exploration.least
            epsilons = features.value.new_full(features.value.shape[:1], least)
        distribution = values.exploring(epsilons)
        best = values.best()
        actions = best if greedy else distribution.sample()
        extras = {"value": values.of(best), "taken_value": values.of(actions)}
        return Decision(actions, distribution.log_prob(actions), state, extras)

    def priorities(self, unroll: Tensors) -> Tensor:
        """From the values that acting gave anyway, as in Ape-X (Horgan et al., 2018)."""
        columns = (unroll[name] for name in ("reward", "next_value", "terminated", "truncated"))
        rewards, following, terminated, truncated = columns
        targets = n_step_targets(
            rewards, following, terminated, truncated, self.config.gamma, self.config.n_step
        )
        return priorities_of(targets - unroll["taken_value"])


def spread_epsilons(exploration: Exploration, count: int, ticket: int) -> Tensor:
    """Chances that fall geometrically. Each actor spans the range, since others may leave.

    Its ticket shifts its rates into the gaps that earlier actors left.
    """
    places = (torch.arange(count) + (0.5 + ticket * _GOLDEN) % 1) / count
    return torch.pow(exploration.least / exploration.most, places) * exploration.most


def action_values(
    predictor: Predictor, batch: Trajectories, steps: Steps
) -> tuple[ActionValues, ActionValues]:
    """At each step of whole trajectories, and with no gradient at what follows each."""
    features, masks, finals = predictor.unroll(batch, steps, bootstrap=True)
    with torch.no_grad():
        after = features.map(lambda part: part[:, 1:])
        if finals is not None:
            truncated = batch.truncated[steps][..., None]
            after = Features(
                finals.policy.where(truncated, after.policy),
                finals.value.where(truncated, after.value),
            )
        next_masks = {name: batch.next_observation(name, steps) for name in masks}
        following = _dueling(predictor.network, after, next_masks)
    now = features.map(lambda part: part[:, :-1])
    return _dueling(predictor.network, now, masks), following


def _dueling(network: ActorCritic, features: Features, masks: Tensors) -> ActionValues:
    values = network.value_scale * network.values(features.value)
    return ActionValues(values, network.head_outputs(features.policy), masks)
