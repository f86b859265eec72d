"""Exports a checkpoint's greedy policy as an ONNX model, which it checks before writing it."""

import contextlib
import copy
import functools
import io
import logging
import math
import operator
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from ..agents.agent import Policy
from ..agents.inference import PolicyRunner
from ..agents.local_inference import LocalInference
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import ConfigError, HeadraceError
from ..core.files import atomic_path
from ..core.spaces import Layout, Part, mask_name
from ..envs.conversion import MASK_KEY, Conversion
from ..envs.layout import ActionRange, Leaf, heads_of, holds_integers, is_channels_first, leaves
from ..nets.inputs import CLIP, Inputs, RunningMeanVariance
from ..nets.tensors import Tensors
from ..runs.checkpoints import Checkpoint, find_checkpoint
from .policy import restore_policy, select_policy

STATE = "state"
NEXT_STATE = "next_state"

FORMAT = 1
_OPSET = 18

_CHECK_BATCH_SIZES = (1, 24)
_CHECK_STEPS = 8
_MAX_MISMATCHES = 2
"""A few decisions may differ, since rounding can decide a near tie either way."""
_TOLERANCE = 1e-3
"""The tolerance is relative to a continuous action's range, and absolute for the state."""


class Port(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """The shape leaves out the batch axis."""


@dataclass(frozen=True)
class Ports:
    """Ports describe the inputs and outputs of the ONNX model."""

    observations: dict[str, Leaf]
    """The observations are by input name, without those that only the critic sees."""
    actions: dict[str, Leaf]
    masks: dict[str, Part]
    """The masks are in the order of the flat mask."""
    stacked: dict[str, Part]
    """The state holds these parts' earlier frames. Each part has the shape of those frames."""
    state_size: int
    """The state holds a flag and the earlier frames, if they stack, then the recurrent state."""

    @classmethod
    def of(cls, spec: RunSpec) -> "Ports":
        spaces = spec.spaces
        if not spaces.observation_layout or not spaces.action_layout:
            raise ConfigError("This run does not know its environment's own spaces.")
        critic_only = spec.network.critic_parts(spaces)
        observed = leaves(spaces.observation_layout, "observation")
        visible = [leaf for leaf in observed if leaf.name not in critic_only]
        earlier = spec.env.frame_stack - 1
        names = [leaf.name for leaf in visible] if earlier else []
        stacked = {name: spaces.observations[name].stacked(earlier) for name in names}
        frames = sum(math.prod(part.shape) for part in stacked.values())
        state_size = bool(stacked) + frames + spec.network.state_size
        actions = {leaf.name: leaf for leaf in leaves(spaces.action_layout, "action")}
        masks = {name: part for name, part in spaces.observations.items() if part.kind == "mask"}
        taken = set(actions)
        if masks:
            taken.add(MASK_KEY)
        if state_size:
            taken |= {STATE, NEXT_STATE}
        by_input = {_input_name(leaf, taken): leaf for leaf in visible}
        return cls(by_input, actions, masks, stacked, state_size)

    @property
    def inputs(self) -> dict[str, Port]:
        ports = {
            name: Port(_port_dtype(leaf.layout), leaf.layout.shape)
            for name, leaf in self.observations.items()
        }
        if self.masks:
            ports[MASK_KEY] = Port("bool", (sum(part.shape[0] for part in self.masks.values()),))
        if self.state_size:
            ports[STATE] = Port("float32", (self.state_size,))
        return ports

    @property
    def outputs(self) -> list[str]:
        return [*self.actions, NEXT_STATE] if self.state_size else list(self.actions)


def _port_dtype(layout: Layout) -> str:
    """Returns a space's dtype, but float32 for every float: some runtimes have no float64."""
    return "float32" if layout.dtype.startswith("float") else layout.dtype


def _input_name(leaf: Leaf, taken: set[str]) -> str:
    """Returns the leaf's Dict key, or its full name if the model already uses that key."""
    key = leaf.name.removeprefix("observation.")
    is_keyed = leaf.path and isinstance(leaf.path[0], str)
    return key if is_keyed and key not in taken else leaf.name


class Standalone(nn.Module):
    """This module maps raw observations to greedy actions in torch alone, so it can be traced.

    It repeats what `Conversion` and `PolicyRunner` do in NumPy. `check_model` compares it with
    them.
    """

    def __init__(self, policy: Policy, spec: RunSpec, ports: Ports) -> None:
        super().__init__()
        self.policy = policy
        self._spec = spec
        self._ports = ports

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        ports = self._ports
        given = dict(zip(ports.inputs, values, strict=True))
        observations = {
            leaf.name: self._read(leaf, given[name]) for name, leaf in ports.observations.items()
        }
        next_state = self._stack(observations, given[STATE]) if ports.stacked else []
        if ports.masks:
            observations |= self._masks(given[MASK_KEY])
        for name in self._spec.network.critic_parts(self._spec.spaces):  # no action depends on it
            part = self._spec.spaces.observations[name].stacked(self._spec.env.frame_stack)
            shape = (values[0].shape[0], *part.shape)
            observations[name] = torch.zeros(shape, dtype=getattr(torch, part.dtype))
        size = self._spec.network.state_size
        decision = self.policy.act(observations, given[STATE][:, -size:] if size else None, True)
        if decision.state is not None:
            next_state.append(decision.state)
        actions = [_write(leaf, decision.actions) for leaf in ports.actions.values()]
        return (*actions, torch.cat(next_state, 1)) if next_state else tuple(actions)

    def _read(self, leaf: Leaf, raw: Tensor) -> Tensor:
        part = self._spec.spaces.observations[leaf.name]
        if part.kind in ("image", "grid") and is_channels_first(leaf.layout.shape, part.kind):
            raw = raw.permute(0, 2, 3, 1)
        values = raw.reshape(-1, *part.shape)
        if part.kind == "categories":
            values = values.long() - torch.tensor(leaf.layout.starts)
        elif part.kind == "grid" and part.span:
            values = values.long() - int(part.span[0])
        return values.to(getattr(torch, part.dtype))

    def _stack(self, observations: Tensors, state: Tensor) -> list[Tensor]:
        """Stacks the frames in `observations` in place, and returns their next-state parts."""
        has_begun = state[:, 0] > 0
        next_state = [torch.ones_like(state[:, :1])]
        start = 1
        for name, part in self._ports.stacked.items():
            frame = observations[name].float()
            end = start + math.prod(part.shape)
            stored = state[:, start:end].reshape(-1, *part.shape)
            repeated = torch.cat([frame] * (self._spec.env.frame_stack - 1), -1)
            earlier = stored.where(has_begun.reshape(-1, *[1] * len(part.shape)), repeated)
            stack = torch.cat((earlier, frame), -1)
            next_state.append(stack[..., frame.shape[-1] :].flatten(1))
            observations[name] = stack.to(observations[name].dtype)
            start = end
        return next_state

    def _masks(self, flat: Tensor) -> Tensors:
        sizes = [part.shape[0] for part in self._ports.masks.values()]
        masks = dict(zip(self._ports.masks, torch.split(flat, sizes, 1), strict=True))
        for head, action in self._spec.spaces.actions.items():
            if action.kind == "choice":  # a choice is required, so an all-false mask allows all
                mask = masks[mask_name(head)]
                masks[mask_name(head)] = mask | ~mask.any(1, keepdim=True)
        return masks


def _write(leaf: Leaf, actions: Tensors) -> Tensor:
    layout = leaf.layout
    heads = [actions[head] for head, _ in heads_of(layout, leaf.name)]
    values = heads[0]
    if layout.sizes:
        values = torch.stack(heads, 1) + torch.tensor(layout.starts)
    elif layout.type == "Box":
        origin, scale, low, high = (torch.from_numpy(x).float() for x in ActionRange.of(layout))
        scaled = origin + scale * values
        values = (scaled.round() if holds_integers(layout) else scaled).maximum(low).minimum(high)
    return values.to(getattr(torch, _port_dtype(layout))).reshape(-1, *layout.shape)


def export_onnx(folder: Path, which: str, path: Path, name: str | None = None) -> str:
    """Writes the model to `path`, and returns a description of its inputs and outputs."""
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: --onnx takes a file in a folder that exists.")
    checkpoint = _in_fp32(select_policy(find_checkpoint(folder, which), name, "--policy"))
    spec = checkpoint.state.spec
    policy = restore_policy(checkpoint, "cpu").eval()
    ports = Ports.of(spec)
    model = _trace(Standalone(_without_float64(policy), spec, ports).eval(), ports)
    _set_metadata(model, spec, checkpoint.state.counters.steps)
    data = model.SerializeToString()
    checked = check_model(data, policy, spec, ports)
    with atomic_path(path) as partial:
        partial.write_bytes(data)
    lines = [f"Wrote {path} from {checkpoint.path}, and checked it on {checked} decisions. Inputs:"]
    for input_name, port in ports.inputs.items():
        shape = ", ".join(["batch", *map(str, port.shape)])
        lines.append(f"  {input_name}: {port.dtype} [{shape}]")
    lines.append(f"Outputs: {', '.join(ports.outputs)}.")
    return "\n".join(lines)


def _in_fp32(checkpoint: Checkpoint) -> Checkpoint:
    spec = checkpoint.state.spec
    network = spec.network.model_copy(update={"precision": "fp32"})
    state = checkpoint.state.model_copy(
        update={"spec": spec.model_copy(update={"network": network})}
    )
    return checkpoint._replace(state=state)


class _Standardizer(nn.Module):
    """This module stands in for a normaliser, whose moments are in float64."""

    mean: Tensor
    rest_of_mean: Tensor
    scale: Tensor

    def __init__(self, moments: RunningMeanVariance) -> None:
        super().__init__()
        # Rounding a large mean could cost more than the values vary, so it is kept in two parts.
        self.register_buffer("mean", moments.mean.float())
        self.register_buffer("rest_of_mean", (moments.mean - self.mean).float())
        self.register_buffer("scale", moments.inverse_deviation().float())

    def standardize(self, values: Tensor) -> Tensor:
        return ((values - self.mean - self.rest_of_mean) * self.scale).clamp(-CLIP, CLIP)


def _without_float64(policy: Policy) -> Policy:
    policy = copy.deepcopy(policy)
    for inputs in [module for module in policy.modules() if isinstance(module, Inputs)]:
        standardizers: Any = {name: _Standardizer(each) for name, each in inputs.moments.items()}
        inputs.moments = standardizers
        inputs.normalizers = nn.ModuleList(standardizers.values())
    return policy.float()


def _trace(module: Standalone, ports: Ports) -> Any:
    # With a batch of 1, the tracer would take that size for a constant.
    example = tuple(
        torch.zeros(2, *port.shape, dtype=getattr(torch, port.dtype))
        for port in ports.inputs.values()
    )
    batch = torch.export.Dim("batch")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                module,
                example,
                input_names=list(ports.inputs),
                output_names=ports.outputs,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise HeadraceError(f"torch cannot export this policy: {cause}") from None
    assert program
    model = program.model_proto
    if any(port.type.tensor_type.shape.dim[0].dim_value for port in model.graph.input):
        raise HeadraceError(
            "The policy fixes the size of the batch when it is traced. In your network or agent, "
            "write x.shape[0] in place of len(x)."
        )
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    if any(each.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for each in inferred):
        raise HeadraceError(
            "The policy computes in float64, which many ONNX runtimes lack. In your network or "
            "agent, keep to float32."
        )
    return model


def _set_metadata(model: Any, spec: RunSpec, steps: int) -> None:
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in {"format": FORMAT, "env": spec.env.id, "steps": steps}.items():
        model.metadata_props.add(key=f"headrace.{key}", value=str(value))


def check_model(model: bytes, policy: Policy, spec: RunSpec, ports: Ports) -> int:
    """Compares the model with the policy on random inputs, and returns the number of decisions."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    wrong = sum(
        _count_wrong(session, policy, spec, ports, count, random) for count in _CHECK_BATCH_SIZES
    )
    total = _CHECK_STEPS * sum(_CHECK_BATCH_SIZES)
    if wrong > _MAX_MISMATCHES:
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
    for _ in range(_CHECK_STEPS):
        raw = _random_observations(
            spec.spaces.observation_layout, "observation", policy, count, random
        )
        given = {name: _find(raw, leaf.path) for name, leaf in ports.observations.items()}
        masks = None
        if ports.masks:
            masks = given[MASK_KEY] = random.random((count, *ports.inputs[MASK_KEY].shape)) < 0.6
            if spec.spaces.mask_source == "observation":
                raw = raw | {MASK_KEY: masks}
        if ports.state_size:
            given[STATE] = state
        exported = dict(zip(ports.outputs, session.run(None, given), strict=True))
        frames = conversion.batched_observations(raw, masks)
        answer = runner.act(np.arange(count), frames, greedy=True).answer
        expected = conversion.batched_actions(answer.actions)
        differs = np.zeros(count, np.bool_)
        for name, leaf in ports.actions.items():
            action_range = 2 * ActionRange.of(leaf.layout).scale if leaf.layout.low else 0
            differs |= _differs(
                exported[name], _find(expected, leaf.path), _TOLERANCE * action_range
            )
        state = exported.get(NEXT_STATE, state)
        if answer.state is not None:
            differs |= _differs(state[:, -answer.state.shape[1] :], answer.state, _TOLERANCE)
        wrong += int(differs.sum())
    return wrong


def _differs(exported: Array, expected: Array, tolerance: Any) -> Array:
    gaps = np.abs(exported.astype(np.float64) - expected).reshape(len(expected), -1)
    return np.asarray(~(gaps <= tolerance).all(1))


def _find(batch: Any, path: tuple[str | int, ...]) -> Any:
    return functools.reduce(operator.getitem, path, batch)


def _random_observations(layout: Layout, name: str, policy: Policy, count: int, random: Any) -> Any:
    """Draws a batch. Vectors lie around the normaliser's mean, since it clips all others."""
    if layout.children or layout.type == "Text":
        children = layout.children
        return {
            c.key: _random_observations(c, f"{name}.{c.key}", policy, count, random)
            for c in children
        }
    part = policy.spaces.observations[name]
    shape = (count, *part.shape)
    if part.kind == "categories":
        values = random.integers(0, layout.sizes, shape) + layout.starts
    elif part.kind != "vector":
        low, high = part.span or (0, 255)
        if part.is_float:
            values = random.uniform(low, high, shape)
        else:
            values = random.integers(low, high + 1, shape)
    else:
        values = random.standard_normal(shape)
        if moments := policy.inputs.moments.get(name):
            mean, variance = (m.numpy()[-shape[1] :] for m in (moments.mean, moments.variance))
            values = mean + values * np.sqrt(variance)
        if np.dtype(layout.dtype).kind != "f":
            values = np.abs(values).round()
    return values.reshape(count, *layout.shape).astype(_port_dtype(layout))
