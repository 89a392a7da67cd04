"""A CPU marker is the time at which its queue reached it."""

from __future__ import annotations

import time
from typing import Any

from hal.plugin import Event


class CpuEvent(Event):
    def driver_record(self, context: Any) -> float:
        return time.perf_counter()

    def driver_query(self, marker: float) -> bool:
        return True

    def driver_elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1e3
