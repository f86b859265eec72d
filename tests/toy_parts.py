"""A user's own networks and agents, for tests."""

import os
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from headrace.api.agent import Bc, Ppo, PpoConfig, Predictor, fit


class PassThrough(nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, inputs):
        return inputs["observation"]


class Normed(nn.Module):
    """Its buffers move with each rank's own data, and it draws random numbers."""

    def __init__(self, shapes):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(shapes["observation"][0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
        )

    def forward(self, inputs):
        return self.layers(inputs["observation"])


class Hoarder(nn.Module):
    """Has state of every kind, most of which changes in training."""

    def __init__(self, shapes):
        super().__init__()
        size = shapes["observation"][0]
        self.unsaved = torch.randn(size, size) + torch.tensor(
            np.random.rand(size), dtype=torch.float
        )
        self.exact = nn.Linear(size, size, dtype=torch.float64)
        self.wave = nn.Parameter(torch.randn(size, dtype=torch.complex64))
        self.first, self.tied = nn.Linear(size, size), nn.Linear(size, size)
        self.tied.weight = self.first.weight
        self.frozen = nn.BatchNorm1d(size).eval()
        self.register_buffer("mask", torch.tensor([0, -torch.inf, torch.nan]))
        self.register_buffer("bound", torch.zeros(()))
        self.register_buffer("links", torch.eye(size).to_sparse())
        for dtype in (torch.bool, torch.int16, torch.complex128, torch.float8_e5m2):
            self.register_buffer(f"as_{str(dtype)[6:]}", torch.ones(2, dtype=dtype))
        self.notes = {"calls": 0, 7: (torch.ones(2), "text", [None])}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, inputs):
        if self.training:
            self.notes = self.notes | {"calls": self.notes["calls"] + 1}
            self.bound.fill_(torch.inf)
            self.as_int16 += 1
        values = self.frozen(inputs["observation"]) @ self.unsaved @ self.links.to_dense()
        values = (self.exact(values.double()).float() * self.wave).real
        return self.tied(self.first(values)) + self.notes["calls"] / 1000


class TooManyAxes(PassThrough):
    def forward(self, inputs):
        return inputs["observation"][:, None]


class Poisoned(Ppo):
    """Its gradient is NaN wherever a reward is 13."""

    def update(self, batch, context):
        def loss(steps):
            errors = (Predictor(self.policy, context).predict(batch, steps).values - 1).square()
            return {"loss": errors * torch.where(batch.rewards[steps] == 13, torch.nan, 1)}

        fit(context, self.config, loss)


class PhasicConfig(PpoConfig):
    zeroes: bool = False


class Phasic(Ppo):
    """Its first update trains the policy and the value, and later ones only the value."""

    config_type = PhasicConfig

    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.offset = nn.Parameter(torch.zeros(()))

    def loss(self, prediction, targets, context):
        if self.config.zeroes:
            self.zero_grad()
        errors = (prediction.values + self.offset - 1).square()
        return {"loss": errors if context.updates else errors - prediction.log_probs}


class Vandal(Ppo):
    """Its third update leaves a weight infinite."""

    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.register_buffer("updates", torch.tensor(0))

    def update(self, batch, context):
        super().update(batch, context)
        self.updates += 1
        if self.updates == 3:
            self.policy.value_head.bias.data.fill_(torch.inf)


class OwnOptimizer(Ppo):
    def optimizers(self, learning_rate):
        return {"main": SimpleNamespace()}


class FailsInActors(PassThrough):
    def forward(self, inputs):
        if torch.is_inference_mode_enabled():
            raise MemoryError("out of memory")
        return super().forward(inputs)


class SlowToSave(Ppo):
    """Takes longer than any process is given after a signal."""

    def update(self, batch, context):
        super().update(batch, context)
        self.register_state_dict_pre_hook(lambda *_: time.sleep(8.5))


class Dawdler(Ppo):
    """Slow, with a value loss that spikes in its 12th update."""

    def update(self, batch, context):
        time.sleep(1)  # longer than an actor takes for a batch, even on a busy machine
        super().update(batch, context)

    def loss(self, prediction, targets, context):
        errors = prediction.values.square()
        return {"loss": errors, "value_loss": errors + 1400 * (context.updates == 11)}


class Tally(Bc):
    """Writes down the reward of every step that enters a loss, in a file for each rank."""

    def update(self, batch, context):
        def loss(steps):
            losses = -Predictor(self.policy, context).predict(batch, steps).log_probs
            if losses.requires_grad:
                counted = batch.rewards[steps][batch.real[steps]]
                with open(f"tally-{os.environ['RANK']}", "a") as file:  # noqa: PTH123
                    print(*counted.int().tolist(), file=file)
            return {"loss": losses}

        fit(context, self.config, loss)
