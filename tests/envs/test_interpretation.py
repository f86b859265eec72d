"""What an array is taken to mean, in training, resuming, recording and cloning."""

import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from rollouts import CPU, make_job

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.envs.describe import describe
from headrace.envs.interpretation import describe_choices
from headrace.envs.registry import find_spaces
from headrace.envs.seeds import derive_seed
from headrace.evaluation.recording import Recording, record
from headrace.experiment.compatibility import check_resumable
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.snapshot import Snapshot
from headrace.offline.dataset import Dataset
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import Counters

GRID = "toy_envs:Grid-v0"
MINIGRID = "env.args={shape: [7, 7, 3], dtype: uint8}"
DEPTH = "env.args={shape: [1, 40, 40], dtype: float32, low: -1, high: 9}"


def save(folder, spec):
    weights = {"policy": Snapshot(make_policy(spec, CPU).state_dict()).to_bytes()}
    state = CheckpointState(spec=spec, algorithm={"type": "ppo"}, counters=Counters(), seconds=0)
    tensors = weights | {"algorithm": b"", "optimizer": b""}
    write_checkpoint(Checkpoint(path_for(folder, 1), state, tensors))


@pytest.mark.parametrize(
    ("settings", "network", "said"),
    [
        (["env.args={shape: [40, 40, 3], dtype: uint8}"], "nature", "from 0 to 255"),
        (["env.args={shape: [40, 40, 3], dtype: uint8, high: 1}"], "nature", "from 0 to 1 "),
        (["env.args={shape: [40, 40], dtype: int64}"], "nature", "from 0 to 255"),
        ([DEPTH], "nature", "of 1 channels, with values from -1 to 9"),
        ([DEPTH, "network=mlp"], "mlp", "a flat vector"),
        (["env.args={shape: [40, 40], dtype: float32, high: .inf}"], "mlp", "a flat vector"),
        ([MINIGRID], "mlp", "uint8 of (7, 7, 3), is taken as a flat vector"),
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
    seen = {name: torch.from_numpy(values) for name, values in env.reset().items()}
    inputs = make_policy(spec, CPU).inputs(seen)["observation"].float()
    if spaces.images:
        assert 0 <= inputs.min() < 0.1 < 0.9 < inputs.max() <= 1
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    assert resolve(gather(str(tmp_path / "config.yaml"), {}, [])) == (experiment, spaces)


def test_a_run_that_was_stored_with_the_old_guess_keeps_it(tmp_path):
    spec = make_job(GRID, MINIGRID, "network=mlp").spec
    assert (spec.format, list(spec.spaces.images)) == (1, ["observation"])
    assert "span" not in spec.model_dump_json()
    dim = "env.args={shape: [40, 40, 3], dtype: uint8, high: 1}"
    spec = make_job(GRID, dim).spec
    env = spec.env.model_copy(update={"observations": {}})
    save(tmp_path, spec.model_copy(update={"env": env, "spaces": find_spaces(env), "format": 1}))
    experiment, spaces = resolve(gather(None, {"env.id": GRID}, [dim]), tmp_path)
    check_resumable(experiment.job(spaces, tmp_path, resume=True))
    assert spaces.observations["observation"].span is None


@pytest.mark.parametrize("args", [MINIGRID, DEPTH])
def test_a_clone_sees_what_the_recorded_policy_saw(make, args, tmp_path):
    save(tmp_path, spec := make_job(GRID, args).spec)
    record(Recording(tmp_path, tmp_path / "data", "last", 2, 10, greedy=True, seed=0), Stop())
    clone = make_job(GRID, args, f"dataset={tmp_path / 'data'}").spec
    assert clone.spaces == spec.spaces
    episode = Dataset(str(tmp_path / "data")).read(0, clone.spaces)
    first = make(spec.env, 2, seed=derive_seed(0, 0)).reset()["observation"][0]
    assert np.array_equal(episode.observations["observation"][0], first)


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
