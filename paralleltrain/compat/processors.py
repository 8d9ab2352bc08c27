"""What torch knows of the processor."""

import platform

import torch


def cpu_has_bf16() -> bool:
    """Whether it multiplies bfloat16 numbers itself, and oneDNN is there to have it do so."""
    onednn = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled):
        return False
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    # On x86, that answer includes emulation with older instructions.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not is_x86 or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
