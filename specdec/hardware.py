"""What the machine has, and how to move data onto it without waiting."""

import gc
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from specdec.errors import SpecdecError

DTYPES = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdigit():
        raise SpecdecError(f"Unknown device {name!r}: use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise SpecdecError(f"There is no GPU {name!r} here ({torch.cuda.device_count()} found): use device=auto.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """`auto` is BF16 on a GPU and float32 on a CPU. `fastest` is also BF16 on a CPU that has instructions for it."""
    if name in ("auto", "fastest"):
        fast_cpu = name == "fastest" and torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if device.type == "cuda" or fast_cpu else torch.float32
    if (dtype := DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise SpecdecError(f"Unknown dtype {name!r}: use auto, fastest, {', '.join(DTYPES)}.")
    return dtype


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unreserved, stats = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_stats_as_nested_dict(device)
    return unreserved + stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]


def release_memory(device: torch.device) -> None:
    """Models and engines hold cycles, so dropping one does not free it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def upload(values: Sequence | np.ndarray | Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy to the device through pinned memory, so that the host does not wait for the work already queued."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Arrays of integers in one copy, each in its own shape."""
    return split_like(upload(joined(arrays), device), arrays)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, axis=None)


def split_like(whole: Tensor, arrays: Sequence[np.ndarray]) -> list[Tensor]:
    parts = whole.split_with_sizes([array.size for array in arrays])
    return [part if array.ndim == 1 else part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
