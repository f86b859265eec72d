"""Small environments whose every transition can be worked out by hand."""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class Counting(gymnasium.Env):
    """Observes (episode, step, last action). Even episodes end at step 3, odd ones are cut at 5."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self):
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        observation = np.array([self.episode, self.time, action], np.float32)
        terminated = self.episode % 2 == 0 and self.time == 3
        return observation, 10.0 * self.episode + self.time, terminated, self.time == 5, {}


class CountingBox(Counting):
    """With two continuous actions, of which it observes the sum."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def step(self, action):
        return super().step(action.sum())


class Noise(gymnasium.Env):
    """Frames that do not compress, so that a queue which grew would show in memory."""

    observation_space = gymnasium.spaces.Box(0, 255, (3, 40, 40), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, trouble=None):
        self.trouble, self.time = trouble, 0

    def _frame(self):
        return self.np_random.integers(0, 256, (3, 40, 40), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action):
        assert action in (-1, 0, 1)
        self.time += 1
        reward = 0.0
        if self.time > 200:
            match self.trouble:
                case "raise":
                    raise RuntimeError("the simulator caught fire")
                case "hang":
                    print("hanging now")
                    time.sleep(600)
                case "nan":
                    reward = np.nan
        return self._frame(), reward, self.time % 10 == 0, False, {}


class Camera(Noise):
    action_space = gymnasium.spaces.Dict(
        steer=gymnasium.spaces.Box(-3, 3, (1,)), pedals=gymnasium.spaces.Box(0, 1, (2,))
    )

    def step(self, action):
        assert action in self.action_space
        return super().step(0)


class Grid(gymnasium.Env):
    """Observes random values within the bounds of the Box that it is given."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, shape, dtype, low=0, high=255):
        self.observation_space = gymnasium.spaces.Box(low, high, tuple(shape), np.dtype(dtype))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class Dawdling(gymnasium.Wrapper):
    """CartPole. It is slow in the one actor that first steps it and so makes the file $DAWDLER."""

    is_slow = None

    def __init__(self, **args):
        super().__init__(CartPoleEnv(**args))

    def step(self, action):
        if Dawdling.is_slow is None:
            try:
                Path(os.environ["DAWDLER"]).touch(exist_ok=False)
                Dawdling.is_slow = True
            except (KeyError, FileExistsError):
                Dawdling.is_slow = False
        time.sleep(0.01 * Dawdling.is_slow)
        return super().step(action)


class Told(Grid):
    """Has a mission beside its grid, as MiniGrid does."""

    def __init__(self, **args):
        super().__init__(**args)
        spaces = {"image": self.observation_space, "mission": gymnasium.spaces.Text(9)}
        self.observation_space = gymnasium.spaces.Dict(spaces)


class Scripted(gymnasium.Env):
    """Has the spaces that it is given, observes its script in turn, and keeps its last action."""

    def __init__(self, observation_space, action_space, script=None, masks=None, by="info"):
        self.observation_space, self.action_space = observation_space, action_space
        self.script, self.masks, self.by = script, masks, by
        if masks and by == "method":
            self.action_masks = lambda: self.masks[self.time]

    def _seen(self):
        observation = self.script[self.time] if self.script else self.observation_space.sample()
        by_info = self.masks and self.by == "info"
        return observation, {"action_mask": self.masks[self.time]} if by_info else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._seen()

    def step(self, action):
        assert self.action_space.contains(action), action
        Scripted.last_action = action
        self.time += 1
        observation, info = self._seen()
        return observation, 0.0, False, self.time == 2, info


class Fragile(gymnasium.Env):
    """Observes (step, a number drawn from its seed, process id, whether torch is loaded).

    Action 1 brings on its trouble, and action 2 ends the episode. It cannot be built while the
    file `blocker` exists.
    """

    observation_space = gymnasium.spaces.Box(0, np.inf, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, trouble="raise", blocker=None):
        if blocker and Path(blocker).exists():
            raise OSError("no licence is free")
        self.trouble, self.time = trouble, 0

    def _seen(self):
        return [self.time, self.drawn, os.getpid(), "torch" in sys.modules]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.trouble == "reset" and self.time:
            raise RuntimeError("the simulator will not restart")
        self.time, self.drawn = 0, self.np_random.random()
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        match self.trouble if action == 1 else None:
            case "raise":
                raise RuntimeError("the simulator caught fire")
            case "sleep":
                time.sleep(600)
            case "dawdle":
                print("dawdling", flush=True)
                for _ in range(10):
                    time.sleep(0.01)
            case "crash":
                os._exit(7)
            case "spin in C":  # holds the interpreter's lock, and never looks at signals
                print("spinning", flush=True)
                sum(itertools.repeat(0))
            case "sleep in C":
                ctypes.PyDLL(None).sleep(600)
            case type() as error:
                raise error
        return self._seen(), 1.0, action == 2, False, {}


class Broken(Counting):
    def step(self, action):
        raise RuntimeError("the simulator has no licence")


class Scale(gymnasium.RewardWrapper):
    def __init__(self, env, times=1, plus=0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return reward * self.times + self.plus


gymnasium.register("Scripted-v0", Scripted)
gymnasium.register("Fragile-v0", Fragile)
gymnasium.register("Broken-v0", Broken)
gymnasium.register("Counting-v0", Counting)
gymnasium.register("CountingBox-v0", CountingBox)
gymnasium.register("Camera-v0", Camera)
gymnasium.register("Grid-v0", Grid, max_episode_steps=3)
gymnasium.register("Noise-v0", Noise)
gymnasium.register("Told-v0", Told, max_episode_steps=3)
gymnasium.register("Dawdling-v0", lambda **args: Dawdling(**args))


class Shop(gymnasium.Env):
    """Action 1 sells. An episode has `days` steps, and its last `info` holds all kinds of value."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, days=4, price=1):
        self.days, self.price = days, price

    def reset(self, *, seed=None, options=None):
        self.day = self.sold = 0
        return np.zeros(1, np.float32), {"at_reset": 1}

    def step(self, action):
        self.day += 1
        self.sold += int(action)
        info = {"sold": np.int16(self.sold), "open": np.True_, "cost": {"day": self.day}}
        info |= {"name": "text", "shelves": np.ones(3), "lost": float("nan")}
        return np.zeros(1, np.float32), self.price * int(action), self.day == self.days, False, info


gymnasium.register("Shop-v0", Shop)


class Spaced(gymnasium.Env):
    """Random observations of the named spaces, with a reward for the first action."""

    def __init__(self, kind):
        s = gymnasium.spaces
        box, steer = s.Box(-5, 50, (3,), np.float64), s.Box(np.float32([-2, 0]), np.float32([4, 9]))
        parts = {"state": box, "action": s.Discrete(3, start=-1), "secret": s.Box(0, 1, (2,))}
        inner = {"cells": s.Box(2, 40, (5, 5, 2), np.int16), "bits": s.MultiBinary(3)}
        many = {
            "pick": s.MultiDiscrete([2, 3], start=[5, 0]),
            "bits": s.MultiBinary(2),
            "go": steer,
        }
        self.observation_space, self.action_space = {
            "pixels": (s.Box(0, 255, (3, 40, 44), np.uint8), s.Discrete(5, start=2)),
            "steering": (s.Dict(parts), steer),
            "counting": (
                box,
                s.Dict(free=s.Box(-np.inf, 0.1, (2,)), whole=s.Box(-3, 9, (2,), int)),
            ),
            "choosing": (s.Dict(parts | {"action_mask": s.MultiBinary(4)}), s.Discrete(4)),
            "everything": (s.Dict(parts | {"inner": s.Dict(inner)}), s.Dict(many)),
        }[kind]

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


gymnasium.register("Spaced-v0", Spaced, max_episode_steps=5)


def says_yes(action):
    """Whether a discrete action is 1, or a continuous one positive."""
    return bool(np.ravel(action)[0] > 0)


class Cue(gymnasium.Env):
    """Pays 1 for an action with the sign of the cue, but a step later, so values must be learnt.

    Chance earns 0.5.
    """

    def __init__(self, continuous=False, size=3):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (size,))
        self.action_space = gymnasium.spaces.Discrete(2)
        if continuous:
            self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def _show(self, cue, was_right):
        return np.pad(np.float32([cue, was_right]), (0, self.observation_space.shape[0] - 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.was_right = self.np_random.choice([-1, 1]), None
        return self._show(self.cue, 0), {}

    def step(self, action):
        if self.was_right is None:
            self.was_right = says_yes(action) == (self.cue > 0)
            return self._show(0, 2 * self.was_right - 1), 0.0, False, False, {}
        return self._show(0, 0), float(self.was_right), True, False, {}


class Lamp(gymnasium.Env):
    """Pays 1 at the second step for naming the half of the image that was lit at the first."""

    observation_space = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, self.is_dark = self.np_random.integers(2), False
        image = np.zeros((36, 36, 1), np.uint8)
        image[18 * self.half : 18 * self.half + 18] = 255
        return image, {}

    def step(self, action):
        is_last, self.is_dark = self.is_dark, True
        reward = float(is_last and action == self.half)
        return np.zeros((36, 36, 1), np.uint8), reward, is_last, False, {}


class Lagging(Counting):
    """Its first copy to be stepped anywhere makes the file `marker`, and is slow from then on."""

    is_slow = None

    def __init__(self, marker):
        super().__init__()
        self.marker = Path(marker)

    def step(self, action):
        if self.is_slow is None:
            try:
                self.marker.touch(exist_ok=False)
                self.is_slow = True
            except FileExistsError:
                self.is_slow = False
        time.sleep(0.05 * self.is_slow)
        return super().step(action)


class Careless(Counting):
    """Shows `junk` as the observation of a terminal step."""

    def __init__(self, junk):
        super().__init__()
        self.junk = junk

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return self.junk if terminated else observation, reward, terminated, *rest


gymnasium.register("Cue-v0", Cue)
gymnasium.register("Lamp-v0", Lamp)
gymnasium.register("Lagging-v0", Lagging)
gymnasium.register("Careless-v0", Careless)
