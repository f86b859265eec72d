"""The tutorial's environment is a shop that orders stock before it knows the day's demand."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

DAYS, SHELF = 28, 20


class Shop(gymnasium.Env):
    observation_space = Dict(stock=Box(0, SHELF), weekday=Discrete(7), demand=Box(0, np.inf))
    action_space = Discrete(11)

    def __init__(self, customers=3.0):
        self.customers = customers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.stock = self.sold = self.asked = 0
        return self._open(), {}

    def step(self, order):
        self.stock = min(SHELF, self.stock + int(order))
        sold = min(self.stock, self.demand)
        self.stock -= sold
        self.sold += sold
        self.asked += self.demand
        self.day += 1
        profit = 2.0 * sold - 1.0 * order - 0.3 * self.stock
        info = {"service_level": self.sold / max(1, self.asked)}
        return self._open(), profit, False, self.day == DAYS, info

    def _open(self):
        weekday = self.day % 7
        self.demand = self.np_random.poisson(self.customers * (2 if weekday >= 5 else 1))
        stock, demand = np.float32([[self.stock], [self.demand]])
        return {"stock": stock, "weekday": weekday, "demand": demand}


gymnasium.register("Shop-v0", Shop)
