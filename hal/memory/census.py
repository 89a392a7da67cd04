"""All living objects of a kind."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Census(Generic[T]):
    """Unlike a WeakSet, it can be walked while another thread adds to it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._members.valuerefs() if (member := ref()) is not None)
