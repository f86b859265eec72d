"""Runs a stack of dense layers: on a CPU, with the compiled kernel of `fused.c` if that pays.

With narrow layers, torch spends as long between its matrix products as in them. The kernel gives
the same results up to rounding. Nothing needs it, and a machine without a C compiler goes without.
"""

import ctypes
import functools
import itertools
import logging
import math
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

log = logging.getLogger(__name__)

# These four mirror fused.c.
_TILE = 16
_MAX_WIDTH = 256
_MAX_LAYERS = 8
_ACTIVATIONS = {NoneType: 0, nn.ReLU: 1, nn.Tanh: 2}

_MIN_ROWS = 128
_ROWS_PER_SLICE = 512
_MAX_SLICES = 16
_ROWS_THAT_REPAY = 250_000
"""Torch takes about as long for this many rows as the compiler takes for the kernel."""
_COMPILE_SECONDS = 20
_FLAGS = "-O3 -march=native -ffp-contract=fast -fno-trapping-math -fopenmp -shared -fPIC"


class _Kernel:
    """This class compiles the kernel when that is due, and holds it."""

    def __init__(self) -> None:
        self.run: Callable[[Any, int], None] | None = None
        self.rows_until_due = math.inf
        self.waits = False

    def is_ready_for(self, rows: int) -> bool:
        self.rows_until_due -= rows
        if self.rows_until_due < 0:
            self.rows_until_due = math.inf
            compiling = threading.Thread(target=self._compile, name="compiler")
            compiling.start()
            compiling.join(None if self.waits else 0)
        return self.run is not None

    def _compile(self) -> None:
        """Compiles and loads the kernel. It suits only this processor, so no file is kept."""
        try:
            with tempfile.TemporaryFile() as file:  # it has no name, so even a kill leaves nothing
                library = f"/dev/fd/{file.fileno()}"
                source = str(Path(__file__).with_suffix(".c"))
                subprocess.run(
                    [os.environ.get("CC") or "cc", *_FLAGS.split(), source, "-o", library],
                    pass_fds=[file.fileno()],
                    capture_output=True,
                    timeout=_COMPILE_SECONDS,
                    check=True,
                )
                self.run = ctypes.CDLL(library).run
        except (OSError, subprocess.SubprocessError) as error:
            log.debug("Dense layers run without their compiled kernel: %s", error)


_kernel = _Kernel()


def allow_kernel(at_once: bool) -> None:
    """Lets this process compile the kernel in the background, once that is likely to pay.

    With `at_once`, the first rows that suit it wait for it, so that every run rounds alike.
    """
    if not _kernel.run:
        _kernel.waits = at_once
        _kernel.rows_until_due = 0 if at_once else _ROWS_THAT_REPAY


def dense(
    features: Tensor, layers: Sequence[nn.Linear], activations: Sequence[nn.Module | None]
) -> Tensor:
    """Applies each layer, and then its activation if it has one, to (..., features)."""
    parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
    suits = _suits_kernel(features, parameters, activations)
    if not (suits and _kernel.is_ready_for(features.shape[:-1].numel())):
        return _with_torch(features, activations, parameters)
    if not torch.is_grad_enabled():
        return _forward(features.contiguous(), activations, parameters)[-1]
    outputs: Tensor = _Fused.apply(features.contiguous(), activations, *parameters)  # type: ignore[no-untyped-call]
    return outputs


def _with_torch(
    features: Tensor, activations: Sequence[nn.Module | None], parameters: Sequence[Tensor]
) -> Tensor:
    for weight, bias, activation in zip(
        parameters[::2], parameters[1::2], activations, strict=True
    ):
        features = linear(features, weight, bias)
        features = features if activation is None else activation(features)
    return features


def _suits_kernel(
    features: Tensor, parameters: Sequence[Tensor], activations: Sequence[nn.Module | None]
) -> bool:
    """Returns whether the kernel may run these layers. It trusts every shape and pointer."""
    if torch.compiler.is_compiling() or features.shape[:-1].numel() < _MIN_ROWS:
        return False
    is_in_torch_func = torch._C._are_functorch_transforms_active()  # noqa: SLF001
    if is_in_torch_func or torch.is_autocast_enabled("cpu"):
        return False
    return (
        type(features) is Tensor
        and features.is_cpu
        and features.dtype == torch.float32
        and all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in parameters)
        and _has_suitable_layers(
            features.shape[-1],
            features.requires_grad,
            tuple(each.shape for each in parameters),
            tuple(map(type, activations)),
        )
    )


@functools.cache
def _has_suitable_layers(
    inputs: int, needs_gradient: bool, shapes: tuple[torch.Size, ...], kinds: tuple[type, ...]
) -> bool:
    sizes = [inputs, *(shape[0] for shape in shapes[::2])]
    expected = [s for a, b in itertools.pairwise(sizes) for s in ((b, a), (b,))]
    # Only the stack's two ends may have sizes that do not fill tiles, and no layer may have both.
    is_first_free = len(kinds) > 1 and not needs_gradient
    tiled = sizes[is_first_free : -1 if kinds[-1] is NoneType else None]
    return (
        list(shapes) == expected
        and len(kinds) <= _MAX_LAYERS
        and all(kind in _ACTIVATIONS for kind in kinds)
        and all(0 < size <= _MAX_WIDTH for size in sizes)
        and not any(size % _TILE for size in tiled)
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "activation")),
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "x", "y")),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "slices", "depth", "parameters")),
        *((name, ctypes.c_void_p) for name in ("output_gradient", "input_gradient", "scratch")),
        ("layers", _Layer * _MAX_LAYERS),
    )


def _run(
    values: Sequence[Tensor],
    activations: Sequence[nn.Module | None],
    parameters: Sequence[Tensor],
    *gradients: Tensor,
) -> Tensor:
    """Runs a pass, and returns its scratch space, as `fused.c` describes.

    Args:
        values: the stack's input, and each layer's output.
        activations: one for each layer.
        parameters: each layer's weight and bias.
        gradients: for a backward pass, that of the output, and room for the input's if wanted.
    """
    rows = values[0].shape[:-1].numel()
    slices = min(_MAX_SLICES, max(1, rows // _ROWS_PER_SLICE))
    size = sum(map(Tensor.numel, parameters))
    scratch = values[0].new_empty(slices if gradients else 1, size)
    call = _Call(rows, slices, len(activations), size, *map(Tensor.data_ptr, gradients))
    call.scratch = scratch.data_ptr()
    for index, activation in enumerate(activations):
        weight, bias = parameters[2 * index : 2 * index + 2]
        pointers = map(Tensor.data_ptr, (weight, bias, *values[index : index + 2]))
        call.layers[index] = (*weight.shape[::-1], _ACTIVATIONS[type(activation)], *pointers)
    assert _kernel.run
    _kernel.run(ctypes.byref(call), min(torch.get_num_threads(), slices))
    return scratch


def _forward(
    features: Tensor, activations: Sequence[nn.Module | None], parameters: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the features, followed by each layer's output."""
    leading = features.shape[:-1]
    values = [features, *(features.new_empty(*leading, *bias.shape) for bias in parameters[1::2])]
    _run(values, activations, parameters)
    return values


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, activations: Any, *parameters: Tensor) -> Tensor:
        values = _forward(features, activations, parameters)
        ctx.activations = activations
        # Without an activation, the last output is not read, and a caller may change it in place.
        last = features if activations[-1] is None else values[-1]
        ctx.save_for_backward(*values[:-1], last, *parameters)
        return values[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved = ctx.saved_tensors
        count = len(ctx.activations) + 1
        values, parameters = saved[:count], saved[count:]
        if torch.is_grad_enabled():  # the gradient itself will be differentiated
            return _differentiable_gradients(ctx, values[0], parameters, gradient)
        of_features = [torch.empty_like(values[0])] if ctx.needs_input_grad[0] else []
        flat = _run(values, ctx.activations, parameters, gradient.contiguous(), *of_features)[0]
        sums = list(flat.split_with_sizes(list(map(Tensor.numel, parameters))))
        for index in range(0, len(sums), 2):
            outputs, inputs = parameters[index].shape
            own = sums[index]
            sums[index] = own.view(inputs, -1).T if inputs % _TILE else own.view(outputs, -1)
        return next(iter(of_features), None), None, *sums


def _differentiable_gradients(
    ctx: Any, features: Tensor, parameters: Sequence[Tensor], gradient: Tensor
) -> tuple[Tensor | None, ...]:
    outputs = _with_torch(features, ctx.activations, parameters)
    wanted = [each for each in (features, *parameters) if each.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)
