"""Where CUDA and ROCm differ."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any, ClassVar

from hal.plugin import BackendUnavailableError


class Vendor(ABC):
    is_hip: ClassVar[bool]
    title: ClassVar[str]
    get_binding: ClassVar[str]  # remedies
    get_driver: ClassVar[str]
    get_compiler: ClassVar[str]
    get_dnn: ClassVar[str]
    dnn_prefix: ClassVar[str]  # of Create, SetStream and Destroy
    dlpack_type: ClassVar[int]
    default_stream: ClassVar[int]  # as DLPack numbers it
    forbidden_streams: ClassVar[tuple[int, ...]]

    @abstractmethod
    def compile(
        self, source: str, name: str, properties: dict[str, Any], headers: bool
    ) -> tuple[bytes, str]:
        """The binary for a device with these properties, and the kernel's symbol in it."""

    @abstractmethod
    def dnn_library(self) -> ctypes.CDLL:
        """Load it, or raise OSError."""

    @abstractmethod
    def record_device(self, event: int) -> None:
        """Record `event` behind all the streams of the current device."""

    @abstractmethod
    def describe_version(self, number: int) -> str:
        """The driver's version as people write it."""

    def parameter_sizes(self, function: int) -> list[int] | None:
        """A kernel's, if the driver can tell."""
        return None

    def declared_sizes(
        self, source: str, name: str, properties: dict[str, Any]
    ) -> list[int] | None:
        """The same, if the compiler can tell."""
        return None

    def count_devices(self) -> int:
        """Import CuPy and start the driver, or say which part is missing."""
        if find_spec("cupy") is None:
            raise BackendUnavailableError(
                "CuPy is not installed", missing="binding", remedy=self.get_binding
            )
        try:
            from cupy.cuda import runtime
        except ImportError as error:
            cause = error.__cause__ or error
            hip = "libamdhip" in str(cause) or "libroc" in str(cause)
            self._check_build(hip if hip else self.is_hip)
            raise BackendUnavailableError(
                f"CuPy cannot load its libraries ({cause})",
                missing="driver",
                remedy=self.get_driver,
            ) from error
        self._check_build(runtime.is_hip)
        try:
            count: int = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            if "NoDevice" not in str(error):
                raise BackendUnavailableError(
                    f"the {self.title} driver is missing or too old ({error})",
                    missing="driver",
                    remedy=self.get_driver,
                ) from error
            count = 0
        if not count:
            raise BackendUnavailableError(
                f"the {self.title} driver found no device",
                missing="device",
                remedy="Check that this process may see a GPU.",
            )
        try:
            from cupy_backends.cuda.libs import nvrtc

            nvrtc.getVersion()
        except (ImportError, RuntimeError) as error:
            raise BackendUnavailableError(
                f"the run-time compiler cannot be loaded ({str(error).splitlines()[0]})",
                missing="compiler",
                remedy=self.get_compiler,
            ) from error
        return count

    def _check_build(self, is_hip: bool) -> None:
        if is_hip != self.is_hip:
            raise BackendUnavailableError(
                f"the installed CuPy is the build for {'ROCm' if is_hip else 'CUDA'}",
                missing="build",
                remedy=f"The two builds cannot share an environment. {self.get_binding}",
            )
