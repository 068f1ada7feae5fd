"""Finds what keeps a piece of PyTorch code out of a CUDA graph, by running it and watching each op.

A graph replays kernels and nothing else. So the host must neither need a value from the device nor send it one.
"""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
WAITS = "called a synchronizing CUDA operation"  # PyTorch's words


@contextmanager
def watching(device: torch.device) -> Iterator[list[str]]:
    """Gives a list, which afterwards says what the code did that a graph cannot, and where."""
    found: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as warned, ExitStack() as on_exit:
        if (
            device.type == "cuda"
        ):  # some ops wait inside, such as grouped products on cards that have no kernel for them
            on_exit.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        with MethodWatcher(found), OpWatcher(found, device):
            yield found
    if any(WAITS in str(warning.message) for warning in warned):
        found.append("has an op that waits for the GPU")


class MethodWatcher(TorchFunctionMode):
    """For the two ways of reading a tensor that are no ops."""

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, method: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if method in (Tensor.tolist, Tensor.numpy):
            self.found.append(f"reads a value on the host ({caller()})")
        return method(*args, **kwargs or {})


class OpWatcher(TorchDispatchMode):
    def __init__(self, found: list[str], device: torch.device) -> None:
        super().__init__()
        self.found, self.device = found, device

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with self:  # in inference mode, an op that is made of others comes whole, and only its parts are tagged
            result = op.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = op(*args, **kwargs or {})
            if fault := self.fault_of(op, args, result):
                self.found.append(f"{fault} ({caller()})")
        return result

    def fault_of(self, op: Any, args: tuple, result: Any) -> str | None:
        if op.overloadpacket in INDEXING:
            has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
            return "makes a tensor whose shape depends on values" if has_mask else None
        if torch.Tag.dynamic_output_shape in op.tags:
            return "makes a tensor whose shape depends on values"
        if torch.Tag.data_dependent_output in op.tags and args[0].device == self.device:
            return "reads a value on the host"
        if op.overloadpacket is aten.lift_fresh and result.device == self.device:
            return "makes a tensor from the host's numbers"
        if op.overloadpacket in (aten._to_copy, aten.copy_):
            source = args[op.overloadpacket is aten.copy_]
            return "copies between devices" if isinstance(source, Tensor) and source.device != result.device else None
        return None


def caller() -> str:
    """The innermost line that is neither PyTorch's nor the watchers'."""
    skipped = __file__, f"{Path(torch.__file__).parent}/"
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    return next(f"{Path(file).name}, line {line}" for file, line in places if not file.startswith(skipped))
