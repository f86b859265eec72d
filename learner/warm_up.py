"""Keeps a policy that a run starts from intact, while critics that know nothing yet catch up.

The policy first stands still. Its learning rate then rises gradually, and falls again whenever an
update moves it too far. That works on optimiser steps, and so for any agent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..agents.agent import Agent, Policy
from ..agents.spec import RunSpec
from ..experiment.job import Job
from ..runs.progress import WarmUp
from .optimization import Optimization

_ON_POLICY_UPDATES = 3
_OFF_POLICY_STEPS = 3000
_RAMP_FACTOR = 2
"""The policy's rate rises over this many times the steps of the warm-up."""
_TARGET_KL = 0.01
_TRUST_FACTOR = 1.5
_FIRST_TRUST = 0.25
_MIN_TRUST = 1e-3


def plan_warm_up(job: Job, agent: Agent[Any, Any], earlier: RunSpec) -> WarmUp | None:
    """Returns the warm-up for a run that starts from the policy of `earlier`, if it needs one."""
    own = set(agent.policy.parameters())
    has_new_critic = any(w.requires_grad and w not in own for w in agent.parameters())
    has_new_critic |= bool(earlier.dataset and agent.policy.critic_parameters())
    steps = job.learner.warmup_steps
    if job.dataset or not (has_new_critic if steps is None else steps):
        return None
    usual = _ON_POLICY_UPDATES * job.algorithm.batch_steps
    usual = usual if job.algorithm.plan.is_on_policy else _OFF_POLICY_STEPS
    return WarmUp(steps or usual, _FIRST_TRUST if job.algorithm.plan.is_on_policy else 1.0)


def policy_rate(warm_up: WarmUp, steps: int) -> float:
    """Returns the share of its usual learning rate that the policy has after this many steps."""
    ramp = (steps - warm_up.steps) / (_RAMP_FACTOR * warm_up.steps)
    return min(max(0.0, ramp), warm_up.trust)


def adapt_trust(warm_up: WarmUp, rate: float, metrics: Mapping[str, float]) -> None:
    """Steers the rate by how far an update at `rate` moved the policy, if the agent logs `kl`."""
    if not rate or not (kl := metrics.get("kl")):
        return
    if kl > 2 * _TARGET_KL:
        warm_up.trust = max(_MIN_TRUST, rate / _TRUST_FACTOR)
    elif kl < _TARGET_KL / 2:
        warm_up.trust = min(1.0, max(warm_up.trust, rate * _TRUST_FACTOR))


class BrakedOptimization(Optimization):
    """This optimisation can shorten the steps of some of its weights, whatever its optimiser."""

    _braked: Sequence[Tensor] = ()
    _rate = 1.0

    def brake(self, policy: Policy, rate: float) -> None:
        """Lets the weights that the policy acts with keep only this share of each step."""
        acting = set(policy.parameters()) - set(policy.critic_parameters())
        self._braked = [w.detach() for w in self.weights if w in acting] if rate < 1 else []
        self._rate = rate

    def step(self, skip: Tensor) -> None:
        before = [weight.clone() for weight in self._braked]
        super().step(skip)
        if before:
            torch._foreach_lerp_(list(self._braked), before, 1 - self._rate)
