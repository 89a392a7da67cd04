"""Print the extras that suit this machine, as pip takes them. Needs nothing installed."""

import ctypes
import platform
import sys
from pathlib import Path

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def nvidia():
    """The driver's CUDA version and the first GPU's compute capability, or None."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, 0)
    )
    return None if failed else (version.value // 1000, (major.value, minor.value))


def choose(system, machine, libc, gpu, amd):
    extras = []
    if (system, machine, libc) == ("linux", "x86_64", "glibc"):  # PoCL's only wheel
        extras.append("pocl")
    elif system == "darwin" or (system, machine) == ("linux", "aarch64"):
        extras.append("opencl")
    if gpu and gpu[0] >= 12:
        # CUDA 13 cannot compile for GPUs before Turing, whatever the driver.
        extras.append("cuda13" if gpu[0] >= 13 and gpu[1] >= (7, 5) else "cuda12")
    elif amd:
        extras.append("rocm")
    return f"[{','.join(extras)}]" if extras else ""


if __name__ == "__main__":
    amd = Path("/dev/kfd").exists() and Path("/opt/rocm/lib/libamdhip64.so.7").exists()
    print(choose(sys.platform, platform.machine(), platform.libc_ver()[0], nvidia(), amd))
