"""A marker is one of the driver's events."""

from __future__ import annotations

from typing import Any

from hal.plugin import Event
from hal_cupy import driver

_NO_TIMING = 2
_NOT_READY = 600  # in CUDA and in HIP


class Marker:
    """Make it under the place's guard. Its event is reused, so dropping it calls no driver."""

    __slots__ = ("_spares", "event")

    def __init__(self, place: Any, timing: bool = False) -> None:
        self._spares: list[int] = place.spare_events[timing]
        try:
            self.event: int = self._spares.pop()
        except IndexError:
            flags = 0 if timing else _NO_TIMING
            self.event = driver.cupy().cuda.runtime.eventCreateWithFlags(flags)

    def __del__(self) -> None:
        if hasattr(self, "event"):
            self._spares.append(self.event)


def record(place: Any, stream: int, timing: bool = False) -> Marker:
    with place.guard as runtime:
        marker = Marker(place, timing)
        runtime.eventRecord(marker.event, stream)
    return marker


class GpuEvent(Event):
    place: Any

    def driver_record(self, context: Any) -> Marker:
        return record(self.place, context.stream_number, self.timing)

    def driver_query(self, marker: Marker) -> bool:
        with self.place.guard as runtime:
            status = runtime.eventQuery(marker.event)
            if status not in (0, _NOT_READY):
                raise runtime.CUDARuntimeError(status)
        return bool(status == 0)

    def driver_elapsed_ms(self, start: Marker, end: Marker) -> float:
        with self.place.guard as runtime:
            return float(runtime.eventElapsedTime(start.event, end.event))
