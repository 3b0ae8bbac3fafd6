"""Refuse work that cannot fit, before it starts."""

import psutil
import torch


def require_memory(size: float, device: torch.device, what: str, fix: str) -> None:
    """Raise unless `size` bytes are free on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    if size > free:
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB "
            f"free. {fix}"
        )
