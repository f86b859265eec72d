"""DQN's policy has duelling action values and explores epsilon-greedily."""

import math

import torch
from torch import Tensor

from ...core.spaces import mask_name
from ...nets.distributions import Categorical, Distribution
from ...nets.tensors import Tensors, check_same_shape
from ..actor_critic import ActorCritic, Features, Predictor
from ..agent import Decision
from ..spec import RunSpec
from ..trajectories import Steps, Trajectories
from .config import DqnConfig, Exploration

_MAX_ERROR_WEIGHT = 0.9
_MIN_PRIORITY = 1e-6

_MLP_VALUE_SCALE = 10.0
"""An MLP's features are of about unit size, and its action values may have to reach hundreds."""
_GOLDEN_RATIO_FRACTION = (math.sqrt(5) - 1) / 2


class ActionValues:
    """Duelling action values are the state's value plus a centred advantage for each head.

    Q(s, a) = V(s) + sum over heads h of (A_h(s, a_h) - mean of A_h(s, .))
    """

    def __init__(self, values: Tensor, advantages: Tensors, masks: Tensors) -> None:
        self._values = values
        self._advantages = {name: a - a.mean(-1, keepdim=True) for name, a in advantages.items()}
        self._masks = {name: masks.get(mask_name(name)) for name in advantages}

    def of(self, actions: Tensors) -> Tensor:
        """Returns Q(s, a), (...), for actions that are (...) by head."""
        parts = (a.gather(-1, actions[name][..., None]) for name, a in self._advantages.items())
        return sum((part[..., 0] for part in parts), self._values)

    def best(self) -> Tensors:
        """Returns each head's greedy action, (...), among those that its mask allows."""
        return {
            name: Categorical(a, self._masks[name]).mode() for name, a in self._advantages.items()
        }

    def exploring(self, epsilons: Tensor) -> Distribution:
        """Returns the epsilon-greedy distribution. Each head explores alone, within its mask."""
        heads = {}
        epsilons = epsilons[..., None]
        for name, best in self.best().items():
            uniform = Categorical(torch.zeros_like(self._advantages[name]), self._masks[name])
            probs = epsilons * uniform.logits.softmax(-1)
            probs = probs.scatter_add(-1, best[..., None], 1 - epsilons)
            heads[name] = Categorical(probs.log(), None)
        return Distribution(dict(heads))


def n_step_targets(
    rewards: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    n: int,
) -> Tensor:
    """Returns n-step targets, (B, T). Fewer steps count where the episode or trajectory ends first.

        target[t] = r[t] + ... + gamma^(n-1) * r[t+n-1] + gamma^n * next_values[t+n-1]

    Every argument that is a tensor is (B, T). `next_values[t]` is the value of the observation
    after step t, which for a truncated step is its episode's last observation.
    """
    check_same_shape(
        rewards=rewards, next_values=next_values, terminated=terminated, truncated=truncated
    )
    next_values = next_values.masked_fill(terminated, 0)
    ended = terminated | truncated
    targets = rewards + gamma * next_values
    for _ in range(min(n, rewards.shape[1]) - 1):
        next_targets = torch.cat((targets[:, 1:], next_values[:, -1:]), 1)
        targets = rewards + gamma * next_values.where(ended, next_targets)
    return targets


def td_priorities(errors: Tensor) -> Tensor:
    """Returns priorities, (B,), from TD errors, (B, T), as in R2D2 (Kapturowski et al., 2019).

    priority = 0.9 * max |error| + 0.1 * mean |error|
    """
    magnitudes = errors.detach().abs()
    return magnitudes.mean(1).lerp(magnitudes.amax(1), _MAX_ERROR_WEIGHT) + _MIN_PRIORITY


class EpsilonGreedy(ActorCritic):
    """This policy reads the actor-critic's heads as the value and advantages of duelling DQN."""

    config: DqnConfig

    def __init__(self, spec: RunSpec) -> None:
        scale = _MLP_VALUE_SCALE if spec.network.type == "mlp" else 1.0
        super().__init__(spec, may_split=False, value_scale=scale)

    def exploration(self, envs: int, ticket: int) -> tuple[Tensors, range]:
        """Reports returns only from the half with lower epsilons, which show the policy's skill."""
        epsilons = spread_epsilons(self.config.exploration, envs, ticket)
        return {"epsilon": epsilons}, range(envs // 2, envs)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        features, state = self(observations, state)
        q = _dueling(self, features, observations)
        if (epsilons := observations.get("epsilon")) is None:
            least = self.config.exploration.least
            epsilons = features.value.new_full(features.value.shape[:1], least)
        distribution = q.exploring(epsilons)
        best = q.best()
        actions = best if greedy else distribution.sample()
        extras = {"value": q.of(best), "taken_value": q.of(actions)}
        return Decision(actions, distribution.log_prob(actions), state, extras)

    def priorities(self, unroll: Tensors) -> Tensor:
        """Computes priorities from the actor's own values, as in Ape-X (Horgan et al., 2018)."""
        targets = n_step_targets(
            rewards=unroll["reward"],
            next_values=unroll["next_value"],
            terminated=unroll["terminated"],
            truncated=unroll["truncated"],
            gamma=self.config.gamma,
            n=self.config.n_step,
        )
        return td_priorities(targets - unroll["taken_value"])


def spread_epsilons(exploration: Exploration, count: int, ticket: int) -> Tensor:
    """Returns `count` epsilons that fall geometrically.

    Each actor spans the whole range, since others may leave. Its ticket shifts its epsilons into
    the gaps between those of earlier actors.
    """
    exponents = (torch.arange(count) + (0.5 + ticket * _GOLDEN_RATIO_FRACTION) % 1) / count
    return torch.pow(exploration.least / exploration.most, exponents) * exploration.most


def action_values(
    predictor: Predictor, batch: Trajectories, steps: Steps
) -> tuple[ActionValues, ActionValues]:
    """Returns Q(s, .) for each step, and Q(s', .) for its next observation, with no gradient.

    Args:
        predictor: runs the online network or a target network.
        batch: trajectories from a buffer.
        steps: (n, T), whole trajectories. Both results have this shape.
    """
    features, masks, finals = predictor.unroll(batch, steps, bootstrap=True)
    with torch.no_grad():
        next_features = features.map(lambda part: part[:, 1:])
        if finals is not None:
            truncated = batch.truncated[steps][..., None]
            next_features = Features(
                finals.policy.where(truncated, next_features.policy),
                finals.value.where(truncated, next_features.value),
            )
        next_masks = {name: batch.next_observation(name, steps) for name in masks}
        next_q = _dueling(predictor.network, next_features, next_masks)
    current_features = features.map(lambda part: part[:, :-1])
    return _dueling(predictor.network, current_features, masks), next_q


def _dueling(network: ActorCritic, features: Features, masks: Tensors) -> ActionValues:
    values = network.value_scale * network.values(features.value)
    return ActionValues(values, network.head_outputs(features.policy), masks)
