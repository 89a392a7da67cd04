"""Padding, masks and windows."""

from __future__ import annotations

import numpy as np

from hal.testing import reference
from hal.testing.suite.base import Base, Trial, Variant, cases
from hal.testing.suite.rearranging import FEW_ROWS, ROWS


def _fits(lod: list[list[int]], tile: int) -> bool:
    """Whether padding to the longest sequence gives a small result."""
    lengths = np.diff(lod[-1])
    return bool(len(lengths) * lengths.max(initial=0) <= 40 * tile)


class Padding(Base):
    @cases("variant", *ROWS)
    def test_pad_matches_reference(self, trial: Trial) -> None:
        row = trial.dense(trial.variant.row, trial.variant.dtype)
        for x in trial.batches():
            length = None if _fits(x.lod, trial.tile) else 2
            trial.check("sequence_pad", x, length, 3, "right", truncate=True)
            trial.check("sequence_pad", x, length, row, "left", truncate=True)

    @cases("variant", *FEW_ROWS)
    @cases("side", "right", "left")
    def test_unpad_matches_reference(self, trial: Trial, side: str) -> None:
        for x in trial.batches():
            if _fits(x.lod, trial.tile):
                padded = reference.sequence_pad(x, None, 3, side)
                trial.check("sequence_unpad", padded, x.lod, side)

    @cases("dtype", "bool", "bfloat16", "int64")
    def test_mask_matches_reference(self, trial: Trial, dtype: str) -> None:
        for lengths in ([], [0, 0], [[3, 0], [1, 40_000]], trial.random.integers(0, 9, 5000)):
            for length in (None, 0, 5):
                trial.check("sequence_mask", lengths, length, dtype, place=trial.place)

    @cases(
        "window, variant",
        (3, Variant("int64", (1,), depth=2)),
        (5, Variant("uint8", ())),
        (2, Variant("int32", (16,), unaligned=True)),
        (2, Variant("int32", (0,))),
    )
    def test_enumerate_matches_reference(self, trial: Trial, window: int) -> None:
        for x in trial.batches():
            trial.check("sequence_enumerate", x, window, 9)

    @cases(
        "length, start, variant",
        (3, None, Variant("float32", (16,), depth=2)),
        (2, -3, Variant("float32", (300,))),
        (2, 1, Variant("float16", (3,), unaligned=True)),
        (3, None, Variant("float32", (0,))),
    )
    def test_conv_matches_reference(self, trial: Trial, length: int, start: int | None) -> None:
        weights = trial.dense((length * trial.variant.row[0], 5), trial.variant.dtype)
        for x in trial.batches():
            trial.check("sequence_conv", x, weights, length, start)
