"""An experiment holds every setting of a run, and is validated before anything starts."""

import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from ..agents.config import (
    BUFFER,
    DATASET,
    DEMONSTRATIONS,
    ORDERS,
    REPORTS,
    TABLE,
    AgentConfig,
    DataPlan,
    Schedule,
    table_of_policy,
    table_of_rank,
)
from ..agents.registry import BUILT_IN, built_in_config, nearest_built_in
from ..agents.spec import (
    ActorConfig,
    DatasetSpec,
    HindsightConfig,
    Lockstep,
    Patterns,
    RunSpec,
    SelfPlayConfig,
)
from ..core.protocol import split_address
from ..core.settings import (
    Count,
    NonNegativeInt,
    Raw,
    Settings,
    dump_yaml,
    group_of,
    merge,
    validate,
)
from ..core.spaces import NO_ENV, EnvConfig, Spaces
from ..envs.names import is_game
from ..nets.config import NetworkConfig
from ..offline.config import DatasetConfig
from ..offline.dataset import open_dataset
from ..offline.demonstrations import DemonstrationsConfig
from ..replay.config import ReplayConfig, TableConfig
from ..runs.loggers import LoggerConfig
from ..runs.migrations import upgrade_settings
from .job import CheckpointConfig, Curriculum, EvalConfig, Job, LearnerConfig, Stage

FLOAT_BYTES = 4
_MIN_ROWS_FOR_BLOCKS = 128
_MIN_BLOCKS = 8
"""A rank's batch, and an actor's unroll, make at least this many blocks for shards to share."""
_MAX_BLOCK_BYTES = 256_000
"""A block's steps take about this much at most. Beyond it, the cost is in bytes, not in items."""

_ONLY_REMOTE = (
    *("listen", "observation_space", "action_space"),
    *("max_simulators", "max_steps_per_second", "backlog_bytes"),
)

_SIDE_TABLES: dict[DataPlan, Raw] = {
    BUFFER: {REPORTS: {"max_bytes": "16MB", "on_full": "drop-oldest"}},
    DATASET: {ORDERS: {"max_bytes": "1MB", "max_items": 1024}},
}

Policies = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")],
    Annotated[Patterns, BeforeValidator(lambda one: [one] if isinstance(one, str) else one)],
]


class Experiment(Settings):
    format: Literal[2] = 2
    """This is the version of the file's format."""
    env: EnvConfig
    curriculum: tuple[Stage, ...] = ()
    """Each of these stages overrides some of the environment's arguments, once it is due."""
    policies: Policies = {}
    """In a game, each policy lists its agents. Unlisted agents with equal spaces share a policy."""
    self_play: SelfPlayConfig = SelfPlayConfig()
    dataset: DatasetConfig | None = None
    demonstrations: DemonstrationsConfig | None = None
    hindsight: HindsightConfig = HindsightConfig()
    start_from: Path | None = None
    """The run starts with the policy of this run folder's best or last checkpoint."""
    steps: Count | None = 1_000_000
    """The run stops after the update that reaches this many steps. Null means no limit."""
    updates: Count | None = None
    """The run stops after this many updates."""
    target_return: float | None = None
    """The run stops when the last stage's mean return over 100 episodes reaches this."""
    seed: NonNegativeInt = 0
    """The seed is for the network and the actors. Runs repeat only with `learner.fixed_lag`."""
    network: NetworkConfig = NetworkConfig()
    actor: ActorConfig = ActorConfig()
    algorithm: AgentConfig = AgentConfig(type="")
    """`experiment_class` replaces this field's type with the agent's own config class."""
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    loggers: tuple[LoggerConfig, ...] = ()
    """Each logger is a name, or a `type` with `args`."""
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        self._check_remote()
        self._check_game()
        self._check_batch()
        self._check_burn_in()
        self._check_dataset()
        self._check_demonstrations()
        self._check_schedules()
        self._check_fixed_lag()
        self._check_acting()
        steps = self.algorithm.batch_steps
        check_table(
            self.replay, self.algorithm.plan, steps, steps // self.actor.unroll, self.learner.count
        )
        return self

    def _check_remote(self) -> None:
        env = self.env
        if not env.is_remote:
            for name in _ONLY_REMOTE:
                if getattr(env, name) != EnvConfig.model_fields[name].default:
                    raise ValueError(f"env.{name} is for outside simulators: set env.id to remote")
            return
        split_address(env.listen)
        own_loop = "outside simulators run their own loops"
        for setting, is_set, reason in (
            ("env.args", env.args, own_loop),
            ("env.wrappers", env.wrappers, own_loop),
            ("env.processes", env.processes, own_loop),
            ("actor.overlap", self.actor.overlap, own_loop),
            ("curriculum", self.curriculum, own_loop),
            (
                "actor.inference",
                self.actor.inference == "central",
                "an actor already batches all of its simulators, on actor.device",
            ),
            (
                "learner.fixed_lag",
                self.learner.fixed_lag is not None,
                "simulators never wait for the learner",
            ),
            (
                "eval.every_steps",
                self.eval.every_steps,
                "a simulator evaluates by marking an episode, as in begin(..., evaluation=True)",
            ),
        ):
            if is_set:
                raise ValueError(f"with env.id: remote, {reason}: remove {setting}")

    def _check_game(self) -> None:
        if not is_game(self.env.id):
            if self.policies or self.self_play.enabled or self.env.global_state:
                raise ValueError(
                    "policies, self_play and env.global_state are for a game of several agents: "
                    "set env.id to pettingzoo:MODULE"
                )
            return
        by_return = (self.target_return, *(stage.at_return for stage in self.curriculum))
        if self.self_play.enabled and any(target is not None for target in by_return):
            raise ValueError(
                "in self-play the mean return says nothing of skill: in place of target_return use "
                "eval.target_return, and in place of at_return, at_steps"
            )
        if self.learner.fixed_lag is not None and len(self.policies) > 1:
            raise ValueError(
                "each of several policies is updated whenever it has a batch, so timing decides "
                "their order: remove learner.fixed_lag"
            )

    def _check_dataset(self) -> None:
        if not self.dataset:
            if self.algorithm.plan == DATASET:
                raise ValueError("behaviour cloning needs dataset.path")
        elif self.algorithm.plan != DATASET:
            raise ValueError("only behaviour cloning trains on a dataset: set algorithm.type to bc")
        elif self.curriculum or self.target_return is not None:
            raise ValueError("a dataset gives no returns: remove curriculum and target_return")

    def _check_demonstrations(self) -> None:
        if not self.demonstrations:
            return
        if not self.algorithm.plan.is_replayed:
            raise ValueError(
                f"demonstrations join a replay buffer, and {self.algorithm.type} has none: set "
                "algorithm.type to sac or dqn, or clone them as a dataset and use start_from"
            )
        if is_game(self.env.id):
            raise ValueError("demonstrations are one agent's episodes, not a game's: remove them")
        if self.demonstrations.overrides and not self.env.is_remote:
            raise ValueError(
                "only outside simulators override actions: remove demonstrations.overrides"
            )

    def _check_fixed_lag(self) -> None:
        if self.learner.fixed_lag is None:
            return
        if not self.algorithm.plan.is_on_policy:
            raise ValueError(
                f"{self.algorithm.type} draws from a {self.algorithm.plan.name} as timing has it: "
                "remove learner.fixed_lag"
            )
        if self.algorithm.batch_steps % self.actor.steps_of_all:
            raise ValueError(
                f"with learner.fixed_lag, algorithm.batch_steps ({self.algorithm.batch_steps}) "
                "must be a multiple of actor.count x actor.envs x actor.unroll "
                f"({self.actor.steps_of_all})"
            )
        check_lossless(self.replay, "with learner.fixed_lag")

    def _check_acting(self) -> None:
        actor = self.actor
        if actor.inference == "local" and not actor.overlap:
            return
        setting = "actor.overlap" if actor.overlap else "actor.inference"
        if self.dataset:
            raise ValueError(f"no policy acts in a run on a dataset: remove {setting}")
        if self.learner.fixed_lag is not None:
            raise ValueError(
                f"with {setting}, timing decides which random numbers an environment gets: "
                "remove it, or learner.fixed_lag"
            )
        if actor.overlap and actor.envs < 2:
            raise ValueError("actor.overlap needs two halves: raise actor.envs")

    def _check_schedules(self) -> None:
        has_epochs = self.dataset and self.dataset.epochs
        if self.steps or has_epochs or (self.updates and not self.algorithm.plan.is_replayed):
            return
        limit = "dataset.epochs" if self.dataset else "limit on steps"
        for name, value in self.algorithm:
            if isinstance(value, Schedule) and value.end is not None and not value.steps:
                raise ValueError(f"with no {limit}, algorithm.{name} needs its own `steps`")

    def _check_batch(self) -> None:
        algorithm = self.algorithm
        unroll = self.actor.unroll
        ranks = self.learner.count
        if algorithm.batch_steps % (unroll * ranks):
            times_ranks = f" times learner.count ({ranks})" if ranks > 1 else ""
            raise ValueError(
                f"algorithm.batch_steps ({algorithm.batch_steps}) must be a multiple of "
                f"actor.unroll ({unroll}){times_ranks}"
            )
        needs_sequences = algorithm.whole_trajectories or self.network.state_size
        if needs_sequences and algorithm.minibatch_steps % unroll:
            raise ValueError(
                f"with {algorithm.type} on this network, minibatches are whole trajectories: make "
                f"algorithm.minibatch_steps a multiple of actor.unroll ({unroll})"
            )

    def _check_burn_in(self) -> None:
        actor = self.actor
        if actor.burn_in and not self.network.state_size:
            raise ValueError("actor.burn_in is for a recurrent core: set network.memory too")
        if actor.burn_in and self.dataset:
            raise ValueError("a dataset has no stored states to refresh: remove actor.burn_in")
        if actor.burn_in > actor.unroll:
            raise ValueError(f"actor.burn_in may be at most actor.unroll ({actor.unroll})")

    @field_validator("loggers", mode="before")
    @classmethod
    def _wrap_single_logger(cls, written: object) -> object:
        return [written] if isinstance(written, str | dict) else written

    @property
    def title(self) -> str:
        return self.dataset.path if self.dataset else self.env.id

    def as_stored(self) -> Raw:
        """Returns every setting, so that none falls back to a changed default when it is read."""
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        return dump_yaml(self.as_stored())

    def stage_envs(self) -> list[EnvConfig]:
        curriculum = Curriculum(self.curriculum)
        return [curriculum.env_at(stage, self.env) for stage in range(len(self.curriculum) + 1)]

    def spec(self, spaces: Spaces) -> RunSpec:
        size = None
        if self.dataset:
            data = open_dataset(self.dataset)
            size = DatasetSpec(
                episodes=data.episodes,
                steps=data.steps,
                held_out=self.dataset.held_out_of(data.episodes),
                columns=self.dataset.columns(),
            )
        lockstep = None
        if (lag := self.learner.fixed_lag) is not None:
            unrolls = self.algorithm.batch_steps // self.actor.steps_of_all
            lockstep = Lockstep(lag=lag, unrolls=unrolls, ranks=self.learner.count)
        agent = self.algorithm.model_dump(mode="json")
        return RunSpec(
            env=self.env,
            spaces=spaces,
            network=self.network,
            actor=self.actor,
            gamma=self.algorithm.gamma,
            seed=self.seed,
            dataset=size,
            agent=agent,
            sends_values=self.algorithm.needs_acting_values and not self.dataset,
            block=self._block(spaces),
            lockstep=lockstep,
            self_play=self.self_play if self.self_play.enabled else None,
            hindsight=self.hindsight if self.hindsight.enabled else None,
            has_demonstrations=bool(self.demonstrations),
            keeps_overrides=bool(self.demonstrations and self.demonstrations.overrides),
        )

    def _block(self, spaces: Spaces) -> int:
        """Returns how many trajectories travel as one item, which spares Python's work on each.

        Only a queue has blocks, since a buffer samples single trajectories. A table with a setting
        that counts trajectories has none either.
        """
        table = self.replay.all_tables[TABLE]
        is_counted = table.max_items or table.min_size > 1 or table.samples_per_insert
        rows = self.actor.envs * min(map(spaces.rows_in_a_copy, spaces.policy_names))
        is_wanted = self.algorithm.plan.is_on_policy and rows >= _MIN_ROWS_FOR_BLOCKS
        if not is_wanted or is_counted or self.env.is_remote:
            return 1
        of_a_rank = self.algorithm.batch_steps // self.actor.unroll // self.learner.count
        frames = self.actor.unroll + self.env.frame_stack
        fitting = _MAX_BLOCK_BYTES // (frames * step_bytes(spaces))
        largest = min(fitting, min(rows, of_a_rank) // _MIN_BLOCKS)
        whole = (
            math.gcd(of_a_rank, self.actor.envs)
            if self.learner.fixed_lag is not None
            else of_a_rank
        )
        return next((size for size in range(largest, 1, -1) if whole % size == 0), 1)

    def job(self, spaces: Spaces, folder: Path, resume: bool = False) -> Job:
        table = self.replay.all_tables[TABLE]
        return Job(
            spec=self.spec(spaces),
            algorithm=self.algorithm,
            learner=self.learner,
            checkpoint=self.checkpoint,
            curriculum=Curriculum(self.curriculum),
            steps=self.steps,
            updates=self.updates,
            target_return=self.target_return,
            dataset=self.dataset,
            demonstrations=self.demonstrations,
            start_from=self.start_from,
            folder=folder,
            resume=resume,
            evaluation=self.eval,
            loggers=self.loggers,
            priority_exponent=table.priority_exponent if table.sampler == "prioritized" else 0,
        )


def step_bytes(spaces: Spaces) -> int:
    """Returns the size of one step's observations and actions, for the policy with the most."""
    return max(
        sum(math.prod(p.shape) * np.dtype(p.dtype).itemsize for p in own.observations.values())
        + sum(FLOAT_BYTES * math.prod(head.shape) for head in own.actions.values())
        for own in spaces.each
    )


def config_class(agent: str) -> type[AgentConfig]:
    """Returns an agent's settings class. Only a user's own agent makes this import torch."""
    if agent in BUILT_IN:
        return built_in_config(agent)
    from ..agents.agent import agent_class

    return agent_class(agent).config_type


@functools.cache
def experiment_class(algorithm: type[AgentConfig]) -> type[Experiment]:
    return create_model("Experiment", __base__=Experiment, algorithm=(algorithm, ...))


class _UncheckedExperiment(Experiment):
    """This experiment skips the checks between settings, which need the agent's own."""

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        return self


def read_loosely(raw: Raw) -> Experiment:
    """Validates only the settings that need neither the environment nor the agent's code."""
    own = {k: v for k, v in upgrade_settings(raw).items() if k not in ("algorithm", "network")}
    return validate(_UncheckedExperiment, merge({"env": {"id": NO_ENV}}, own))


def replay_config(raw: Raw) -> ReplayConfig:
    """Returns the replay server's tables, which it derives from the same file as the learner."""
    agent = nearest_built_in(group_of(raw, "algorithm"), "dataset" in raw)
    experiment = read_loosely(merge(table_defaults(agent.table, raw), raw))
    if len(experiment.policies) > 1:
        tables = with_split_table(experiment.replay, map(table_of_policy, experiment.policies))
        return with_side_tables(tables, agent.plan)
    if experiment.learner.fixed_lag is not None and experiment.learner.count > 1:
        ranks = range(experiment.learner.count)
        return with_split_table(experiment.replay, map(table_of_rank, ranks))
    return with_side_tables(experiment.replay, agent.plan, experiment.demonstrations)


def table_defaults(defaults: Raw, raw: Raw) -> Raw:
    """Nests an agent's table defaults at the place where the user's settings have that table."""
    if tables := group_of(group_of(raw, "replay"), "tables"):
        return {"replay": {"tables": {TABLE: defaults}}} if TABLE in tables else {}
    return {"replay": defaults}


def with_side_tables(
    config: ReplayConfig, plan: DataPlan, demonstrations: DemonstrationsConfig | None = None
) -> ReplayConfig:
    """Adds the tables for reports, orders and demonstrations, unless the user has set them."""
    side = {name: validate(TableConfig, raw) for name, raw in _SIDE_TABLES.get(plan, {}).items()}
    if demonstrations:
        # Draws are uniform, but a trajectory that cannot be used is given a priority of 0.
        side[DEMONSTRATIONS] = TableConfig(
            max_bytes=demonstrations.max_bytes, sampler="prioritized", on_full="drop-newest"
        )
    if not side:
        return config
    return config.model_copy(update={"tables": config.all_tables | side | config.tables})


def with_split_table(config: ReplayConfig, names: Iterable[str]) -> ReplayConfig:
    """Replaces the main table with copies under these names, which divide its bytes equally."""
    if not (table := config.all_tables.get(TABLE)):
        return config
    names = list(names)
    share = table.model_copy(update={"max_bytes": ByteSize(table.max_bytes // len(names))})
    others = {name: other for name, other in config.tables.items() if name != TABLE}
    return config.model_copy(update={"tables": others | dict.fromkeys(names, share)})


def check_table(config: ReplayConfig, plan: DataPlan, steps: int, items: int, ranks: int) -> None:
    """Raises ValueError unless the main table can serve batches of this many steps and items."""
    if (table := config.all_tables.get(TABLE)) is None:
        raise ValueError(f"training needs a table named {TABLE!r} in replay.tables")
    for bound, needed in (("max_steps", steps), ("max_items", items)):
        if (getattr(table, bound) or needed) < needed:
            raise ValueError(f"a batch can never fit: raise replay.{bound} to {needed} or more")
    if plan == BUFFER:
        _check_buffer(table, steps // items, items // ranks)
    elif table.sample_limit != 1:
        raise ValueError("each trajectory is used once: set replay.max_times_sampled to 1")
    elif plan == DATASET:
        check_lossless(config, "with a dataset")
    elif table.min_size > items // ranks:
        raise ValueError(
            f"replay.min_size must be at most a rank's share of a batch, {items // ranks}"
        )


def _check_buffer(table: TableConfig, unroll: int, share: int) -> None:
    if table.max_steps and table.max_steps < (needed := table.min_size * unroll):
        raise ValueError(
            f"replay.min_size can never be reached: raise replay.max_steps to {needed}"
        )
    if (ratio := table.samples_per_insert) and 2 * table.ratio_tolerance < share + ratio:
        raise ValueError(
            f"for such batches, raise replay.ratio_tolerance to {(share + ratio) / 2:g}"
        )


def check_lossless(config: ReplayConfig, when: str) -> None:
    """Raises ValueError if the main table could drop trajectories or hold them back."""
    if (table := config.all_tables.get(TABLE)) is None:
        return
    if table.full_policy != "block":
        raise ValueError(f"{when}, the table must lose nothing: set replay.on_full to block")
    for key in ("max_policy_lag", "max_age_seconds", "samples_per_insert", "min_size"):
        if getattr(table, key) != TableConfig.model_fields[key].default:
            raise ValueError(f"replay.{key} does not apply {when}")
