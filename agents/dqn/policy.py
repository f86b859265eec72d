"""DQN's policy: duelling action values, n-step targets, and epsilon-greedy exploration."""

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

_SHARE_OF_LARGEST = 0.9
_LEAST_PRIORITY = 1e-6

_TANH_VALUE_SCALE = 10.0
"""Action values are not normalised. To reach 100 from small weights, tanh units would saturate."""
_GOLDEN = (math.sqrt(5) - 1) / 2


class ActionValues:
    """The state's value, plus each head's advantage less its mean over all choices."""

    def __init__(self, values: Tensor, advantages: Tensors, masks: Tensors) -> None:
        self._values = values
        self._advantages = {name: a - a.mean(-1, keepdim=True) for name, a in advantages.items()}
        self._masks = {name: masks.get(mask_name(name)) for name in advantages}

    def of(self, actions: Tensors) -> Tensor:
        parts = (a.gather(-1, actions[name][..., None]) for name, a in self._advantages.items())
        return sum((part[..., 0] for part in parts), self._values)

    def best(self) -> Tensors:
        """By head, among the choices that its mask allows."""
        return {
            name: Categorical(a, self._masks[name]).mode() for name, a in self._advantages.items()
        }

    def exploring(self, epsilons: Tensor) -> Distribution:
        """Each head takes its best choice, or with a chance of epsilon any that is allowed."""
        heads = {}
        epsilons = epsilons[..., None]
        for name, best in self.best().items():
            anything = Categorical(torch.zeros_like(self._advantages[name]), self._masks[name])
            chances = epsilons * anything.logits.softmax(-1)
            heads[name] = Categorical(
                chances.scatter_add(-1, best[..., None], 1 - epsilons).log(), None
            )
        return Distribution(dict(heads))


def n_step_targets(
    rewards: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, n: int
) -> Tensor:
    """Sums n rewards and bootstraps, or fewer where the episode or the trajectory ends first.

    Every tensor is (B, T). `following` is the value of what came after each step, which for a
    truncated one is its episode's own last observation.
    """
    check_same_shape(
        rewards=rewards, following=following, terminated=terminated, truncated=truncated
    )
    following = following.masked_fill(terminated, 0)
    ended = terminated | truncated
    targets = rewards + gamma * following
    for _ in range(min(n, rewards.shape[1]) - 1):
        onward = torch.cat((targets[:, 1:], following[:, -1:]), 1)
        targets = rewards + gamma * following.where(ended, onward)
    return targets


def priorities_of(errors: Tensor) -> Tensor:
    """(B, T) to (B,): mostly the largest error, as in R2D2 (Kapturowski et al., 2019)."""
    sizes = errors.detach().abs()
    return sizes.mean(1).lerp(sizes.amax(1), _SHARE_OF_LARGEST) + _LEAST_PRIORITY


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
