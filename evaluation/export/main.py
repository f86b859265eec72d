"""Traces a checkpoint's policy, checks the result, and only then writes it."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from ...agents.spec import RunSpec
from ...core.errors import ConfigError, HeadraceError
from ...core.files import replacing
from ...runs.checkpoints import Checkpoint, find_checkpoint
from ..policy import restore_policy, select_policy
from .check import check_model
from .graph import Standalone
from .ports import Ports

FORMAT = 1
_OPSET = 18


def export_onnx(folder: Path, which: str, path: Path, name: str | None = None) -> str:
    """Returns what the file takes and gives, in words."""
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: --onnx takes a file in a folder that exists.")
    checkpoint = _in_fp32(select_policy(find_checkpoint(folder, which), name, "--policy"))
    spec = checkpoint.state.spec
    policy = restore_policy(checkpoint, "cpu").eval()
    ports = Ports.of(spec)
    model = _trace(Standalone(policy, spec, ports).eval(), ports)
    _label(model, spec, checkpoint.state.counters.steps)
    data = model.SerializeToString()
    checked = check_model(data, policy, spec, ports)
    with replacing(path) as partial:
        partial.write_bytes(data)
    inputs = (
        f"  {name}: {port.dtype} {['batch', *port.shape]}" for name, port in ports.inputs.items()
    )
    return "\n".join(
        (
            f"Wrote {path} from {checkpoint.path}, and checked it on {checked} decisions. Inputs:",
            *(line.replace("'batch'", "batch") for line in inputs),
            f"Outputs: {', '.join(ports.outputs)}.",
        )
    )


def _in_fp32(checkpoint: Checkpoint) -> Checkpoint:
    spec = checkpoint.state.spec
    network = spec.network.model_copy(update={"precision": "fp32"})
    state = checkpoint.state.model_copy(
        update={"spec": spec.model_copy(update={"network": network})}
    )
    return checkpoint._replace(state=state)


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
    return model


def _label(model: Any, spec: RunSpec, steps: int) -> None:
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in {"format": FORMAT, "env": spec.env.id, "steps": steps}.items():
        model.metadata_props.add(key=f"headrace.{key}", value=str(value))
