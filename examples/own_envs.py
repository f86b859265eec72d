"""These small environments are of the kinds that users bring. The YAML files here train them."""

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class Recall(gymnasium.Env):
    """A cue is shown at the first step, and must be named `delay` steps later, for a reward of 1.

    Without a recurrent state, the best mean return is 1 / cues.
    """

    def __init__(self, cues=4, delay=9):
        self.cues, self.delay = cues, delay
        self.blank, self.question = cues, cues + 1
        self.observation_space = spaces.Discrete(cues + 2)
        self.action_space = spaces.Discrete(cues)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(self.cues))
        self.time = 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.delay
        observation = self.question if self.time == self.delay else self.blank
        return observation, float(is_over and action == self.cue), is_over, False, {}


class Courier(gymnasium.Env):
    """A courier gets 1 for taking the right parcel to the customer, and then gets a new order.

    An episode has 40 steps, and each wrong parcel costs 0.2. An action that its mask forbids
    raises, so a run with no failures has never taken one.
    """

    def __init__(self, size=5, parcels=3):
        self.size, self.parcels = size, parcels
        self.action_space = spaces.Dict(
            move=spaces.Discrete(len(MOVES)),
            hand=spaces.Dict(parcel=spaces.Discrete(parcels + 1), ring=spaces.MultiBinary(1)),
        )
        self.observation_space = spaces.Dict(
            way=spaces.Box(-1, 1, (2,), np.float32),
            order=spaces.Dict(parcel=spaces.Discrete(parcels), is_deaf=spaces.MultiBinary(1)),
        )

    def _new_order(self):
        self.customer = self.np_random.integers(self.size, size=2)
        self.parcel, self.is_deaf = self.np_random.integers([self.parcels, 2])

    def _observe(self):
        way = (self.customer - self.place) / (self.size - 1)
        order = {"parcel": self.parcel, "is_deaf": np.array([self.is_deaf], np.int8)}
        return {"way": way.astype(np.float32), "order": order}

    def action_masks(self):
        reached = self.place + MOVES
        is_there = bool((self.place == self.customer).all())
        return {
            "move": ((reached >= 0) & (reached < self.size)).all(1),
            "hand": {"parcel": [True] + [is_there] * self.parcels, "ring": [is_there]},
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(self.size, size=2)
        self.time = 0
        self._new_order()
        return self._observe(), {}

    def step(self, action):
        allowed, move = self.action_masks(), action["move"]
        parcel, rings = action["hand"]["parcel"], bool(action["hand"]["ring"][0])
        hand = allowed["hand"]
        if not (allowed["move"][move] and hand["parcel"][parcel] and rings <= hand["ring"][0]):
            raise ValueError(f"{action} is forbidden here")
        reward = 0.0
        if parcel:  # the bell must be rung for exactly those who can hear it
            reward = 1.0 if parcel - 1 == self.parcel and rings != self.is_deaf else -0.2
        if reward > 0:
            self._new_order()
        self.place = self.place + MOVES[move]
        self.time += 1
        return self._observe(), reward, False, self.time == 40, {}


class CourierWithMap(gymnasium.ObservationWrapper):
    """This wrapper adds an image of the town to the observation."""

    def __init__(self, env, pixels=64):
        super().__init__(env)
        self.pixels = pixels
        image = spaces.Box(0, 255, (pixels, pixels, 3), np.uint8)
        self.observation_space = spaces.Dict({**env.observation_space, "map": image})

    def observation(self, observation):
        town = self.unwrapped
        cell = self.pixels // town.size
        image = np.zeros((self.pixels, self.pixels, 3), np.uint8)
        for channel, (row, column) in enumerate((town.place * cell, town.customer * cell)):
            image[row : row + cell, column : column + cell, channel] = 255
        return {**observation, "map": image}


class HideVelocity(gymnasium.ObservationWrapper):
    """This wrapper leaves Pendulum only the cosine and the sine of its angle."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-1, 1, (2,))

    def observation(self, observation):
        return observation[:2]


gymnasium.register("Recall-v0", Recall)
gymnasium.register("Courier-v0", Courier)
