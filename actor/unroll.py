"""Records steps as trajectories, one for each environment.

A trajectory of T steps has these fields, time first:

    observation         T + 1   the last is where the next trajectory starts
    action, log_prob    T       as the actor chose them
    policy_version      T       of the weights that chose
    reward              T       raw
    terminated, truncated   T
    discounted_return   T       a running sum, from which the learner scales rewards
    final_observation   one for each truncated step
    episode_return      one for each episode that ended
"""

from collections.abc import Iterator

import numpy as np

from ..envs.vector import Array, Step

_PER_STEP = {
    "action": np.int64,
    "log_prob": np.float32,
    "policy_version": np.int64,
    "reward": np.float32,
    "terminated": np.bool_,
    "truncated": np.bool_,
    "discounted_return": np.float32,
}


class Unroll:
    """Environment first and time second, so each trajectory is contiguous and compresses well."""

    def __init__(self, like: Array, length: int) -> None:
        count = len(like)
        self.length = length
        self.observations = np.empty((count, length + 1, *like.shape[1:]), like.dtype)
        self.fields: dict[str, Array] = {
            name: np.empty((count, length), dtype) for name, dtype in _PER_STEP.items()
        }
        self.finals: list[list[Array]] = [[] for _ in range(count)]
        self.returns: list[list[float]] = [[] for _ in range(count)]

    def trajectories(self) -> Iterator[dict[str, Array]]:
        for env, observations in enumerate(self.observations):
            finals = np.array(self.finals[env], observations.dtype)
            yield {
                "observation": observations,
                **{name: values[env] for name, values in self.fields.items()},
                "final_observation": finals.reshape(-1, *observations.shape[1:]),
                "episode_return": np.array(self.returns[env], np.float32),
            }


class Recorder:
    """Fills two unrolls in turn: a finished one is valid until the next is finished."""

    def __init__(self, observations: Array, length: int, gamma: float) -> None:
        self._unroll, self._spare = Unroll(observations, length), Unroll(observations, length)
        self._gamma, self._time = gamma, 0
        self._first = observations.copy()
        self._returns, self._discounted = np.zeros((2, len(observations)))

    def record(self, actions: Array, log_probs: Array, version: int, step: Step) -> Unroll | None:
        """Returns the unroll that this step completes, if it does."""
        unroll, time, fields = self._unroll, self._time, self._unroll.fields
        if time == 0:
            unroll.observations[:, 0] = self._first
            for finals, returns in zip(unroll.finals, unroll.returns, strict=True):
                finals.clear()
                returns.clear()
        self._returns += step.rewards
        self._discounted = self._gamma * self._discounted + step.rewards
        unroll.observations[:, time + 1] = step.observations
        fields["action"][:, time] = actions
        fields["log_prob"][:, time] = log_probs
        fields["policy_version"][:, time] = version
        fields["reward"][:, time] = step.rewards
        fields["terminated"][:, time] = step.terminated
        fields["truncated"][:, time] = step.truncated
        fields["discounted_return"][:, time] = self._discounted
        for env, observation in step.final_observations.items():
            unroll.finals[env].append(observation)
        for ended in np.flatnonzero(step.terminated | step.truncated):
            unroll.returns[ended].append(self._returns[ended])
            self._returns[ended] = self._discounted[ended] = 0
        self._time = (time + 1) % unroll.length
        if self._time:
            return None
        self._first = unroll.observations[:, -1]
        self._unroll, self._spare = self._spare, unroll
        return unroll
