"""Another library that owns a stream, and the memory that is used on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from hal.dtypes import DType


class Lender(Protocol):
    out_of_memory: type[Exception]
    """What `new` raises when the device is full."""

    def new(
        self, shape: tuple[int, ...], dtype: DType, lod: Any = None, layout: str | None = None
    ) -> Any:
        """A lent tensor, in memory that is free for work on the stream."""

    def alarm(self, explain: Callable[..., Exception]) -> Any:
        """See `hal.plugin.alarm`."""

    def kept_with(self, ids: Any) -> dict[Any, Any] | None:
        """Where the sort of its own array may stay for a while, if anywhere."""

    def check_not_capturing(self, what: str) -> None:
        """Raise if the stream's work is being recorded for replays, which `what` cannot join."""
