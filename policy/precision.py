"""Where bf16 is used."""

import torch

from .spec import NetworkConfig


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def uses_bf16(config: NetworkConfig, device: torch.device) -> bool:
    if config.precision == "auto":
        return config.type != "mlp" and has_native_bf16(device)
    return config.precision == "bf16"
