"""Ragged data on the host, in the plainest form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Offsets = list[list[int]]


@dataclass(frozen=True, eq=False)
class Batch:
    """What a tensor is to the reference loops: rows, and lists of offsets, outermost first."""

    values: Array
    lod: Offsets = field(default_factory=list)

    def spans(self) -> list[slice]:
        """The rows of each innermost sequence."""
        return [slice(start, end) for start, end in pairwise(self.lod[-1])]

    def sequences(self) -> list[Array]:
        return [self.values[span] for span in self.spans()]


def offsets(lengths: Iterable[int]) -> list[int]:
    return [0, *accumulate(map(int, lengths))]
