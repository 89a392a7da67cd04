"""Events tell the truth about their queue."""

from __future__ import annotations

import time

import numpy as np
import pytest

import hal
from hal.testing.suite.base import TIMEOUT, Base, NewContext, cases


def long_copy(source: hal.Tensor) -> hal.Tensor:
    """A copy of `source` that keeps the driver's own queue busy for a while.

    A gate holds work in the core, so only real work can show that a driver is done too early.
    """
    for _ in range(12):
        source = source.copy()
    return source


class Events(Base):
    def test_status_follows_the_queue(
        self, place: hal.Place, new_context: NewContext, gate: hal.HostEvent
    ) -> None:
        context, event = new_context(), hal.Event(place)
        seen = [event.status]
        context.wait(gate)
        event.record(context)
        with pytest.raises(TimeoutError):
            event.synchronize(0.01)
        seen.append(event.status)
        gate.set_finished()
        event.synchronize(TIMEOUT)
        seen.append(event.status)
        event.reset()
        seen.append(event.status)
        assert [s.name for s in seen] == ["INITIALIZED", "SCHEDULED", "SUCCESS", "INITIALIZED"]

    @cases("how", "query", "synchronize", "wait")
    def test_event_is_done_only_after_the_work(
        self, place: hal.Place, new_context: NewContext, how: str
    ) -> None:
        context, other, count = new_context(), new_context(), 1 << 21
        landing = hal.zeros((count,), "int32", place.pinned)
        seen = np.asarray(landing)  # looking at this waits for nothing
        for value in range(1, 5):
            with context:
                landing.copy_from(long_copy(hal.full((count,), value, "int32", place)))
            event = context.record()
            if how == "wait":
                other.wait(event)
                event = other.record()
            deadline = time.monotonic() + TIMEOUT
            while how == "query" and not event.query() and time.monotonic() < deadline:
                time.sleep(0)
            event.synchronize(0 if how == "query" else TIMEOUT)
            assert seen[-1] == value, "the event was done before the copy ahead of it"
            assert (seen == value).all()

    def test_wait_means_the_record_at_that_call(
        self, place: hal.Place, new_context: NewContext, gate: hal.HostEvent
    ) -> None:
        held, idle, waiting = new_context(), new_context(), new_context()
        held.wait(gate)
        event = held.record()
        waiting.wait(event)
        event.record(idle)
        event.synchronize(TIMEOUT)
        behind = waiting.record()
        assert not behind.query()
        gate.set_finished()
        behind.synchronize(TIMEOUT)

    @cases("cpu_waits", True, False)
    def test_wait_crosses_backends(
        self, new_context: NewContext, gate: hal.HostEvent, cpu_waits: bool
    ) -> None:
        cpu, device = hal.Context("cpu"), new_context()
        held, waiting = (device, cpu) if cpu_waits else (cpu, device)
        held.wait(gate)
        waiting.wait(held.record())
        behind = waiting.record()
        assert not behind.query()
        gate.set_finished()
        behind.synchronize(TIMEOUT)
        cpu.close()

    def test_failed_gate_fails_the_work_behind_it_and_no_more(
        self, place: hal.Place, new_context: NewContext, gate: hal.HostEvent
    ) -> None:
        source = hal.tensor([1, 2], place=place)
        with new_context() as context:
            context.wait(gate)
            lost = source.copy()
            gate.set_failed(RuntimeError("no input"))
            with pytest.raises(RuntimeError, match="no input"):
                lost.numpy()
            assert source.copy().tolist() == [1, 2]
