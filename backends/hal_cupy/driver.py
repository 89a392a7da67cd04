"""Calling the driver on the right device, and what each vendor must say of its own."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from hal.plugin import BackendUnavailableError, DeviceError
from hal_cupy import binding

T = TypeVar("T")

# The errors after which a process must be restarted: bad addresses, bad instructions, failed
# assertions and the like. CUDA and HIP number them alike.
FAULTS = {226, 700, 702, 710, *range(714, 720), 721, 810, 911}


class Guard:
    """Makes one device current for a call, and leaves the thread's as it was found.

    It keeps nothing between calls, so an interrupt cannot mislead a later one.
    """

    lost: ClassVar[str | None] = None  # why no device takes calls any more

    def __init__(self, index: int) -> None:
        self.index = index
        self.runtime = runtime = binding.cupy().cuda.runtime
        self.errors = (runtime.CUDARuntimeError, binding.api().CUDADriverError)
        # What the thread has selected, how to change that, and what stands for this device.
        self.current, self.select = runtime.getDevice, runtime.setDevice
        self.own: int | None = index
        self.is_alone = runtime.getDeviceCount() == 1  # so no other device can be current

    def run(self, function: Callable[..., T], *args: Any) -> T:
        try:
            previous = self.current()
            if previous == self.own and not self.lost:
                return function(*args)
            back = self.prepare(previous)
            try:
                self.select(self.own)
                return function(*args)
            finally:
                back()
        except self.errors as error:
            raise self.device_error(error) from error

    @contextmanager
    def activate(self, stream: Any) -> Iterator[None]:
        """For users' code. Unlike `run`, an interrupt at either end can leave both current."""
        try:
            previous = self.current()
            back = None if previous == self.own and not self.lost else self.prepare(previous)
            try:
                if back:
                    self.select(self.own)
                with stream:
                    yield
            finally:
                if back:
                    back()
        except self.errors as error:
            raise self.device_error(error) from error

    def prepare(self, previous: int) -> Callable[[], object]:
        """The way back from a switch. It must run no Python code, which Ctrl-C could cut short."""
        return partial(self.select, previous)

    def device_error(self, error: Any) -> DeviceError:
        if error.status in FAULTS:
            return DeviceError(
                f"a device fault ({error}) has made the GPU unusable until this process exits"
            )
        return DeviceError(str(error))


class Lease:
    """Puts a driver's object on a list when it is dropped, which may be under any device."""

    __slots__ = ("_on_drop", "item")
    __del__ = property(attrgetter("_on_drop"))  # Python code here would swallow Ctrl-C

    def __init__(self, item: Any, returns: list[Any]) -> None:
        self.item = item
        self._on_drop = partial(returns.append, item)


class Vendor(ABC):
    guard_class: ClassVar[type[Guard]] = Guard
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
        binding.check(self.get_binding)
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
            binding.nvrtc().getVersion()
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
