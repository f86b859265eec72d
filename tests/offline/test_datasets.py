import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pyarrow
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from minari_files import damage, open_file, write_dataset

from headrace.agents.factory import make_policy
from headrace.agents.spec import ActorConfig, RunSpec
from headrace.core.errors import ConfigError, CorruptError
from headrace.core.spaces import EnvConfig
from headrace.core.stopping import Stop, Stopped
from headrace.envs.conversion import Conversion
from headrace.envs.describe import describe
from headrace.envs.factory import find_spaces
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.evaluation.recording import Recording, record
from headrace.nets.config import NetworkConfig
from headrace.offline.config import DataConfig
from headrace.offline.dataset import open_dataset
from headrace.offline.episodes import Episode
from headrace.offline.minari_dataset import MinariDataset
from headrace.offline.writing import DatasetWriter
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import Counters

VECTOR, STEPS = Box(-1, 1, (3,)), 4
UNSORTED = Dict([("z", Discrete(3, start=-1)), ("a", MultiBinary(2))])
NESTED = Tuple(
    [
        UNSORTED,
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
        Box(np.float32([-2, 0, 3]), np.float32([6, 1, 3])),
    ]
)


def samples(space, count):
    space.seed(0)
    values = [space.sample() for _ in range(count)]
    return concatenate(space, values, create_empty_array(space, count))


def raw_episode(observation_space=VECTOR, action_space=UNSORTED, **changes):
    return {
        "observations": samples(observation_space, STEPS + 1),
        "actions": samples(action_space, STEPS),
        "rewards": np.arange(STEPS, dtype=float),
        "terminations": np.arange(STEPS) == STEPS - 1,
        "truncations": np.zeros(STEPS, bool),
    } | changes


def small(folder, env_id=None, **changes):
    return write_dataset(folder, VECTOR, UNSORTED, [raw_episode(**changes)] * 2, env_id)


def first_episode(folder):
    dataset = MinariDataset(str(folder))
    return dataset.read(0, dataset.spaces())


def edit_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in metadata.items() if v is not None}))


def test_actions_are_read_as_those_that_the_policy_would_have_chosen(tmp_path):
    raw = raw_episode(NESTED, NESTED)
    dataset = MinariDataset(str(write_dataset(tmp_path, NESTED, NESTED, [raw] * 3)))
    spaces = describe(NESTED, NESTED, True)
    assert (dataset.episodes, dataset.steps, dataset.spaces()) == (3, 3 * STEPS, spaces)
    episode, conversion = dataset.read(2, spaces), Conversion(spaces)
    seen = conversion.batched_observations(raw["observations"])
    np.testing.assert_equal(episode.observations, seen)
    *whole, box = conversion.batched_actions(episode.actions)
    np.testing.assert_equal(whole, list(raw["actions"][:2]))
    np.testing.assert_allclose(box, raw["actions"][2], atol=1e-6)
    for name, head in spaces.actions.items():
        assert episode.actions[name].shape == (STEPS, *head.shape)
        assert episode.actions[name].dtype == head.dtype
    assert episode.rewards.dtype == np.float32


def test_minaris_own_images_are_read(tmp_path):
    space, frames = Box(0, 255, (32, 32, 3), np.uint8), np.full((5, 32, 32, 3), 90, np.uint8)
    write_dataset(tmp_path, space, UNSORTED, [raw_episode(observations=frames)])
    np.testing.assert_allclose(first_episode(tmp_path).observations["observation"], 90, atol=2)


@pytest.mark.parametrize(("flagged", "terminated"), [(True, True), (False, False)])
def test_an_episode_ends_in_exactly_one_way(tmp_path, flagged, terminated):
    ends = np.array([False, False, False, flagged])
    episode = first_episode(small(tmp_path, terminations=ends, truncations=ends))
    assert (episode.terminated.sum(), episode.truncated.sum()) == (terminated, not terminated)


def test_an_end_flag_that_stays_on_costs_no_step(tmp_path):
    episode = first_episode(small(tmp_path, terminations=np.array([0, 1, 1, 1], bool)))
    assert episode.rewards.tolist() == [0, 1, 2, 3]
    assert episode.terminated.tolist() == [False, False, False, True]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_text_in_an_observation_is_left_out(tmp_path, storage):
    seen = {"mission": ["go"] * (STEPS + 1), "x": samples(VECTOR, STEPS + 1)}
    episode = raw_episode(VECTOR, Discrete(2), observations=seen)
    write_dataset(tmp_path, Dict(mission=Text(9), x=VECTOR), Discrete(2), [episode], None, storage)
    np.testing.assert_equal(first_episode(tmp_path).observations, {"observation.x": seen["x"]})


@pytest.mark.parametrize(
    ("key", "values", "said"),
    [
        ("observations", np.zeros((4, 3)), r"'observation' has shape \(4, 3\), but .* \(5, 3\)"),
        ("observations", np.zeros((5, 2)), r"shape \(5, 2\)"),
        ("observations", np.full((5, 3), 1e300), "'observation' holds inf"),
        ("observations", np.full((5, 3), b"x"), "not numbers"),
        ("rewards", [0, 0, np.nan, 0], "step 2, its 'rewards' holds nan"),
        ("rewards", [], "no steps"),
        ("truncations", [0, 0], "'truncations' has shape"),
        ("actions/z", [0, 2, 0, 0], "step 1, its 'action.z' holds 2, which is outside"),
        ("actions/z", [0, 0.5, 0, 0], "holds 0.5"),
        ("actions/z", [0, -1, 0, 0], "its mask forbids"),
        ("actions/z", None, "'action.z' is missing"),
        ("actions/a", np.full((4, 2), 2), "'action.a' holds 2"),
        ("actions/a", np.ones((4, 2)), "'action.a' holds True, which its mask forbids"),
        ("infos/action_mask", np.ones((5, 4)), "4 entries, but needs 5"),
        ("infos/action_mask", np.ones((4, 5)), "masks, but should have 5"),
        ("infos/action_mask", np.ones((6, 5)), "masks, but should have 5"),
        ("infos", None, "no 'action_mask'"),
        ("", None, "cannot be read"),
    ],
)
def test_damage_is_named_and_spares_the_other_episodes(tmp_path, key, values, said):
    actions = {"z": np.zeros(4, int), "a": np.zeros((4, 2), np.int8)}
    small(tmp_path, actions=actions, infos={"action_mask": np.tile([0, 1, 1, 1, 0], (5, 1))})
    with open_file(tmp_path) as file:
        del file[path := f"episode_1/{key}".rstrip("/")]
        if values is not None:
            file[path] = values
    dataset = MinariDataset(str(tmp_path))
    with pytest.raises(CorruptError, match=said):
        dataset.read(1, dataset.spaces())
    assert dataset.read(0, dataset.spaces()).observations["mask.z"][0].tolist() == [0, 1, 1]


def test_a_continuous_action_past_its_bound_is_clipped_with_a_warning(tmp_path, caplog):
    episodes = [raw_episode(actions=np.full((4, 3), value)) for value in (1 + 1e-7, 1.1)]
    dataset = MinariDataset(str(write_dataset(tmp_path, VECTOR, VECTOR, episodes)))
    for number in range(2):
        assert dataset.read(number, dataset.spaces()).actions["action"].max() == 1
        assert ("goes beyond its bounds" in caplog.text) == bool(number)


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_an_episode_of_several_record_batches_is_read_whole(tmp_path, storage):
    steps = 70_000
    pyarrow.set_cpu_count(1)  # or Minari may write the batches out of order
    episode = {
        "observations": {"x": np.arange(steps + 1, dtype="f4")[:, None]},
        "actions": np.arange(steps) % 3,
        "rewards": np.arange(steps, dtype=float),
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
        "infos": {"action_mask": np.ones((steps + 1, 3), np.int8)},
    }
    space = Dict(x=Box(0, np.inf, (1,)))
    dataset = MinariDataset(
        str(write_dataset(tmp_path, space, Discrete(3), [episode], storage=storage))
    )
    found = dataset.read(0, dataset.spaces())
    assert np.array_equal(found.rewards, episode["rewards"])
    assert np.array_equal(found.actions["action"], episode["actions"])
    assert np.array_equal(found.observations["observation.x"], episode["observations"]["x"])
    assert found.terminated[-1]
    assert found.observations["mask"].shape == (steps + 1, 3)


def test_masks_are_found_past_a_damaged_first_episode_and_can_be_left_out(tmp_path):
    damage(small(tmp_path, infos={"action_mask": np.ones((5, 5), bool)}), 0)
    dataset = MinariDataset(str(tmp_path))
    assert dataset.spaces() == describe(VECTOR, UNSORTED, True, "info")
    dataset.check(unmasked := describe(VECTOR, UNSORTED, False))
    assert dataset.read(1, unmasked).observations.keys() == {"observation"}


def test_a_file_that_was_cut_short_is_damage(tmp_path):
    path = small(tmp_path) / "data" / "main_data.hdf5"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(CorruptError, match="cannot be read"):
        first_episode(tmp_path)


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "said"),
    [
        (Box(0, 1, (4,)), (Discrete(2), VECTOR), None, r"'observation' is vector \(3,\) in the d"),
        (VECTOR, (Discrete(3), VECTOR), None, "'action.0' .* size 3 in the run.*env.id"),
        (VECTOR, (Discrete(2, start=1), VECTOR), None, "size 2 from 1 in the run"),
        (VECTOR, (Discrete(2), Box(-2, 2, (3,))), None, "'action.1' .* from -2 to 2 in the run"),
        (VECTOR, (Discrete(2),), None, "'action.1' .* missing in the run"),
        (VECTOR, (Discrete(2), VECTOR), "info", "'mask.0' is missing .* env.action_masks"),
    ],
)
def test_other_spaces_are_refused_by_name(tmp_path, observations, actions, masks, said):
    own = Tuple([Discrete(2), VECTOR])
    dataset = MinariDataset(str(write_dataset(tmp_path, VECTOR, own, [raw_episode(VECTOR, own)])))
    with pytest.raises(ConfigError, match=said):
        dataset.check(describe(observations, Tuple(actions), True, masks))


def test_a_dataset_is_found_by_folder_or_by_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    folder = small(tmp_path / "mine" / "small-v0")
    for source in (folder, folder / "data", "mine/small-v0"):
        assert open_dataset(DataConfig(path=str(source))).episodes == 2
    for source, said in [
        ("other-v0", "minari download"),
        ("typo", "no such"),
        (tmp_path, "no CSV"),
    ]:
        with pytest.raises(ConfigError, match=rf"dataset\.path .*{said}"):
            open_dataset(DataConfig(path=str(source)))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"action_space": None}, "lists no spaces"),
        ({"action_space": "{"}, "JSONDecodeError"),
        ({"minari_version": "9.0"}, "cannot read those of 9.0"),
        ({"total_episodes": 0}, "empty"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, changes, said):
    edit_metadata(small(tmp_path, "CartPole-v1"), **changes)
    with pytest.raises(ConfigError, match=rf"dataset\.path .*{said}"):
        MinariDataset(str(tmp_path))


def test_the_environment_is_given_unless_it_names_code(tmp_path):
    def env(**changes):
        edit_metadata(tmp_path, **changes)
        return MinariDataset(str(tmp_path)).env

    small(tmp_path)
    spec = json.loads(gymnasium.spec("CartPole-v1").to_json())
    assert env() is None
    assert env(env_spec=json.dumps(spec)) == EnvConfig(id="CartPole-v1")
    assert env(env_spec=json.dumps(spec | {"max_episode_steps": 9})).args == {
        "max_episode_steps": 9
    }
    assert env(env_spec=json.dumps(spec | {"id": "mine:Env-v0"})) is None

    def wrapped(name, module, **kwargs):
        listed = {"name": name, "entry_point": f"{module}:{name}", "kwargs": kwargs or None}
        return env(env_spec=json.dumps(spec | {"additional_wrappers": [listed]}))

    assert wrapped("Monitor", "stable_baselines3.common.monitor") == EnvConfig(id="CartPole-v1")
    assert wrapped("Mine", "mine", size=1) is None
    assert "the wrapper Mine" in MinariDataset(str(tmp_path)).why_no_env
    (clip,) = wrapped("ClipReward", "gymnasium.wrappers.transform_reward", min_reward=0).wrappers
    assert (clip.type, clip.args) == ("gymnasium.wrappers:ClipReward", {"min_reward": 0})
    for_evaluation = spec | {"kwargs": {"sutton_barto_reward": True}, "max_episode_steps": None}
    assert env(eval_env_spec=json.dumps(for_evaluation)).args == {"sutton_barto_reward": True}
    assert env(headrace_env={"id": "CartPole-v1", "wrappers": [{"type": "mine:Wrap"}]}) is None


@pytest.mark.processes
def test_the_libraries_are_imported_late_and_a_missing_extra_is_named(monkeypatch):
    late = "{'minari', 'h5py', 'duckdb', 'gymnasium', 'torch'}"
    code = f"import sys, headrace.offline.dataset; assert not {late} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[datasets\]"):
        MinariDataset("any")


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "source"),
    [
        (NESTED, "info"),
        (Dict({3: Box(0, 1, (2,), bool), 4: Box(-5, 5, (), np.int64)}), "method"),
        (Dict(board=pixels(8, 8), action_mask=MultiBinary(19)), "observation"),
        (Tuple([pixels(16), pixels(7, 7, 3), pixels(3, 40, 32), pixels(32, 36)]), None),
        (Tuple([pixels(32, 36, channels) for channels in (1, 2, 3, 4, 6)]), None),
    ],
)
def test_what_is_written_is_read_back_exactly(tmp_path, space, source):
    spaces = describe(space, NESTED, True, source)
    masks = np.ones((STEPS + 1, 19), bool)
    masks[-1, ::2] = False
    raw = samples(space, STEPS + 1)
    raw = raw | {"action_mask": masks} if source == "observation" else raw
    actions = {name: np.ones((STEPS, *h.shape), h.dtype) for name, h in spaces.actions.items()}
    actions["action.2"] *= np.float32([0.25, -1, 0])
    ends = np.arange(STEPS) == STEPS - 1
    observations = Conversion(spaces).batched_observations(raw, masks)
    episode = Episode(observations, actions, np.float32([1, 2, 3, 4]), ends & False, ends)
    writer = DatasetWriter(tmp_path / "out", spaces, EnvConfig(id="mine:Env-v0"))
    writer.add(episode)
    writer.finish()
    dataset = MinariDataset(str(tmp_path / "out"))
    dataset.check(spaces)
    assert dataset.spaces().mask_source == source
    np.testing.assert_equal(dataset.read(0, spaces), episode)
    assert minari.MinariDataset(tmp_path / "out" / "data")[0].rewards.tolist() == [1, 2, 3, 4]


def untrained(folder, env_id, episodes=3, max_steps=12, **settings):
    env = EnvConfig(id=env_id, **settings)
    spaces = find_spaces(env)
    network = NetworkConfig(type="nature" if spaces.images else "mlp", hidden=8)
    spec = RunSpec(
        env=env,
        spaces=spaces,
        network=network,
        actor=ActorConfig(),
        gamma=1,
        seed=0,
        agent={"type": "ppo"},
    )
    weights = make_policy(spec, torch.device("cpu")).state_dict()
    policy = safetensors.torch.save({name: x.contiguous() for name, x in weights.items()})
    state = CheckpointState(spec=spec, algorithm={}, counters=Counters(), seconds=0)
    tensors = {"policy": policy, "algorithm": b"", "optimizer": b""}
    write_checkpoint(Checkpoint(path_for(folder, 1), state, tensors))
    return Recording(folder, folder / "new" / "out", "last", episodes, max_steps, False, 0), spec


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("Pendulum-v1", {"frame_stack": 3, "args": {"max_episode_steps": 5}}),
        ("Taxi-v4", {}),
        ("procgen:coinrun", {"args": {"num_levels": 2}}),
        ("atari:pong", {"frame_stack": 4}),
    ],
)
def test_a_recording_fits_its_run(tmp_path, env_id, settings):
    wanted, spec = untrained(tmp_path, env_id, episodes=2, **settings)
    result = record(wanted, Stop())
    dataset = MinariDataset(result["path"])
    assert (dataset.env, dataset.spaces()) == (spec.env, spec.spaces)
    episodes = [dataset.read(number, spec.spaces) for number in range(2)]
    assert sum(len(episode.rewards) for episode in episodes) == result["steps"] == dataset.steps
    assert np.mean([e.rewards.sum() for e in episodes]) == pytest.approx(result["mean_return"])


def test_a_recording_may_have_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted, _ = untrained(Path("runs/mine"), "CartPole-v1")
    record(wanted, Stop())
    assert len(first_episode(wanted.out).rewards) > 0


def test_a_recording_holds_the_episodes_of_an_evaluation_and_replays_in_minari(tmp_path):
    wanted, _ = untrained(tmp_path, "CartPole-v1", episodes=35, max_steps=20)
    record(wanted, Stop())
    scored = evaluate(Evaluation(tmp_path, "last", 35, 20, False, False, 0, None, {}), Stop())
    dataset = minari.MinariDataset(wanted.out / "data")
    assert [episode.rewards.sum() for episode in dataset] == list(scored["returns"])
    assert 0 < sum(episode.truncations[-1] for episode in dataset) == scored["cut_short"] < 35
    env = dataset.recover_environment().unwrapped
    for episode in dataset:
        env.reset()
        env.state = episode.observations[0]
        seen = [env.step(action)[0] for action in episode.actions]
        known = len(seen) - episode.terminations[-1]
        np.testing.assert_allclose(seen[:known], episode.observations[1 : known + 1], atol=1e-4)
    with pytest.raises(ConfigError, match="already exists"):
        record(wanted, Stop())


def test_a_stop_keeps_the_whole_episodes_and_a_failure_keeps_nothing(tmp_path, monkeypatch):
    wanted, _ = untrained(tmp_path, "CartPole-v1", episodes=1000, max_steps=500)
    add, stop = DatasetWriter.add, Stop()

    def add_then_fail(writer, episode):
        add(writer, episode)
        raise OSError("No space left on device")

    monkeypatch.setattr(DatasetWriter, "add", add_then_fail)
    with pytest.raises(OSError, match="No space"):
        record(wanted, stop)
    (early := Stop()).request("Ctrl-C")
    with pytest.raises(Stopped):
        record(wanted, early)
    assert not list(wanted.out.parent.iterdir())

    monkeypatch.setattr(DatasetWriter, "add", lambda *args: (add(*args), stop.request("Ctrl-C")))
    assert record(wanted, stop)["episodes"] == MinariDataset(str(wanted.out)).episodes < 32
    assert first_episode(wanted.out).terminated[-1]
    assert list(wanted.out.parent.iterdir()) == [wanted.out]
