"""CUDA C++ built at run time, so that users need no compiler, and launched on torch's current stream."""

import ctypes
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.errors import first_line

log = logging.getLogger(__name__)

OPTIONS: dict[str, Any] = {"std": "c++17", "ftz": True}  # without denormals, exp and rsqrt are one instruction each
HEADERS = Path(__file__).with_name("headers")
HOPPER_HEADERS = HEADERS / "ptx.cuh", HEADERS / "lanes.cuh", HEADERS / "hopper.cuh"


def assemble(macros: Mapping[str, object], files: Iterable[Path], **constants: float) -> str:
    """One text with no includes, so that its hash can name its cubin."""
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    for name, value in constants.items():
        kind = float if isinstance(value, float) else int
        lines.append(f"constexpr {kind.__name__} {name} = {kind(value)};")
    return "\n".join(lines + [path.read_text() for path in files])


def architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' if (major, minor) in ((9, 0), (10, 0)) else ''}"


def why_unavailable(device: torch.device) -> str | None:
    """What keeps CUDA kernels from being built for `device`, if anything."""
    if device.type != "cuda" or torch.version.cuda is None:
        return "it needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs sm_80 or later, and this GPU is {architecture(device)}"
    try:
        compile_cubin("", architecture(device))
    except Exception as error:  # a missing package, NVRTC or driver, each with an exception of its own
        return f"cuda-core cannot compile here ({first_line(error)})"
    return None


def compile_cubin(source: str, arch: str) -> bytes:
    from cuda.core import Program, ProgramOptions

    return bytes(Program(source, "c++", ProgramOptions(arch=arch, **OPTIONS)).compile("cubin").code)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec" / "cubins"


def build(source: str, arch: str) -> bytes:
    """The cubin of `source`, from the disk if it has been built before."""
    name = hashlib.sha256(f"{OPTIONS}{source}".encode()).hexdigest()[:32]
    path = cache_folder() / f"{name}.{arch}.cubin"
    try:
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:  # the driver would crash on a damaged one
            return stored[:-32]
    except OSError:
        pass

    cubin = compile_cubin(source, arch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cubin + hashlib.sha256(cubin).digest())
    except OSError as error:
        log.warning("A CUDA kernel cannot be cached (%s): set XDG_CACHE_HOME to a folder that can be written", error)
    return cubin


class Kernel:
    """A function of a cubin, loaded on one GPU. After any tensor maps, its parameters are pointers or 64-bit integers.

    One that is launched `early` keeps to the rules in launch.py.
    """

    def __init__(
        self, cubin: bytes, name: str, threads: int, shared_bytes: int, device: torch.device, early: bool = False
    ) -> None:
        with driver_on(device) as driver:
            self.function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.driver, self.threads, self.shared_bytes, self.device = driver, threads, shared_bytes, device
        self.early = driver.CUlaunchAttribute()
        self.early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self.early.value.programmaticStreamSerializationAllowed = 1
        self.attributes = [self.early] if early else []

    def __call__(
        self, grid: tuple[int, int, int], arguments: Sequence[Tensor | int | None], maps: Sequence[Any] = ()
    ) -> None:
        words, launch = as_words(arguments), self.config(grid)
        addresses = [own.getPtr() for own in maps] + [ctypes.addressof(words) + 8 * i for i in range(len(words))]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        launch.attrs, launch.numAttrs = self.attributes, len(self.attributes)
        with torch.cuda.device(self.device):
            launch.hStream = self.driver.CUstream(torch.cuda.current_stream().cuda_stream)
            checked(self.driver.cuLaunchKernelEx(launch, self.function, ctypes.addressof(pointers), 0))

    def most_clusters(self, size: int) -> int:
        """How many fit on the GPU at once. `size` is the one that the function was compiled with."""
        with driver_on(self.device) as driver:
            return checked(driver.cuOccupancyMaxActiveClusters(self.function, self.config((size, 1, 1))))

    def config(self, grid: tuple[int, int, int]) -> Any:
        launch = self.driver.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.threads, 1, 1
        launch.sharedMemBytes = self.shared_bytes
        return launch


def tensor_map(matrix: Tensor, box_rows: int) -> Any:
    """Describes a matrix to the copy engine as rows of bytes. A box is 128 bytes wide, and copied swizzled."""
    sizes = len(matrix), matrix.shape[1] * matrix.itemsize, matrix.stride(0) * matrix.itemsize
    return encode_map(matrix.device, matrix.data_ptr(), *sizes, box_rows)


@lru_cache(maxsize=4096)
def encode_map(device: torch.device, address: int, rows: int, width: int, stride: int, box_rows: int) -> Any:
    with driver_on(device) as driver:
        long, short = driver.cuuint64_t, driver.cuuint32_t
        encoded = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            [long(width), long(rows)],
            [long(stride)],
            [short(128), short(box_rows)],
            [short(1), short(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return checked(encoded)


@contextmanager
def driver_on(device: torch.device) -> Iterator[Any]:
    from cuda.bindings import driver

    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield driver
    finally:
        checked(driver.cuCtxPopCurrent())


def as_words(arguments: Sequence[Tensor | int | None]) -> ctypes.Array:
    return (ctypes.c_uint64 * len(arguments))(*(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments))


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0] != 0:
        raise RuntimeError(f"The CUDA driver answered {result[0].name}")
    return result[-1]
