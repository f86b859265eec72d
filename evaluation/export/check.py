"""Plays an ONNX model beside the torch policy, on observations drawn from the run's spaces."""

import functools
import operator
from typing import Any

import numpy as np
import onnxruntime

from ...agents.agent import Policy
from ...agents.local_inference import LocalInference
from ...agents.runner import PolicyRunner
from ...agents.spec import RunSpec
from ...core.errors import HeadraceError
from ...core.spaces import Layout
from ...envs.conversion import Conversion
from ...envs.masks import MASK_KEY
from ...envs.vector import Array
from .ports import NEXT_STATE, STATE, Ports

_BATCHES = (1, 24)
_STEPS = 8
_MOST_TIES = 2
"""Rounding may decide a near tie either way."""
_TOLERANCE = 1e-3
"""Of the range of a continuous action, and of the recurrent state."""


def check_model(model: bytes, policy: Policy, spec: RunSpec, ports: Ports) -> int:
    """Returns how many decisions it compared."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    wrong = sum(_count_wrong(session, policy, spec, ports, count, random) for count in _BATCHES)
    total = _STEPS * sum(_BATCHES)
    if wrong > _MOST_TIES:
        raise HeadraceError(
            f"The ONNX model differs from the policy in {wrong} of {total} decisions, so nothing "
            "was written. Look for code in your network or agent that tracing cannot follow."
        )
    return total


def _count_wrong(
    session: Any, policy: Policy, spec: RunSpec, ports: Ports, count: int, random: Any
) -> int:
    assert spec.spaces.observation_layout
    conversion = Conversion(spec.spaces)
    runner = PolicyRunner(LocalInference(policy), spec, count)
    state = np.zeros((count, ports.state_size), np.float32)
    wrong = 0
    for step in range(_STEPS):
        raw = _draw(spec.spaces.observation_layout, "observation", policy, count, random)
        given = {name: _find(raw, leaf.path) for name, leaf in ports.observations.items()}
        masks = None
        if ports.masks:
            masks = given[MASK_KEY] = random.random((count, *ports.inputs[MASK_KEY].shape)) < 0.6
            raw = raw | {MASK_KEY: masks} if spec.spaces.mask_source == "observation" else raw
        given |= {STATE: state} if ports.state_size else {}
        theirs = dict(zip(ports.outputs, session.run(None, given), strict=True))
        runner.observe(conversion.batched_observations(raw, masks), np.full(count, step == 0))
        ours = conversion.batched_actions(runner.act(greedy=True)[0])
        differs = np.zeros(count, np.bool_)
        for name, leaf in ports.actions.items():
            reach = np.subtract(leaf.layout.high, leaf.layout.low) if leaf.layout.low else 0
            differs |= _differs(theirs[name], _find(ours, leaf.path), _TOLERANCE * reach)
        state = theirs.get(NEXT_STATE, state)
        if runner.state is not None:
            differs |= _differs(state[:, -runner.state.shape[1] :], runner.state, _TOLERANCE)
        wrong += int(differs.sum())
    return wrong


def _differs(theirs: Array, ours: Array, tolerance: Any) -> Array:
    gaps = np.abs(theirs.astype(np.float64) - ours).reshape(len(ours), -1)
    return np.asarray(~(gaps <= tolerance).all(1))


def _find(batch: Any, path: tuple[str | int, ...]) -> Any:
    return functools.reduce(operator.getitem, path, batch)


def _draw(layout: Layout, name: str, policy: Policy, count: int, random: Any) -> Any:
    """Vectors are drawn around what the normaliser has seen, since it clips all else."""
    if layout.children or layout.type == "Text":
        children = layout.children
        return {c.key: _draw(c, f"{name}.{c.key}", policy, count, random) for c in children}
    part = policy.spaces.observations[name]
    shape = (count, *part.shape)
    if part.kind == "categories":
        values = random.integers(0, layout.sizes, shape) + layout.starts
    elif part.kind != "vector":
        low, high = part.span or (0, 255)
        values = (
            random.uniform(low, high, shape)
            if part.is_float
            else random.integers(low, high + 1, shape)
        )
    else:
        values = random.standard_normal(shape)
        if moments := policy.inputs.moments.get(name):
            mean, variance = (m.numpy()[-shape[1] :] for m in (moments.mean, moments.variance))
            values = mean + values * np.sqrt(variance)
        if np.dtype(layout.dtype).kind != "f":
            values = np.abs(values).round()
    return values.reshape(count, *layout.shape).astype(layout.dtype)
