"""The operators that move whole rows."""

from __future__ import annotations

import numpy as np

from hal.testing.batch import Batch
from hal.testing.suite.base import Base, Trial, Variant, cases

# Rows of 1, 6, 4, 24, 64 and 1200 bytes take every size of word that a copy can move.
ROWS = (
    Variant("uint8", ()),
    Variant("float16", (3,), depth=2),
    Variant("float32", ()),
    Variant("complex64", (3,)),
    Variant("float32", (4, 4), depth=3),
    Variant("float32", (16,), unaligned=True),
    Variant("float32", (300,)),
    Variant("float32", (0,)),
)
FEW_ROWS = (ROWS[1], ROWS[5], ROWS[7])


class Rearranging(Base):
    @cases("variant", *ROWS)
    def test_expand_as_matches_reference(self, trial: Trial) -> None:
        for y in trial.batches(row=(0,)):
            trial.check("sequence_expand_as", trial.rows(len(y.lod[-1]) - 1), y.lod)

    @cases("variant", *ROWS)
    def test_reverse_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            trial.check("sequence_reverse", x)

    @cases("variant", *ROWS)
    def test_slice_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            lengths = np.diff(x.lod[-1])
            starts = trial.random.integers(0, lengths // 16 + 2).clip(max=lengths)
            kept = (lengths - starts - trial.random.integers(0, 2, len(lengths))).clip(0)
            trial.check("sequence_slice", x, starts, kept)

    @cases("variant", *FEW_ROWS)
    def test_expand_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            repeats = trial.random.integers(0, 3, len(x.lod[-1]) - 1)
            trial.check("sequence_expand", x, repeats)
            trial.check("sequence_expand", trial.rows(len(repeats)), repeats)

    @cases("variant", *FEW_ROWS)
    def test_concat_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            y = trial.batch(np.diff(x.lod[-1])[::-1] // 3, trial.variant.row, trial.variant.dtype)
            trial.check("sequence_concat", [x, Batch(y.values, x.lod[:-1] + y.lod), trial.like(x)])

    @cases("variant", Variant("int16", (2, 3), depth=2, unaligned=True), Variant("float32", (0,)))
    def test_reshape_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            trial.check("sequence_reshape", x, 2)

    @cases("reverse, variant", (False, ROWS[1]), (True, ROWS[5]), (False, ROWS[7]))
    def test_time_major_order_matches_reference(self, trial: Trial, reverse: bool) -> None:
        for x in trial.batches():
            trial.check("sequence_to_batch", x, reverse)
            trial.check("batch_to_sequence", Batch(x.values), x.lod, reverse)

    @cases("variant", Variant("int64", (1,), depth=2), Variant("uint8", (), unaligned=True))
    def test_erase_matches_reference(self, trial: Trial) -> None:
        for x in trial.batches():
            tokens = x.values.reshape(-1)[:40:2].tolist()
            x.values[::3] = x.values[:1]
            trial.check("sequence_erase", x, [*tokens, 7, -1, 300])
