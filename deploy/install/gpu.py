"""Queries the CUDA driver API for the machine's GPUs."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass

from . import InstallError

CUDA_MAJORS = (12, 13)  # each has a GPU extra
TURING = (7, 5)  # the oldest compute capability that CUDA 13 compiles for
CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE = 34, 100
COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor, in CUdevice_attribute
CPU_HINT = "To install for the CPU instead, set CUDA_VISIBLE_DEVICES to an empty value."


@dataclass(frozen=True)
class Gpu:
    cuda_major: int  # the newest that both the driver and the GPUs support
    compute_capability: tuple[int, ...] = TURING  # the lowest among the GPUs


class NoGpuError(InstallError):
    """The machine has no GPU, as opposed to a driver that fails."""


def query_gpu() -> Gpu:
    if os.getenv("CUDA_VISIBLE_DEVICES") == "":
        raise NoGpuError("CUDA_VISIBLE_DEVICES is empty")
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError("NVIDIA's driver (libcuda.so.1) is not on the library path") from None
    status = cuda.cuInit(0)
    if status in (CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE):
        raise NoGpuError("NVIDIA's driver reports no GPU")
    _check_status("cuInit", status)

    def query_integer(function_name: str, *arguments: int) -> int:
        value = ctypes.c_int()
        _check_status(function_name, cuda[function_name](ctypes.byref(value), *arguments))
        return value.value

    def query_capability(index: int) -> tuple[int, ...]:
        device = query_integer("cuDeviceGet", index)
        return tuple(
            query_integer("cuDeviceGetAttribute", attribute, device)
            for attribute in COMPUTE_CAPABILITY_ATTRIBUTES
        )

    driver_major = query_integer("cuDriverGetVersion") // 1000
    if driver_major < CUDA_MAJORS[0]:
        raise InstallError(
            f"NVIDIA's driver supports CUDA {driver_major}, and planserve needs CUDA 12 "
            f"(driver 525 or later). {CPU_HINT}"
        )
    capability = min(map(query_capability, range(query_integer("cuDeviceGetCount"))))
    return Gpu(min(driver_major, CUDA_MAJORS[-1]) if capability >= TURING else 12, capability)


def _check_status(function_name: str, status: int) -> None:
    if status:
        raise InstallError(
            f"NVIDIA's driver is installed, but {function_name} fails with CUDA error {status}. "
            f"Check nvidia-smi; a driver upgrade needs a reboot. {CPU_HINT}"
        )
