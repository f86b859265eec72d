"""Training from Python, and using the result: `headrace eval` and `load_policy`."""

import contextlib
import json
import os
import pty
import subprocess

import gymnasium
import imageio.v3
import pytest
from support import HEADRACE, read_json_lines

from headrace.api import ConfigError, load_policy, train
from headrace.evaluation.video import Video

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def recall(tmp_path_factory):
    """A policy that needs both its frame stack and its memory: the stack alone is too short."""
    settings = {
        "env": {"id": "own_envs:Recall-v0", "args": {"cues": 2, "delay": 3}, "frame_stack": 2},
        "network": {"memory": "gru", "memory_size": 16},
        "actor.unroll": 8,
        "target_return": 0.97,
    }
    return train(None, settings, out=tmp_path_factory.mktemp("recall"))


def test_a_policy_trained_and_loaded_from_python_plays_the_users_environment(recall):
    assert recall.reason == "reached the target return of 0.97"
    assert recall.steps == read_json_lines(recall.folder / "metrics.jsonl")[-1]["steps"]
    env, policy = gymnasium.make("own_envs:Recall-v0", cues=2, delay=3), load_policy(recall.folder)
    for seed in range(20):
        (observation, _), is_over = env.reset(seed=seed), False
        policy.reset()
        while not is_over:
            observation, reward, is_over, _, _ = env.step(policy.act(observation))
        assert reward == 1


def test_eval_prints_one_object_with_the_episodes_asked_for(recall, headrace):
    greedy = headrace("eval", recall.folder, "--episodes", "40", "--json", "--checkpoint", "best")
    cut = headrace("eval", recall.folder, "--sample", "--max-steps=5", "--set=env.args.delay=7")
    assert (greedy.wait(), cut.wait()) == (0, 0)
    result = json.loads(greedy.output)
    assert (result["mean_return"], result["mean_length"], result["returns"]) == (1, 4, [1] * 40)
    assert "Mean return 0.00 (standard deviation 0.00) over 20 sampled episodes" in cut.output
    assert "20 reached --max-steps" in cut.output


@pytest.mark.slow
def test_mistakes_are_raised_in_the_caller_and_change_nothing(recall, tmp_path):
    config = (recall.folder / "config.yaml").read_text()
    with pytest.raises(ConfigError, match="memory_size = 16, so it cannot be resumed with 8"):
        train(None, {"network.memory_size": 8}, out=recall.folder, resume=True)
    with pytest.raises(ConfigError, match="Add `resume=True` to go on with it"):
        train("cartpole", out=recall.folder)
    with pytest.raises(ConfigError, match="no checkpoint to resume from"):
        train("cartpole", out=tmp_path / "none", resume=True)
    with pytest.raises(ConfigError, match="Choose from: auto, last, best, "):
        load_policy(recall.folder, checkpoint=5)
    assert (recall.folder / "config.yaml").read_text() == config
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_procgen_trains_with_a_live_display_and_held_out_levels_are_filmed(headrace, tmp_path):
    small = (
        "actor.envs=2",
        "algorithm={batch_steps: 64, minibatch_steps: 64}",
        "env.frame_stack=4",
    )
    screen, terminal = pty.openpty()
    status = subprocess.run(
        [*HEADRACE, "train", "starpilot-mini", "--out=run", "--steps=64"]
        + [f"--set={setting}" for setting in small],
        stdout=terminal,
        stderr=terminal,
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        timeout=100,
    ).returncode
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as reading:
        shown = b""
        while b"Saved" not in shown:
            shown += reading.read(65536)
    assert status == 0
    assert "━" in shown.decode()
    assert b"reached the limit of 64 steps" in shown
    assert b"Gym has been unmaintained" not in shown

    flags = ("--episodes=1", "--max-steps=12", "--held-out", "--json", "--video=a.gif")
    played = headrace("eval", "run", *flags)
    assert played.wait() == 0, played.output
    assert json.loads(played.output)["env"]["args"]["start_level"] >= 1
    with contextlib.closing(Video(tmp_path / "a.mp4")) as video:
        for frame in imageio.v3.imread(tmp_path / "a.gif", plugin="pyav"):
            video.add(frame[..., :3].copy())
    for name in ("a.gif", "a.mp4"):
        frames = imageio.v3.imread(tmp_path / name, plugin="pyav")
        assert len(frames) == 12
        assert (frames[0] != frames[-1]).any()
