"""Batched simulators in the styles that users bring, whose every step is known."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Clock(gymnasium.Env):
    """Copy n shows (n, episode, time). Its episodes last n + 2 steps, and even ones are cut off."""

    observation_space, action_space = Box(0, 99, (3,)), Discrete(2)

    def __init__(self, number=0):
        self.number = number

    def seen(self):
        return np.float32([self.number, self.episode, self.time])

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == self.number + 2
        is_cut = is_over and not self.number % 2
        return self.seen(), self.time + int(action) / 2, is_over and not is_cut, is_cut, {}


class Clocks(VectorEnv):
    """These are `Clock`s. Like a real simulator, it writes each result over the one before."""

    single_observation_space, single_action_space = Clock.observation_space, Clock.action_space

    def __init__(self, num_envs, mode="SameStep", declares=True, final="final_obs", device=None):
        self.num_envs, self.mode, self.final, self.device = num_envs, mode, final, device
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if declares else {}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.clocks = [Clock(number) for number in range(num_envs)]
        self.buffers = {}

    def out(self, name, values):
        values = np.array(values)
        if self.device:
            import torch

            values = torch.as_tensor(values, device=self.device)
        self.buffers.setdefault(name, values)[:] = values
        return self.buffers[name]

    def seen(self, name="seen"):
        return self.out(name, [clock.seen() for clock in self.clocks])

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"].tolist() if options else [True] * self.num_envs
        for clock, is_chosen in zip(self.clocks, mask, strict=True):
            if is_chosen:
                clock.reset(seed=seed)
        self.are_over = [False] * self.num_envs
        return self.seen(), {}

    def step(self, actions):
        assert type(actions) is type(self.buffers["seen"])
        results = []
        for clock, action, is_over in zip(self.clocks, actions, self.are_over, strict=True):
            assert not is_over or self.mode == "NextStep"
            results.append((clock.reset(), 0, False, False) if is_over else clock.step(action)[:4])
        _, rewards, terminated, truncated = zip(*results, strict=True)
        self.are_over = np.logical_or(terminated, truncated)
        info = {
            "success": self.out("success", terminated),
            "log": {"speed": self.out("log", [7])[0]},
        }
        if self.mode == "SameStep" and self.are_over.any():
            info |= {self.final: self.seen("final")} if self.final else {}
            self.reset(options={"reset_mask": self.are_over})
        flags = self.out("terminated", terminated), self.out("truncated", truncated)
        return self.seen(), self.out("rewards", np.float32(rewards)), *flags, info


class Lab(gymnasium.Env):
    """As in Isaac Lab, one Env holds all copies, on tensors, and gives no last observation.

    Its actions have no bounds, and the best is twice what it shows. Each build leaves a line.
    """

    single_observation_space = Dict(policy=Box(-1, 1, (1,)), critic=Box(-1, 1, (1,)))
    single_action_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, copies=24, builds=None):
        import torch

        self.torch, self.num_envs = torch, copies
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)
        if builds:
            with Path(builds).open("a") as file:
                print(os.getpid(), file=file)

    def draw(self):
        self.target = 2 * self.torch.rand(self.num_envs, 1) - 1
        return {"policy": self.target, "critic": self.target}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.draw(), {}

    def step(self, actions):
        self.time += 1
        rewards = -(actions - 2 * self.target).abs()[:, 0]
        is_over = self.torch.full((self.num_envs,), self.time % 5 == 0)
        return self.draw(), rewards, self.torch.zeros_like(is_over), is_over, {}


class Restarting(Clock):
    """This single environment resets itself in the step that ends an episode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, final=True):
        super().__init__()
        self.final = final

    def step(self, action):
        last, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            self.time = 0
            info = {"final_obs": last} if self.final else {}
        return self.seen(), reward, terminated, truncated, info


gymnasium.register("Lab-v0", Lab)
gymnasium.register("Clocks-v0", vector_entry_point=Clocks)
