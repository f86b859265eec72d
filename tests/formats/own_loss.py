"""The `Algorithm` classes that trained two stored runs here, ported as CHANGELOG.md says."""

import torch

from headrace.api.agent import (
    Dqn,
    Ppo,
    PpoConfig,
    Predictor,
    action_values,
    fit,
)


class OneStepConfig(PpoConfig):
    max_ratio: float = 1.2


class OneStep(Ppo):
    config_type = OneStepConfig

    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.offset = torch.nn.Parameter(torch.zeros(()))

    def update(self, batch, context):
        predictor = Predictor(self.policy, context)
        before = predictor.evaluate(batch)
        targets = batch.rewards + self.config.gamma * before.next_values
        advantages = context.standardize(targets - before.values)

        def loss(steps):
            now = predictor.predict(batch, steps)
            ratios = (now.log_probs - batch.log_probs[steps]).exp().clamp(max=self.config.max_ratio)
            errors = now.values + self.offset - targets[steps]
            return {"loss": errors.square() - ratios * advantages[steps]}

        fit(context, self.config, loss)


class Q(Dqn):
    def update(self, batch, context):
        self.target.refresh()

        def loss(steps):
            now, _ = action_values(Predictor(self.policy, context), batch, steps)
            _, after = action_values(Predictor(self.target.network, context), batch, steps)
            later = after.of(after.best()).masked_fill(batch.terminated[steps], 0)
            taken = now.of({name: each[steps] for name, each in batch.actions.items()})
            return {"loss": (taken - batch.rewards[steps] - 0.9 * later).square()}

        fit(context, self.config, loss, whole_trajectories=True)
