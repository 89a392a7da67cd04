"""A marker is one of the driver's events."""

from __future__ import annotations

from typing import Any

from hal.plugin import Event
from hal_cupy.driver import Lease

_NO_TIMING = 2
_NOT_READY = 600  # in CUDA and in HIP


def new_marker(place: Any, timing: bool = False) -> Lease:
    """Call it under the place's guard. Events are reused, so dropping one calls no driver."""
    spares = place.spare_events[timing]
    try:
        event = spares.pop()
    except IndexError:
        event = place.guard.runtime.eventCreateWithFlags(0 if timing else _NO_TIMING)
    return Lease(event, spares)


def record(place: Any, stream: int, timing: bool = False) -> Lease:
    """Call it under the place's guard."""
    marker = new_marker(place, timing)
    place.guard.runtime.eventRecord(marker.item, stream)
    return marker


class GpuEvent(Event):
    place: Any

    def driver_record(self, context: Any) -> Any:
        guard, spares = self.place.guard, self.place.spare_events[self.timing]
        if guard.is_alone and not guard.lost:  # `record` and the guard cost a microsecond
            try:
                marker = Lease(spares.pop(), spares)
                guard.runtime.eventRecord(marker.item, context.stream_number)
                return marker
            except (IndexError, *guard.errors):
                pass  # nothing was recorded
        return guard.run(record, self.place, context.stream_number, self.timing)

    def driver_query(self, marker: Lease) -> bool:
        guard = self.place.guard
        if guard.is_alone and not guard.lost:  # a wait ends half a query late
            status = guard.runtime.eventQuery(marker.item)
        else:
            status = guard.run(guard.runtime.eventQuery, marker.item)
        if status and status != _NOT_READY:
            raise guard.device_error(guard.runtime.CUDARuntimeError(status))
        return not status

    def driver_elapsed_ms(self, start: Lease, end: Lease) -> float:
        guard = self.place.guard
        return float(guard.run(guard.runtime.eventElapsedTime, start.item, end.item))
