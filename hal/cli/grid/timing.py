"""Timing calls that only queue their work."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import hal

Call = Callable[[], Any]
Stopwatch = Callable[[Call, int], tuple[float, Any]]
"""Makes a call so many times in a row. Gives the seconds until all is done, and the last result."""

_BATCH_SECONDS = 0.005  # long enough to hide the latency of the first call
_BATCH_CALLS = 64
_BATCHES = 5


def wall_clock(wait: Callable[[Any], object]) -> Stopwatch:
    """A stopwatch from a function that waits for a result."""

    def measure(call: Call, times: int) -> tuple[float, Any]:
        start = time.perf_counter()
        result = _repeat(call, times)
        wait(result)
        return time.perf_counter() - start, result

    return measure


def stopwatch(place: hal.Place) -> Stopwatch:
    """Times between two events, or between two waits where events keep no time."""
    context = hal.current_context(place)

    def measure(call: Call, times: int) -> tuple[float, Any]:
        start = context.record(timing=True)
        result = _repeat(call, times)
        return context.record(timing=True).elapsed_ms(start) / 1e3, result

    context.synchronize()
    try:
        measure(lambda: None, 1)
    except hal.UnsupportedError:
        return wall_clock(lambda result: context.synchronize())
    return measure


def _repeat(call: Call, times: int) -> Any:
    for _ in range(times - 1):
        call()
    return call()


def median_seconds(
    watch: Stopwatch,
    call: Call,
    check: Callable[[Any], object],
    patience: float = 1.0,
    warm: bool = False,
) -> float:
    """The median time of a call over several batches, each of whose last result is checked.

    Unless `warm`, the first call, which may compile, does not count. No batch starts after
    `patience` seconds.
    """

    def batch(times: int) -> float:
        seconds, result = watch(call, times)
        check(result)
        return max(seconds, 1e-9) / times

    if not warm:
        batch(1)
    trial = batch(1)
    times = min(math.ceil(_BATCH_SECONDS / trial), _BATCH_CALLS)
    samples = [trial] if times == 1 else []
    while not samples or (len(samples) < _BATCHES and sum(samples) * times < patience):
        samples.append(batch(times))
    return statistics.median(samples)


def copy_rate(source: hal.Tensor) -> float:
    """Bytes read plus written a second, in a copy of `source` within its place."""
    target, watch = source.copy(), stopwatch(source.place)
    # The best of three: a device that has just woken up would flatter every score.
    seconds = min(
        median_seconds(watch, lambda: target.copy_from(source), lambda result: None)
        for _ in range(3)
    )
    return 2 * source.nbytes / seconds
