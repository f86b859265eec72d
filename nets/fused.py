"""Runs MLPs: on a CPU, with the compiled kernel of `fused.c` if that pays.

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
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

log = logging.getLogger(__name__)

# These four mirror fused.c.
_TILE = 16
_MAX_WIDTH = 256
_MAX_LAYERS = 8
_ACTIVATIONS = {NoneType: 0, nn.ReLU: 1, nn.Tanh: 2}

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
"""The kernel would bypass a module's hooks, such as that of spectral norm."""
_MIN_ROWS = 128
_ROWS_PER_SLICE = 512
_MAX_SLICES = 16
_WORK_FOR_TWO = 8_000_000
"""A lone MLP is cut in two from this many rows times parameters, even if its rows are few."""
_ROWS_THAT_REPAY = 250_000
"""Torch takes about as long for this many rows as the compiler takes for the kernel."""
_COMPILE_SECONDS = 20
_FLAGS = "-O3 -march=native -ffp-contract=fast -fno-trapping-math -fopenmp -shared -fPIC"


class _Kernel:
    """This class compiles the kernel when that is due, and holds it."""

    def __init__(self) -> None:
        self.run: Callable[[Any, int, int, int], None] | None = None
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
            log.debug("MLPs run without their compiled kernel: %s", error)


_kernel = _Kernel()


def allow_kernel(at_once: bool) -> None:
    """Lets this process compile the kernel in the background, once that is likely to pay.

    With `at_once`, the first rows that suit it wait for it, so that every run rounds alike.
    """
    if not _kernel.run:
        _kernel.waits = at_once
        _kernel.rows_until_due = 0 if at_once else _ROWS_THAT_REPAY


class Mlp(NamedTuple):
    """An MLP applies its modules in turn to (..., features), as `nn.Sequential` does."""

    features: Tensor
    modules: Iterable[nn.Module]


def run_mlps(*mlps: Mlp) -> Sequence[Tensor]:
    """Returns each MLP's output. Several in one call cost less than each in its own."""
    return run_with_kernel(*mlps) or [
        functools.reduce(lambda values, module: module(values), modules, features)
        for features, modules in mlps
    ]


def run_with_kernel(*mlps: Mlp) -> Sequence[Tensor] | None:
    """Returns each MLP's output, or None if the kernel does not suit them all or is not there."""
    if torch.compiler.is_compiling():
        return None
    if len(dense := list(filter(None, map(_as_dense, mlps)))) < len(mlps):
        return None
    is_in_torch_func = torch._C._are_functorch_transforms_active()  # noqa: SLF001
    if is_in_torch_func or torch.is_autocast_enabled("cpu"):
        return None
    if not _kernel.is_ready_for(sum(each.rows for each in dense)):
        return None
    if not torch.is_grad_enabled():
        return [outputs[-1] for outputs in _forward(dense)]
    tensors = (tensor for each in dense for tensor in (each.features, *each.parameters))
    results: Sequence[Tensor] = _Fused.apply(dense, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Dense(NamedTuple):
    """This is an MLP of plain linear layers, each with one activation or none."""

    features: Tensor
    parameters: Sequence[Tensor]
    """Each layer has its weight here, followed by its bias."""
    activations: Sequence[nn.Module | None]

    @property
    def rows(self) -> int:
        return self.features.shape[:-1].numel()


def _as_dense(mlp: Mlp) -> _Dense | None:
    """Returns the MLP's tensors if the kernel, which trusts every shape and pointer, may run it."""
    features = mlp.features
    if not _is_plain(features) or features.shape[:-1].numel() < _MIN_ROWS:
        return None
    parameters: list[Tensor] = []
    activations: list[nn.Module | None] = []
    for module in mlp.modules:
        if any(map(vars(module).get, _HOOKS)):
            return None
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
            parameters += (module.weight, module.bias)
            activations.append(None)
        elif activations and activations[-1] is None:
            activations[-1] = module
        else:
            return None
    if not all(_is_plain(each) and each.is_contiguous() for each in parameters):
        return None
    shapes = tuple(each.shape for each in parameters)
    if not _has_suitable_layers(features.shape[-1], shapes, tuple(map(type, activations))):
        return None
    return _Dense(features.contiguous(), parameters, activations)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    )


@functools.cache
def _has_suitable_layers(
    inputs: int, shapes: tuple[torch.Size, ...], kinds: tuple[type, ...]
) -> bool:
    sizes = [inputs, *(shape[0] for shape in shapes[::2])]
    expected = [shape for a, b in itertools.pairwise(sizes) for shape in ((b, a), (b,))]
    hidden = sizes[1 : -1 if kinds[-1:] == (NoneType,) else None]
    return (
        list(shapes) == expected
        and 2 <= len(kinds) == len(sizes) - 1 <= _MAX_LAYERS
        and all(kind in _ACTIVATIONS for kind in kinds)
        and all(0 < size <= _MAX_WIDTH for size in sizes)
        and not any(size % _TILE for size in hidden)
    )


class _LayerStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "activation")),
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "x", "y")),
    )


class _MlpStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "depth", "parameters")),
        *((name, ctypes.c_void_p) for name in ("scratch", "output_gradient", "input_gradient")),
        ("layers", _LayerStruct * _MAX_LAYERS),
    )


class _Pass(NamedTuple):
    """A pass holds the tensors that the kernel reads and writes for one MLP. See `fused.c`."""

    mlp: _Dense
    outputs: Sequence[Tensor]
    scratch: Tensor | None
    output_gradient: Tensor | None = None
    input_gradient: Tensor | None = None


def _size_of(mlp: _Dense) -> int:
    return sum(map(Tensor.numel, mlp.parameters))


def _count_slices(mlps: Sequence[_Dense]) -> int:
    """Returns how many parts each MLP's rows are cut into. The threads must not decide that."""
    rows = mlps[0].rows
    needs_two = len(mlps) == 1 and rows * _size_of(mlps[0]) >= _WORK_FOR_TWO
    return min(_MAX_SLICES, max(1 + needs_two, rows // _ROWS_PER_SLICE))


def _run(passes: Sequence[_Pass], slices: int, threads: int) -> None:
    structs = (_MlpStruct * len(passes))()
    for struct, (mlp, outputs, *buffers) in zip(structs, passes, strict=True):
        addresses = (None if each is None else each.data_ptr() for each in buffers)
        struct.__init__(mlp.rows, len(outputs), _size_of(mlp), *addresses)
        values = [each.data_ptr() for each in (mlp.features, *outputs)]
        for index, activation in enumerate(mlp.activations):
            weight, bias = mlp.parameters[2 * index : 2 * index + 2]
            pointers = (weight.data_ptr(), bias.data_ptr(), *values[index : index + 2])
            struct.layers[index] = (*weight.shape[::-1], _ACTIVATIONS[type(activation)], *pointers)
    assert _kernel.run
    _kernel.run(structs, len(passes), slices, min(threads, len(passes) * slices))


def _forward(mlps: Sequence[_Dense]) -> list[Sequence[Tensor]]:
    """Returns the output of each layer of each MLP."""
    threads = torch.get_num_threads()
    passes = []
    for mlp in mlps:
        empty, leading = mlp.features.new_empty, mlp.features.shape[:-1]
        outputs = [empty(*leading, *bias.shape) for bias in mlp.parameters[1::2]]
        passes.append(_Pass(mlp, outputs, empty(threads, _size_of(mlp))))
    _run(passes, _count_slices(mlps), threads)
    return [each.outputs for each in passes]


class _Fused(torch.autograd.Function):
    """This function takes the MLPs, and then again each one's features and parameters."""

    @staticmethod
    def forward(ctx: Any, mlps: Sequence[_Dense], *tensors: Tensor) -> tuple[Tensor, ...]:
        by_mlp = _forward(mlps)
        saved: list[Tensor] = []
        for mlp, (*hidden, last) in zip(mlps, by_mlp, strict=True):
            # Without an activation the last output is not read, and may be changed in place.
            saved += (mlp.features, *mlp.parameters, *hidden)
            saved.append(mlp.features if mlp.activations[-1] is None else last)
        ctx.save_for_backward(*saved)
        ctx.activations = [mlp.activations for mlp in mlps]
        ctx.set_materialize_grads(False)
        return tuple(outputs[-1] for outputs in by_mlp)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved, nodes = iter(ctx.saved_tensors), iter(ctx.next_functions)
        mlps, layer_outputs = [], []
        for activations in ctx.activations:
            features, *parameters = itertools.islice(saved, 1 + 2 * len(activations))
            mlps.append(_Dense(features, parameters, activations))
            layer_outputs.append(list(itertools.islice(saved, len(activations))))
        if torch.is_grad_enabled():  # the gradient itself will be differentiated
            return None, *itertools.chain(*map(_differentiable_gradients, mlps, gradients))
        slices = _count_slices(mlps)
        passes = []
        for mlp, outputs, gradient in zip(mlps, layer_outputs, gradients, strict=True):
            (of_features, _), *of_parameters = itertools.islice(nodes, 1 + len(mlp.parameters))
            if gradient is None:
                passes.append(_Pass(mlp, outputs, None))
                continue
            is_trained = any(_is_wanted(node) for node, _ in of_parameters)
            sums = gradient.new_empty(slices, _size_of(mlp)) if is_trained else None
            room = torch.empty_like(mlp.features) if _is_wanted(of_features) else None
            passes.append(_Pass(mlp, outputs, sums, gradient.contiguous(), room))
        reached = [each for each in passes if each.output_gradient is not None]
        if reached:
            _run(reached, slices, torch.get_num_threads())
        return None, *itertools.chain(*map(_gradients_of, passes))


def _is_wanted(node: Any) -> bool:
    """Returns whether this backward pass goes on to a node. An actor's loss skips the critics'."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # noqa: SLF001
    except RuntimeError:  # it is among the inputs of `torch.autograd.grad`
        return True


def _gradients_of(done: _Pass) -> Sequence[Tensor | None]:
    """Returns the gradients of an MLP's features and parameters."""
    parameters = done.mlp.parameters
    if done.scratch is None:
        return done.input_gradient, *[None] * len(parameters)
    sums = list(done.scratch[0].split_with_sizes(list(map(Tensor.numel, parameters))))
    for index in range(0, len(sums), 2):
        outputs, inputs = parameters[index].shape
        flat = sums[index]
        sums[index] = flat.view(inputs, -1).T if inputs % _TILE else flat.view(outputs, -1)
    return done.input_gradient, *sums


def _differentiable_gradients(mlp: _Dense, gradient: Tensor | None) -> Sequence[Tensor | None]:
    # Views keep apart the gradients of a tensor that several MLPs share.
    tensors = [each.view_as(each) for each in (mlp.features, *mlp.parameters)]
    wanted = [each for each in tensors if each.requires_grad]
    if gradient is None or not wanted:
        return [None] * len(tensors)
    outputs = tensors[0]
    for weight, bias, activation in zip(tensors[1::2], tensors[2::2], mlp.activations, strict=True):
        outputs = linear(outputs, weight, bias)
        outputs = outputs if activation is None else activation(outputs)
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return [next(found) if each.requires_grad else None for each in tensors]
