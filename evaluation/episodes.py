"""`headrace eval`: scores a checkpoint, and in a game each of its sides against an opponent."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..agents.config import ActorCriticConfig
from ..agents.factory import make_policy
from ..agents.local_inference import decode_weights
from ..agents.spec import RunSpec, Sides
from ..agents.starting import take_over
from ..core.credentials import check_revealed, mask
from ..core.errors import ConfigError, CorruptError
from ..core.settings import Raw, merge, validate
from ..core.spaces import GLOBAL_STATE, NO_ENV, EnvConfig, Group, Spaces
from ..core.stopping import Stop
from ..envs.factory import find_spaces
from ..envs.procgen import held_out
from ..experiment.checks import difference_for_policy
from ..experiment.config import config_class, read_loosely
from ..experiment.sources import read_source
from ..nets.tensors import pack_state
from ..runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from ..runs.folder import CHECKPOINTS, CONFIG
from ..runs.progress import UNWRAPPED_RETURN, EpisodeMeans, returns_by_policy
from ..runs.remote import readable
from .playing import Contestant, EpisodePlayer, Match, Played

_RANDOM = "random"
_RESULTS = {1.0: "wins", 0.5: "draws", 0.0: "losses"}


@dataclass(frozen=True)
class Evaluation:
    """What an evaluation is asked for."""

    folder: Path
    checkpoint: str
    episodes: int
    max_steps: int
    greedy: bool
    held_out: bool
    seed: int
    video: Path | None
    changes: Raw
    """Changes to the run's `env` settings."""
    threads: int | None = None
    against: str | None = None
    """The opponent in a game: `random`, a run folder, or a checkpoint's folder."""
    opening: int | None = None
    """How many of each agent's first moves are random."""


def evaluate(
    wanted: Evaluation, stop: Stop, expect: Callable[[float], None] = lambda seconds: None
) -> dict[str, Any]:
    """Returns the result. `expect` hears the most seconds that each piece of work may take."""
    checkpoint = find_checkpoint(wanted.folder, wanted.checkpoint)
    spec = checkpoint.state.spec
    config = _env_config(wanted, spec)
    if spec.env.id == NO_ENV:
        checkpoint = _fitted_to(config, checkpoint)
        spec = checkpoint.state.spec
    if not spec.spaces.policies and (wanted.against or wanted.opening):
        raise ConfigError(f"--against and --opening are for games, and {config.id} has one agent.")
    # Against itself, the mean return of a zero-sum game is 0 however it plays.
    against = wanted.against or (_RANDOM if spec.self_play else None)
    other = (
        _read_opponent(readable(against), spec.spaces) if against and against != _RANDOM else None
    )
    # Two greedy policies would play the same game every time.
    opening = int(bool(other) and wanted.greedy) if wanted.opening is None else wanted.opening
    player = EpisodePlayer(
        Contestant(checkpoint),
        config,
        _grouped_for_both(spec.spaces, other.state.spec.spaces) if other else spec.spaces,
        wanted.seed,
        wanted.greedy,
        wanted.max_steps,
        stop,
        opening=opening,
        video=wanted.video and wanted.video.absolute(),  # an environment may change folder
        threads=wanted.threads,
        expect=expect,
    )
    extra: dict[str, Any] = {}
    if against:
        opponent = Contestant(other) if other else None
        played, results = _play_each_side(player, wanted.episodes, opponent)
        extra = {"against": str(other.path) if other else against, "opening": opening, **results}
    else:
        played = list(player.play(wanted.episodes))
        if unwrapped := [t for each in played if (t := each.episode.unwrapped_total) is not None]:
            extra = {UNWRAPPED_RETURN: statistics.fmean(unwrapped)}
        if spec.spaces.policies:
            by_policy = EpisodeMeans(window=None)
            by_policy.add(returns_by_policy(each.episode.returns, spec.spaces) for each in played)
            extra |= {"policies": by_policy.means()}
    returns = tuple(each.episode.total for each in played)
    info = EpisodeMeans(window=None)
    info.add(each.episode.info for each in played)
    return {
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(each.episode.length for each in played),
        "episodes": len(returns),
        "cut_short": sum(each.is_cut_short for each in played),
        "greedy": wanted.greedy,
        "env": mask(config.model_dump(mode="json", include={"id", "args"})),
        "checkpoint": str(checkpoint.path),
        "updates": checkpoint.state.counters.updates,
        "stage": checkpoint.state.counters.stage,
        "info": info.means(),
        "info_share": info.shares(),
        **extra,
        "returns": returns,
    }


def _env_config(wanted: Evaluation, spec: RunSpec) -> EnvConfig:
    if others := wanted.changes.keys() - {"env"}:
        raise ConfigError(f"Here --set changes only the keys under env, not {min(others)!r}.")
    raw = merge({"env": spec.env.model_dump()}, wanted.changes)
    check_revealed(raw)
    config = validate(EnvConfig, raw["env"], "env")
    if config.frame_stack != spec.env.frame_stack:
        raise ConfigError("env.frame_stack is part of the network, and cannot be changed.")
    if not wanted.held_out:
        return config
    trained = read_loosely(read_source(str(wanted.folder / CONFIG)))
    return held_out([*trained.stage_envs(), spec.env, config])


def _fitted_to(config: EnvConfig, clone: Checkpoint) -> Checkpoint:
    """Adapts a clone whose spaces came from its data to an environment, which has other bounds."""
    if config.id == NO_ENV:
        return clone
    old = clone.state.spec
    spaces = find_spaces(config)
    if found := difference_for_policy(old.spaces, spaces):
        raise ConfigError(
            f"The run took other spaces from its data than {config.id} has: {found}. Clone again, "
            "with that `env`."
        )
    if config_class(old.agent_type).policy_kind != ActorCriticConfig.policy_kind:
        return clone
    new = old.model_copy(update={"spaces": spaces})
    policy = make_policy(new, torch.device("cpu"))
    take_over(policy, decode_weights(clone.tensors["policy"]), old)
    weights = {name: each.contiguous() for name, each in pack_state(policy.state_dict()).items()}
    state = clone.state.model_copy(update={"spec": new})
    return Checkpoint(clone.path, state, {"policy": safetensors.torch.save(weights)})


def _play_each_side(
    player: EpisodePlayer, episodes: int, opponent: Contestant | None
) -> tuple[list[Played], dict[str, Any]]:
    """Returns the episodes, with our own side's returns, and the wins, draws and losses.

    Every side gets the same seeds and openings, so that luck cancels out.
    """
    spec = player.contestant.spec
    sides = Sides(spec.spaces, spec.self_play)
    played = []
    by_side = {}
    for side in range(sides.count):
        counts: Counter[str] = Counter()
        share = len(range(side, episodes, sides.count))
        for each in player.play(share, Match(opponent, sides, side)):
            own_return, _ = sides.returns(each.episode.returns, side)
            played.append(each._replace(episode=each.episode._replace(total=own_return)))
            counts[_RESULTS[sides.score(each.episode.returns, side)]] += 1
        agents = ", ".join(agent for agent, its in sides.of_agent.items() if its == side)
        by_side[agents] = {kind: counts[kind] for kind in _RESULTS.values()}
    totals = {kind: sum(own[kind] for own in by_side.values()) for kind in _RESULTS.values()}
    return played, {**totals, "sides": by_side}


def _read_opponent(path: Path, spaces: Spaces) -> Checkpoint:
    is_checkpoint = path.absolute().parent.name == CHECKPOINTS
    try:
        other = read_checkpoint(path) if is_checkpoint else find_checkpoint(path)
    except (ConfigError, CorruptError, OSError) as error:
        raise ConfigError(f"--against takes {_RANDOM}, a run or a checkpoint. {error}") from None
    ours, theirs = (each.map(_without_state) for each in (spaces, other.state.spec.spaces))
    if found := ours.difference(theirs, "here", "there"):
        raise ConfigError(f"{path} was trained on another game: {found}. Change --against.")
    return other


def _without_state(spaces: Spaces) -> Spaces:
    seen = {name: part for name, part in spaces.observations.items() if name != GLOBAL_STATE}
    return spaces.model_copy(update={"observations": seen})


def _grouped_for_both(ours: Spaces, theirs: Spaces) -> Spaces:
    """Splits our groups of agents, so that each has one policy in the other run too."""
    their_policy = {agent: name for name, own in theirs.policies.items() for agent in own.agents}
    groups: dict[str, Group] = {}
    for name, group in ours.policies.items():
        parts = defaultdict(list)
        for agent in group.agents:
            parts[f"{name}/{their_policy[agent]}"].append(agent)
        groups |= {
            key: Group(agents=tuple(each), spaces=group.spaces) for key, each in parts.items()
        }
    return ours.model_copy(update={"policies": groups})
