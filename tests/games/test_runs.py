"""Whole runs of games, on real processes."""

import json
import shutil
import signal

import numpy as np
import pytest
import tictactoe
from support import ROOT, is_balanced, read_json_lines, wait_until

from headrace.agents.local_inference import decode_weights
from headrace.api import load_policy
from headrace.client import Client
from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.evaluation.recording import Recording, record
from headrace.launch.display import describe_evaluation
from headrace.runs.checkpoints import find_checkpoint, readable_states
from headrace.runs.folder import checkpoints_in, find_live
from headrace.runs.report import write_report

SMALL = ("--set=actor={envs: 8, unroll: 8}", "--set=algorithm={batch_steps: 256}")


def play(folder, episodes=100, which="last", max_steps=1000, video=None, **more):
    wanted = Evaluation(folder, which, episodes, max_steps, True, False, 0, video, {}, **more)
    return evaluate(wanted, Stop())


def pool_of(folder):
    return decode_weights(find_checkpoint(folder, "last").tensors["algorithm"])[":pool"]


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("inference", ["local", "central"])
def test_self_play_learns_nim(headrace, tmp_path, inference):
    folder = tmp_path / "run"
    settings = (
        "--set=self_play={pool_size: 4, every_updates: 8}",
        "--set=checkpoint={every_updates: 2, keep: 100}",
        "--set=algorithm={optimizer: adam, learning_rate: 3e-3}",
    )
    flags = ("--env=pettingzoo:toy_games:Nim", "--set=updates=60", "--out=run")
    flags += ("--set=eval.every_steps=1e9", f"--set=actor.inference={inference}")
    run = headrace("train", *flags, *SMALL, *settings)
    assert run.wait(180) == 0, run.output
    assert "steps/s), rating " in run.output
    rows = read_json_lines(folder / "metrics.jsonl")
    assert (rows[-1]["mean_return"], rows[-1]["pool_size"]) == (0, 4)
    assert rows[-1]["rating"] > 100
    ratings = [state.rating for state in readable_states(folder).values()]
    assert find_checkpoint(folder, "best").state.rating == max(ratings)
    assert "Elo rating" in write_report([folder]).read_text()

    result = play(folder, 101)
    assert result["against"] == "random"
    assert result["wins"] > 80
    assert [sum(counts.values()) for counts in result["sides"].values()] == [51, 50]
    assert f"Against random: {result['wins']} wins" in describe_evaluation(result)
    mirror = play(folder, against=str(folder))
    assert mirror["wins"] == mirror["losses"] == 50
    assert len(set(mirror["returns"])) > 2
    earlier = play(folder, against=str(checkpoints_in(folder)[0]), opening=0)
    assert earlier["sides"]["0"] == {"wins": 50, "draws": 0, "losses": 0}
    assert load_policy(folder).act(10) == 2

    last = read_json_lines(folder / "metrics.jsonl")[-1]
    assert last["eval/wins"] + last["eval/draws"] + last["eval/losses"] == 10


def test_a_stored_run_of_self_play_plays_alike_and_resumes_with_its_pool(headrace, tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/run-2-game", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    policy = load_policy(folder)
    assert [policy.act(stones) for stones in range(1, 11)] == expected["actions"]
    before = pool_of(folder)["members"]
    assert [member["rating"] for member in before.values()] == expected["ratings"]

    run = headrace("train", "--resume", "--out=run", "--set=updates=31")
    assert run.wait() == 0, run.output
    after = pool_of(folder)["members"]
    assert list(after) == list(before)
    for number, member in before.items():
        assert after[number]["rating"] == member["rating"]
        for name, weight in member["weights"].items():
            assert weight.equal(after[number]["weights"][name])


@pytest.mark.slow
def test_two_policies_learn_through_a_kill_and_resume_on_two_ranks(headrace, tmp_path):
    folder = tmp_path / "run"
    settings = ("--set=checkpoint.every_updates=5", "--set=env.global_state=true")
    run = headrace("train", "--env=pettingzoo:toy_games", "--out=run", *SMALL, *settings)
    wait_until(lambda: len(read_json_lines(folder / "metrics.jsonl")) > 25, 60)
    live = find_live(folder)
    with Client(live.replay, token=live.token) as client:
        tables = client.stats()
    assert set(tables) == {"policy-scout", "policy-medic"}
    assert all(table.delivered and is_balanced(table) for table in tables.values())
    run.children()["learner"][0].send_signal(signal.SIGKILL)
    assert run.wait() == 1

    updates = find_checkpoint(folder, "last").state.counters.updates + 20
    run = headrace("train", "--resume", "--out=run", "--learners=2", f"--set=updates={updates}")
    assert run.wait() == 0, run.output
    rows = read_json_lines(folder / "metrics.jsonl")
    assert [row["updates"] for row in rows] == list(range(1, updates + 1))
    assert not any(row["starved_ranks"] for row in rows)
    scouts, medics = (sum(f"entropy/{name}" in row for row in rows) for name in ("scout", "medic"))
    assert scouts + medics == updates
    assert scouts > medics > 0

    # A scout that lives to the end earns 28, and the medic 122. Their actions add a little.
    result = play(folder, 3, video=tmp_path / "game.gif")
    scout, medic = result["policies"]["scout"], result["policies"]["medic"]
    assert 28 <= scout <= 31.25 < 122 <= medic <= 123
    assert result["mean_return"] == pytest.approx((2 * scout + medic) / 3)
    assert (result["mean_length"], result["info"]) == (7, {"time": 7})
    assert (tmp_path / "game.gif").stat().st_size
    assert play(folder, 2, max_steps=2)["cut_short"] == 2
    assert load_policy(folder, policy="medic").act(np.float32([1, 4, 2, 9])) in (0, 1)
    assert load_policy(folder, policy="scout_1").act(np.float32([1, 1, 1]), mask=[0, 0, 1, 0]) == 2
    with pytest.raises(ConfigError, match="name an agent, or one of: scout, medic"):
        load_policy(folder)
    with pytest.raises(ConfigError, match="one agent's episodes"):
        record(Recording(folder, tmp_path / "data", "last", 1, 9, True, 0), Stop())
    with pytest.raises(ConfigError, match="--against takes random, a run or a checkpoint"):
        play(folder, against="randm")


@pytest.mark.slow
def test_a_learner_tells_what_a_server_needs_for_several_policies(headrace, serve):
    run = headrace(
        "learner", "--env=pettingzoo:toy_games", "--replay", serve().address, "--out=run"
    )
    assert run.wait() == 2
    assert 'policies: {"scout": ["scout_0", "scout_1"], "medic": ["medic"]}' in run.output


@pytest.mark.slow
def test_a_shared_policy_trains_under_central_inference_and_is_exported(headrace):
    flags = ("--set=actor.inference=central", "--set=env.global_state=true", "--steps=3000")
    run = headrace("train", "simple-spread", *flags, "--set=env.frame_stack=2", "--out=run")
    assert run.wait() == 0, run.output
    export = headrace("export", "run", "--onnx=policy.onnx")
    assert export.wait() == 0, export.output
    assert "observation: float32 [batch, 18]" in export.output
    assert "global_state" not in export.output


def test_the_perfect_player_never_loses_and_punishes_one_who_does_not_look():
    assert tictactoe.value(tictactoe.EMPTY) == 0
    assert tictactoe.chances_to_lose(lambda board: tictactoe.best_moves(board)[0]) == (0, 0)
    assert min(tictactoe.chances_to_lose(lambda board: tictactoe.moves(board)[0])) > 0.5
