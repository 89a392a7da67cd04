"""The HAL_* environment variables, each read when it is needed."""

from __future__ import annotations

import os
import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _choice(name: str, *choices: str) -> str:
    value = _text(name).lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{name} is {_text(name)!r}; it must be {' or '.join(choices)}")
    return value


def place() -> str:
    """HAL_PLACE, or "" if unset."""
    return _text("HAL_PLACE")


def memory_limit() -> int | None:
    """HAL_MEMORY_LIMIT in bytes: the first limit of each device's allocator."""
    text = _text("HAL_MEMORY_LIMIT")
    if not text:
        return None
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"HAL_MEMORY_LIMIT is {text!r}; give a size such as 2GiB or 500MB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def pooling() -> bool:
    return _choice("HAL_ALLOCATOR", "pool", "direct") == "pool"


def fallback_allowed() -> bool:
    return _choice("HAL_FALLBACK", "warn", "error") == "warn"


def thread_count() -> int:
    """HAL_NUM_THREADS, by default the number of cores that this process may use."""
    text = _text("HAL_NUM_THREADS")
    if not text:
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"HAL_NUM_THREADS is {text!r}; it must be a whole number from 1")
    return int(text)


def check() -> None:
    """Raise now what the first use of a bad setting would."""
    for read in (memory_limit, pooling, fallback_allowed, thread_count):
        read()
