"""What the kernels need of a driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, wraps
from importlib.resources import files
from typing import Any

from hal.plugin import DeviceError, Tensor, address, memcpy

Launch = Callable[[Any, int, Sequence[Tensor | None], Sequence[int]], None]
"""`launch(context, groups, tensors, integers)`: a kernel's tensors come first, None as null."""


class GroupSizeError(DeviceError):
    """From `Device.build`: this kernel runs only in groups of at most `limit` work-items."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.limit = limit

    def __str__(self) -> str:
        return f"a kernel runs only in groups of at most {self.limit} work-items"


@dataclass(frozen=True)
class Tuning:
    """Sizes that suit a GPU; docs/performance.md has what they reach. All are powers of two."""

    reduce_group: int = 128  # work-items
    reduce_bytes: int = 16 << 10  # a tile in local memory
    slice_bytes: int = 128  # a wide row is cut into slices of this size
    map_group: int = 256
    map_bytes: int = 16 << 10


class Device(ABC):
    """Compiles each variant of a kernel when it is first needed. Any thread may use it.

    A plugin defines `build`, and may override `position`, `groups_at_once` and `library_matmul`.
    The other members serve the kit's own modules, and may change.
    """

    reaches_pinned = False
    """Whether a kernel may write to pinned host memory, which spares a small result its copy."""

    groups_at_once = 0
    """How many groups with 48 KiB of local memory run at once, if they may wait for each other."""

    def __init__(self, dialect: str, group_limit: int, local_bytes: int) -> None:
        """`dialect` defines the source's keywords; the others bound one work-group."""
        if group_limit < 1:
            raise ValueError(f"group_limit is {group_limit}, and must be at least 1")
        self.dialect = dialect
        self.group_limit = min(1 << (group_limit.bit_length() - 1), 256)
        self.local_bytes = local_bytes
        self.tuning = Tuning()
        self.variants: dict[Hashable, Any] = {}  # each kernel's choices for one kind of call
        self._built: dict[tuple[str, str], Launch | int] = {}  # or the limit that it refused with
        self._narrower: dict[int, Device] = {}

    @abstractmethod
    def build(self, source: str, name: str, group_size: int) -> Launch:
        """Compile the kernel `name`, to run in groups of `group_size` work-items.

        Raise GroupSizeError if this kernel cannot have so many, as when it needs many registers.
        """

    def position(self, tensor: Tensor) -> int:
        """A number that is as aligned as the tensor's first byte."""
        return address(tensor) if tensor.place.allocator.addressable else tensor.byte_offset

    def download(self, context: Any, dst: Tensor, src: Tensor) -> None:
        memcpy(context, dst, src)

    def library_matmul(
        self, context: Any, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, out: Tensor
    ) -> bool:
        """Multiply the matrices, if the vendor's library can."""
        return False

    def kernel(self, name: str, parts: Sequence[str], group: int, **defines: object) -> Launch:
        """The kernel `name` with these macros. A part is a file's name, or lines of source."""
        macros = "".join(
            f"#define {key} {int(value) if isinstance(value, bool) else value}\n"
            for key, value in {"WG": group, **defines}.items()
        )
        source = (
            macros + self.dialect + "".join(map(_read, ("defaults", "elements", "cuts", *parts)))
        )
        if (name, source) not in self._built:
            try:
                self._built[name, source] = self.build(source, name, group)
            except GroupSizeError as refusal:
                if not 0 < refusal.limit < group:
                    raise DeviceError(
                        f"{name} cannot run in groups of {group}: {refusal}"
                    ) from None
                self._built[name, source] = refusal.limit
        if isinstance(built := self._built[name, source], int):
            raise GroupSizeError(built)
        return built

    def narrowed(self, limit: int) -> Device:
        """This device, for the calls whose groups may have only `limit` work-items."""
        if limit not in self._narrower:
            other = copy(self)
            other.group_limit, other.variants = 1 << (limit.bit_length() - 1), {}
            self._narrower[limit] = other
        return self._narrower[limit]


def within_limits(function: Callable[..., None]) -> Callable[..., None]:
    """Start a call over with smaller groups if one of its kernels refuses their size.

    So a function must build a kernel before it launches one that overwrites an input.
    """

    @wraps(function)
    def run(*args: Any) -> None:
        try:
            return function(*args)
        except GroupSizeError as refusal:
            limit = refusal.limit
        start_over(run, limit, *args)

    return run


def start_over(function: Callable[..., None], limit: int, context: Any, *args: Any) -> None:
    """Call it after the `except`, whose traceback would keep the first try's scratch."""
    device = context.device  # a context runs one kernel at a time
    context.device = device.narrowed(limit)
    try:
        function(context, *args)
    finally:
        context.device = device


@cache
def _read(part: str) -> str:
    if "\n" in part:
        return f'#line 1 "rendered"\n{part}'
    text = files("hal.tiles").joinpath("source", f"{part}.cl").read_text(encoding="utf-8")
    return f'#line 1 "{part}.cl"\n{text}'
