"""The one loop that steps environments with a policy: in training, evaluation and recording."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..agents.fields import EVALUATION, EndedEpisode
from ..agents.inference import CURRENT, Policies, PolicyRunner
from ..agents.later_goals import LaterGoals
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.vitals import ACTOR_ACTIVITIES, TimeSplit
from ..envs.rows import Arrays, Environments, Episode, Step, select
from ..runs.progress import LENGTH, POLICY_RETURN, UNWRAPPED_RETURN, returns_by_policy
from .recorders import RECORDERS, Recorder, Trajectory
from .seating import OpponentSampler, Seating


class Rollout:
    def __init__(
        self,
        envs: Environments,
        seating: Seating,
        recorders: Mapping[str, Recorder] = {},
        greedy: bool = False,
        clock: TimeSplit | None = None,
    ) -> None:
        """Takes the first observations. `recorders` record the current team's moves, by policy."""
        self._envs = envs
        self._seating = seating
        self._recorders = recorders
        self._greedy = greedy
        self._clock = clock or TimeSplit(ACTOR_ACTIVITIES)
        self.last_step: Step = envs.receive()
        self.match_metrics: list[Mapping[str, float]] = []
        """What the seating has to say of each episode that the last step ended."""

    def step(self) -> list[Trajectory]:
        """Acts for the rows that are ready, and returns the trajectories that this completes."""
        self._clock.begin("inference")
        for policy, (ids, frames, _) in self.last_step.rows.items():
            if len(evaluating := self.last_step.evaluating):
                chosen = np.isin(ids, evaluating)
                self._act(policy, ids[chosen], select(frames, chosen), True, None)
                ids, frames = ids[~chosen], select(frames, ~chosen)
            if len(ids):
                self._act(policy, ids, frames, self._greedy, self._recorders.get(policy))
        self._clock.begin("environment")
        self.last_step = step = self._envs.receive()
        self._clock.begin("other")
        finished = []
        with np.errstate(all="ignore"):  # whatever the environment set. The learner checks values
            for policy, recorder in self._recorders.items():
                finished += recorder.add_outcomes(step.rows[policy]) if policy in step.rows else []
        self.match_metrics = self._seating.after_step(step)
        return finished

    def _act(
        self, policy: str, ids: Array, frames: Arrays, greedy: bool, recorder: Recorder | None
    ) -> None:
        for part in self._seating.act(policy, ids, frames, greedy):
            self._envs.send(policy, part.ids, part.actions)
            if part.team == CURRENT and part.moves and recorder:
                recorder.add_moves(part.ids, part.frames, part.moves)


class Experience(NamedTuple):
    """What an actor has gathered, to send to the learner."""

    trajectories: list[Trajectory]
    episodes: list[tuple[int, EndedEpisode]]
    """The episodes to report, each with the number of its copy."""


class TrainingRollout:
    """An actor's rollout: it explores, records every policy, and keeps the episodes to report."""

    def __init__(
        self,
        spec: RunSpec,
        envs: Environments,
        policies: Policies,
        ticket: int,
        seed: int,
        actor: str,
        clock: TimeSplit,
    ) -> None:
        self._spec = spec
        self._clock = clock
        self._gathered = Experience([], [])
        self._recorders = {}
        self._later_goals = spec.hindsight and LaterGoals[Trajectory](spec.hindsight.horizon, seed)
        self._reported = range(spec.actor.envs)
        self._exploration_of = np.arange(spec.copies)
        """Each copy explores with this one of the policy's `actor.envs` settings."""
        if spec.env.is_remote:  # a lone simulator begins in the middle of the range
            self._exploration_of = (self._exploration_of + spec.actor.envs // 2) % spec.actor.envs
        self._team: dict[str, PolicyRunner] = {}
        team = self._team
        for name, own in spec.policies.items():
            inference = policies.get(name)
            settings = inference.acting_settings(spec.actor.envs, ticket)
            self._exploration, self._reported, extras = settings
            exploration = select(self._exploration, self._exploration_of)
            agents = spec.spaces.rows_in_a_copy(name)
            by_row = {key: by_copy.repeat(agents, 0) for key, by_copy in exploration.items()}
            team[name] = runner = PolicyRunner(inference, own, spec.rows_of(name), by_row)
            self._recorders[name] = RECORDERS[spec.plan.recorder](own, name, runner, extras, actor)
        seating = (
            OpponentSampler(spec, spec.self_play, policies, team, seed)
            if spec.self_play
            else Seating(spec.spaces, spec.copies, team, seed)
        )
        self._rollout = Rollout(envs, seating, self._recorders, clock=clock)

    def __len__(self) -> int:
        """Returns how many finished trajectories, or blocks of them, have not been taken."""
        return len(self._gathered.trajectories)

    def step(self) -> Step:
        """Takes one step, with whatever weights the policies have now."""
        steps_before = self._recorded_steps()
        finished = self._rollout.step()
        if held := self._later_goals:
            finished = [done for new in finished for done in held.add(new.row, new.fields, new)]
        self._gathered.trajectories.extend(finished)
        self._gathered.episodes.extend(self._episodes_to_report())
        self._clock.steps += self._recorded_steps() - steps_before
        if self._spec.env.is_remote:
            self._rotate_exploration()
        return self._rollout.last_step

    def _rotate_exploration(self) -> None:
        """Gives a simulator the next setting in each episode, so that even one covers them all."""
        if ended := [e.copy for e in self._rollout.last_step.episodes if not e.is_evaluation]:
            ids = np.array(ended)
            self._exploration_of[ids] = (self._exploration_of[ids] + 1) % self._spec.actor.envs
            self._team[""].explore(ids, select(self._exploration, self._exploration_of[ids]))

    def take(self, count: int | None = None) -> Experience:
        """Returns the oldest finished trajectories, or all, with the episodes that have ended."""
        trajectories, episodes = self._gathered
        self._gathered = Experience(trajectories[count:] if count else [], [])
        return Experience(trajectories[:count], episodes)

    def _recorded_steps(self) -> int:
        return sum(recorder.steps for recorder in self._recorders.values())

    def _episodes_to_report(self) -> Iterator[tuple[int, EndedEpisode]]:
        rollout = self._rollout
        for episode, of_match in zip(
            rollout.last_step.episodes, rollout.match_metrics, strict=True
        ):
            shows_skill = int(self._exploration_of[episode.copy]) in self._reported
            if (shows_skill or episode.is_evaluation) and math.isfinite(episode.total):
                metrics = {**self._metrics_of(episode), **of_match}
                yield episode.copy, EndedEpisode(self._spec.stage, episode.total, metrics)

    def _metrics_of(self, episode: Episode) -> dict[str, float]:
        returns = returns_by_policy(episode.returns, self._spec.spaces)
        unwrapped = episode.unwrapped_total
        has_unwrapped = unwrapped is not None and math.isfinite(unwrapped)
        return {
            LENGTH: episode.length,
            **({EVALUATION: 1} if episode.is_evaluation else {}),
            **({UNWRAPPED_RETURN: unwrapped or 0.0} if has_unwrapped else {}),
            **{POLICY_RETURN + policy: total for policy, total in returns.items()},
            **{f"info/{name}": value for name, value in episode.info.items()},
        }
