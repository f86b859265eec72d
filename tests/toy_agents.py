"""A user's own agent, with two optimisers and a choice of mistakes."""

import torch
from torch import nn

from headrace.api.agent import Agent, AgentConfig, Decision, Extra, Policy


class ScriptedConfig(AgentConfig):
    mistake: str = ""

    def extras(self, spaces):
        return {"pole": Extra(shape=(2,))}


class PushesLeft(Policy):
    def act(self, observations, state, greedy):
        seen = observations["observation"]
        actions = torch.zeros(len(seen), dtype=torch.int64)
        return Decision({"action": actions}, torch.zeros(len(seen)), extras={"pole": seen[:, 2:]})


class Scripted(Agent):
    """Both optimisers get the loss `first / 4 + 30 * second`, and have a rate of 1."""

    policy_type = PushesLeft
    config_type = ScriptedConfig

    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.first = nn.Parameter(torch.zeros(()))
        self.second = nn.Parameter(torch.zeros(()))

    def optimizers(self, learning_rate):
        held = {"unheld": self.first, "stranger": nn.Parameter(torch.zeros(()))}
        second = held.get(self.config.mistake, self.second)
        self.own = torch.optim.SGD([self.first], 1)
        return {"first": self.own, "second": torch.optim.SGD([second], 1, momentum=0.9)}

    def update(self, batch, context):
        self.batch = batch
        mistake = self.config.mistake

        def loss(steps):
            return {"loss": (self.first / 4 + 30 * self.second).expand_as(steps.times)}

        def spoiled(steps):
            losses = loss(steps)["loss"]
            return {
                "nan": {"loss": losses * torch.nan},
                "detached": {"loss": losses.detach()},
                "averaged": {"loss": losses.mean()},
                "broadcast": {"loss": losses - losses.flatten()},
                "nameless": {"error": losses},
            }.get(mistake, {"loss": losses})

        for steps in context.minibatches():
            if mistake == "own step":
                loss(steps)["loss"].mean().backward()
                self.own.step()
            context.step("first", loss, steps)
            context.step("secnd" if mistake == "misnamed" else "second", spoiled, steps)
