"""Chooses the device that a process computes on, and the precision that it uses there."""

import functools
import logging
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..core.errors import ConfigError
from .config import Device, NetworkConfig

log = logging.getLogger(__name__)

_ModuleT = TypeVar("_ModuleT", bound=torch.nn.Module)
_DEVICE_FILES = Path("/dev")


def choose_device(wanted: Device, setting: str, turn: int = 0) -> torch.device:
    """Returns the device that `wanted` asks for, and makes a GPU the current CUDA device.

    `setting` is the name that error messages give. `turn` picks the GPU, modulo their number, so
    that consecutive processes get different ones.
    """
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{setting} is cuda, but torch sees no GPU. {_remedy(setting)}")
    if wanted == "mps" and not torch.backends.mps.is_available():
        raise ConfigError(f"{setting} is mps, but torch sees no Apple GPU. Set it to auto or cpu.")
    if wanted in ("cpu", "mps"):
        return torch.device(wanted)
    if not torch.cuda.is_available():
        if _has_unused_gpu():
            log.warning("Using the CPU, though this machine has a GPU. %s", _remedy(setting))
        return torch.device("cpu")
    device = torch.device("cuda", turn % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only 10 bits of the mantissa
    return device


def tune_convolutions() -> None:
    """Has cuDNN time its kernels for each new shape, which can take a second, and keep the best.

    That repays only the learner. Whatever acts meets many batch sizes, and its callers would wait.
    """
    torch.backends.cudnn.benchmark = True


def _has_unused_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _remedy(setting: str) -> str:
    cause = "This torch was built without CUDA: install one with it"
    if torch.version.cuda:
        cause = (
            f"This torch needs a driver for CUDA {torch.version.cuda}: update the driver, or "
            "install a torch for an older CUDA"
        )
    return f"{cause}. To use the CPU, set {setting} to cpu."


def make_deterministic(device: torch.device) -> None:
    """Turns off nondeterministic GPU kernels. A CPU is deterministic already."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True, warn_only=True)


def is_apple(device: torch.device) -> bool:
    """Returns whether the device is an Apple GPU, which has no float64."""
    return device.type == "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if is_apple(device) else torch.float64


def move_to(module: _ModuleT, device: torch.device) -> _ModuleT:
    """Moves the module to the device. On an Apple GPU, its float64 tensors become float32.

    `Module.to` moves only parameters and buffers. This also moves the tensors that are plain
    attributes, alone or in lists, tuples and dicts. Two names for one tensor remain so.
    """
    before = _registered_tensors(module)
    (module.float() if is_apple(device) else module).to(device)
    after = _registered_tensors(module)
    # Each entry holds the original too, so that no other object can take its id.
    moved: dict[int, tuple[Any, Any]] = {id(old): (old, after[k]) for k, old in before.items()}

    def move(value: Any) -> Any:
        if id(value) in moved:
            return moved[id(value)][1]
        if isinstance(value, torch.Tensor):
            dtype = widest_float(device) if value.dtype == torch.float64 else value.dtype
            moved[id(value)] = (value, value.to(device, dtype))
            return moved[id(value)][1]
        if isinstance(value, tuple):
            items = [move(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", tuple)(items)  # a named tuple keeps its class
        elif isinstance(value, list | dict):
            moved[id(value)] = (value, value)
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := move(item)) is not item:
                    value[key] = new
        return value

    for part in module.modules():
        move(vars(part))
    return module


def _registered_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = dict(module.named_buffers(remove_duplicate=False))
    return buffers | dict(module.named_parameters(remove_duplicate=False))


@functools.cache
def has_native_bf16(device: torch.device) -> bool:
    """Returns whether the hardware has bf16. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if is_apple(device):
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def uses_bf16(config: NetworkConfig, device: torch.device) -> bool:
    """Returns whether encoders run in bf16 on this device."""
    if config.precision == "auto":
        return config.type != "mlp" and has_native_bf16(device)
    return config.precision == "bf16"
