"""Exported policies beside `load_policy`, on their environments' own observations."""

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from rollouts import make_job, make_model, scramble

from headrace.api import load_policy
from headrace.core.errors import HeadraceError
from headrace.evaluation import export as graph
from headrace.evaluation.export import export_onnx
from headrace.learner.model import Snapshot
from headrace.nets.inputs import RunningMeanVariance
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import Counters

CASES = {
    "dqn with a mask": ("choosing", "algorithm=dqn", "network.memory=gru"),
}
SLOW = {
    "all at once": ("everything", "network.memory=lstm", "env.frame_stack=2"),
    "sac": ("steering", "algorithm=sac", "network.critic_only=[secret]", "network.memory=gru"),
    "stacked pixels": ("pixels", "env.frame_stack=3"),
    "open and whole": ("counting",),
} | {
    name: ("pixels", f"network={name}", "algorithm=ppg")
    for name in ("strips", "patches", "nature", "impala", "impoola")
}


def save_run(folder, kind, *settings):
    job = make_job(
        "toy_envs:Spaced-v0", f"env.args.kind={kind}", "network.precision=fp32", *settings
    )
    scramble((model := make_model(job)).policy, seed=0, deviation=0.2)
    for moments in model.policy.inputs.moments.values():
        moments.update_moments(moments.sums(20 * torch.rand(9, *moments.mean.shape)))
    state = CheckpointState(spec=job.spec, algorithm={}, counters=Counters(), seconds=0)
    tensors = {name: Snapshot(part).to_bytes() for name, part in model.state().items()}
    write_checkpoint(Checkpoint(path_for(folder, 1), state, tensors))


def flat(value, name):
    if not isinstance(value, dict):
        return {name: value}
    return {k: v for key in value for k, v in flat(value[key], f"{name}.{key}").items()}


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_onnx_runtime_takes_the_actions_of_load_policy(tmp_path, case):
    kind, *settings = (CASES | SLOW)[case]
    save_run(tmp_path, kind, *settings)
    export_onnx(tmp_path, "last", tmp_path / "policy.onnx")
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()
    model = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "policy.onnx")).graph
    types = {each.type.tensor_type.elem_type for each in (*model.input, *model.value_info)}
    assert onnx.TensorProto.DOUBLE not in types | {each.data_type for each in model.initializer}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {port.name: port for port in session.get_inputs()}
    assert ("secret" in inputs) == (case in ("dqn with a mask", "all at once"))
    policy, env = load_policy(tmp_path), gymnasium.make("toy_envs:Spaced-v0", kind=kind)
    has_state = any("memory" in text or "frame_stack" in text for text in settings)
    for episode in range(4):
        observation, _ = env.reset(seed=episode)
        policy.reset()
        state = {"state": np.zeros((1, inputs["state"].shape[1]), "f4")} if has_state else {}
        for _ in range(5):
            if case == "sac":
                del observation["secret"]
            given = {
                name if name in inputs else name.removeprefix("observation."): np.array(value)[None]
                for name, value in flat(observation, "observation").items()
            }
            given = {k: v.astype("f4") if v.dtype.kind == "f" else v for k, v in given.items()}
            if "action_mask" in given:
                given["action_mask"] = given["action_mask"].astype(bool)
            names = [port.name for port in session.get_outputs()]
            outputs = dict(zip(names, session.run(None, given | state), strict=True))
            state = {"state": outputs.pop("next_state")} if has_state else {}
            expected = flat(action := policy.act(observation), "action")
            assert outputs.keys() == expected.keys()
            for name, values in outputs.items():
                assert values.dtype == expected[name].dtype.name.replace("float64", "float32")
                np.testing.assert_allclose(values[0], expected[name], atol=1e-3)
            observation = env.step(action)[0]


def test_float32_keeps_small_changes_around_a_large_mean():
    moments = RunningMeanVariance((1,))
    moments.mean.fill_(1e5 + 0.003)
    moments.variance.fill_(1e-4)
    values = torch.tensor([[1e5], [1e5 + 0.02]])
    expected = moments.standardize(values)
    torch.testing.assert_close(graph._Standardizer(moments).standardize(values), expected)


def test_a_model_that_acts_otherwise_is_not_written(tmp_path, monkeypatch):
    save_run(tmp_path, "steering")
    write = graph._write
    monkeypatch.setattr(graph, "_write", lambda *arguments: write(*arguments) + 0.1)
    with pytest.raises(HeadraceError, match="differs from the policy in 200 of 200"):
        export_onnx(tmp_path, "last", tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("policy*"))
