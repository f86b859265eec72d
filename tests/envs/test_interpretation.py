"""What an array is taken to mean, in training, resuming, recording and cloning."""

import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Text
from rollouts import CPU, make_job

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.envs.conversion import Conversion
from headrace.envs.describe import describe
from headrace.envs.factory import find_spaces
from headrace.envs.failures import MismatchError
from headrace.envs.layout import describe_choices
from headrace.envs.names import derive_seed
from headrace.evaluation.recording import Recording, record
from headrace.experiment.checks import check_resumable
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.model import Snapshot
from headrace.offline.minari_dataset import MinariDataset
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import Counters

GRID = "toy_envs:Grid-v0"
MINIGRID = "env.args={shape: [7, 7, 3], dtype: uint8}"
BOARD = "env.args={shape: [3, 3], dtype: int8, low: -1, high: 1}"
DEPTH = "env.args={shape: [1, 40, 40], dtype: float32, low: -1, high: 9}"


def save(folder, spec):
    weights = {"policy": Snapshot(make_policy(spec, CPU).state_dict()).to_bytes()}
    state = CheckpointState(spec=spec, algorithm={"type": "ppo"}, counters=Counters(), seconds=0)
    tensors = weights | {"algorithm": b"", "optimizer": b""}
    write_checkpoint(Checkpoint(path_for(folder, 1), state, tensors))


@pytest.mark.parametrize(
    ("settings", "network", "said"),
    [
        (["env.args={shape: [40, 40, 3], dtype: uint8}"], "attention", "from 0 to 255"),
        (["env.args={shape: [40, 40, 3], dtype: uint8, high: 1}"], "attention", "from 0 to 1 "),
        (["env.args={shape: [40, 40], dtype: int64}"], "strips", "from 0 to 255"),
        ([DEPTH], "strips", "of 1 channels, with values from -1 to 9"),
        ([DEPTH, "network=mlp"], "mlp", "a flat vector"),
        (["env.args={shape: [40, 40], dtype: float32, high: .inf}"], "mlp", "a flat vector"),
        ([MINIGRID], "grid", "uint8 of (7, 7, 3), is taken as a grid of 3 planes"),
        (["env.args={shape: [10, 10, 4], dtype: bool, high: 1}"], "grid", "codes from 0 to 1"),
        (["env.args={shape: [8, 8, 111], dtype: bool, high: 1}"], "grid", "grid of 111 planes"),
        (["env.args={shape: [2, 6, 7], dtype: int8, high: 1}"], "grid", "grid of 2 planes"),
        ([BOARD], "grid", "codes from -1 to 1"),
        (["env.args={shape: [64, 64], dtype: int64, high: 5}"], "grid", "codes from 0 to 5"),
        (["env.args={shape: [5, 4], dtype: int64, high: 100}"], "mlp", "a flat vector"),
        (["env.args={shape: [5, 5], dtype: float32, high: 1}"], "mlp", "a flat vector"),
        (["env.args={shape: [9, 9, 2], dtype: float32, high: 1}"], "grid", "an image of 2"),
        (["env.args={shape: [32, 32, 3], dtype: uint8}"], "grid", "an image of 3"),
        ([MINIGRID, "network=impala"], "impala", "an image of 3 channels"),
        (
            [
                "env.args={shape: [10, 10, 4], dtype: bool, high: 1}",
                *("env.observations.observation=image", "network=impala"),
            ],
            "impala",
            "from 0 to 1 ",
        ),
    ],
)
def test_shape_and_bounds_decide_and_an_image_spans_0_to_1(make, settings, network, said, tmp_path):
    experiment, spaces = resolve(gather(None, {"env.id": GRID}, settings))
    spec = experiment.spec(spaces)
    assert spec.network.type == network
    assert said in describe_choices(spaces)[0]
    env = make(spec.env)
    assert env.spaces == spaces
    seen = {name: torch.from_numpy(values) for name, values in env.first.items()}
    inputs = make_policy(spec, CPU).inputs(seen)["observation"].float()
    if spaces.images:
        assert 0 <= inputs.min() < 0.1 < 0.9 < inputs.max() <= 1
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    assert resolve(gather(str(tmp_path / "config.yaml"), {}, [])) == (experiment, spaces)


def test_a_run_that_was_stored_with_the_old_guess_keeps_it(tmp_path):
    spec = make_job(GRID, MINIGRID, "network=mlp").spec
    assert list(spec.spaces.images) == ["observation"]
    dim = "env.args={shape: [40, 40, 3], dtype: uint8, high: 1}"
    spec = make_job(GRID, dim, "network=mlp").spec
    (tmp_path / "config.yaml").write_text("format: 1")
    env = spec.env.model_copy(update={"observations": {}})
    save(tmp_path, spec.model_copy(update={"env": env, "spaces": find_spaces(env)}))
    experiment, spaces = resolve(
        gather(None, {"env.id": GRID}, [dim, "network=mlp", "algorithm.optimizer=adam"]), tmp_path
    )
    check_resumable(experiment.job(spaces, tmp_path, resume=True))
    assert spaces.observations["observation"].span is None


@pytest.mark.parametrize(
    ("env_id", "args"),
    [
        ("toy_envs:Told-v0", MINIGRID),
        (GRID, DEPTH),
        (GRID, BOARD),
        (GRID, "env.args={shape: [2, 4, 5], dtype: int64, low: 7, high: 9}"),
        (GRID, "env.args={shape: [3, 3, 5], dtype: bool, high: 1}"),
    ],
)
def test_a_clone_sees_what_the_recorded_policy_saw(make, env_id, args, tmp_path):
    save(tmp_path, spec := make_job(env_id, args).spec)
    record(Recording(tmp_path, tmp_path / "data", "last", 2, 10, greedy=True, seed=0), Stop())
    clone = make_job(env_id, args, f"dataset={tmp_path / 'data'}").spec
    assert clone.spaces == spec.spaces
    episode = MinariDataset(str(tmp_path / "data")).read(0, clone.spaces)
    first = make(spec.env, 2, seed=derive_seed(0, 0)).first
    assert all(np.array_equal(episode.observations[name][0], first[name][0]) for name in first)


def test_text_in_a_dict_is_left_out_with_a_notice():
    spaces = make_job("toy_envs:Told-v0", MINIGRID).spec.spaces
    assert list(spaces.observations) == ["observation.image"]
    assert "'observation.mission' is text, and is left out." in describe_choices(spaces)[-1]
    with pytest.raises(ConfigError, match="is all text"):
        describe(Dict(mission=Text(5)), Box(-1, 1), True)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 16), (0, 255), (-128, 127)])
def test_every_code_of_a_grid_has_planes_of_its_own_and_others_are_refused(low, high):
    args = f"env.args={{shape: [3, 3, 1], dtype: int64, low: {low}, high: {high}}}"
    spec = make_job(GRID, args).spec
    conversion, inputs = Conversion(spec.spaces), make_policy(spec, CPU).inputs
    grids = np.arange(low, high + 1)[:, None, None, None] + np.zeros((3, 3, 1), int)
    seen = conversion.batched_observations(grids)["observation"]
    planes = inputs({"observation": torch.from_numpy(seen)})["observation"][:, :, 0, 0]
    assert planes[:, 0].tolist() == pytest.approx(np.linspace(0, 1, len(grids)).tolist())
    assert torch.pdist(planes).min() >= 1
    for wrong in (low - 1, high + 1):
        with pytest.raises(
            MismatchError, match=f"holds {wrong}, but its space has {low} to {high}"
        ):
            conversion.observation(np.full((3, 3, 1), wrong))


def test_spaces_that_differ_are_told_apart_by_part():
    def spaces(size=4, reach=1):
        return describe(Dict(a=Box(0, 1), b=Box(0, 1, (size,))), Box(-reach, reach), True)

    def difference(**changes):
        return spaces().difference(spaces(**changes), "here", "there")

    assert difference() == ""
    assert difference(size=6) == "'observation.b' is vector (4,) here, and vector (6,) there"
    assert re.fullmatch(r"'action' is a Box .*\(1.0,\) here, .*\(2.0,\) there", difference(reach=2))


def test_a_name_that_is_no_grid_is_refused():
    with pytest.raises(ConfigError, match="'camera' is no observation of 2 or 3 axes"):
        make_job(GRID, MINIGRID, "env.observations.camera=image")
