"""Looking rows up by id, and adding them back."""

from __future__ import annotations

import numpy as np
import pytest

import hal
from hal.testing import comparison
from hal.testing.batch import Batch
from hal.testing.suite.base import Base, Trial, Variant, cases
from hal.testing.suite.pooling import noise

_TABLE_ROWS = 300


class Embedding(Base):
    @cases(
        "id_dtype, variant",
        ("int64", Variant("float32", ())),
        ("int64", Variant("float32", (4, 4), depth=2)),
        ("int32", Variant("float32", (300,))),
        ("uint8", Variant("float16", (3,))),
        ("int16", Variant("int8", (50,), unaligned=True)),
        ("uint64", Variant("complex64", (1,))),
        ("int64", Variant("float32", (0,))),
    )
    def test_gather_matches_reference(self, trial: Trial, id_dtype: str) -> None:
        table = trial.rows(_TABLE_ROWS)
        for x in trial.batches(row=(0,)):
            trial.check("gather", table, trial.ids(x, _TABLE_ROWS, id_dtype))

    @cases(
        "mode, weighted, id_dtype, variant",
        ("sum", False, "int64", Variant("float32", ())),
        ("sum", False, "int64", Variant("float32", (16,), depth=2)),
        ("sum", True, "int64", Variant("float32", (300,))),
        ("sum", False, "uint16", Variant("int32", (3,))),
        ("sum", False, "int64", Variant("float32", (0,))),
        ("mean", False, "int32", Variant("float16", (16,))),
        ("sqrt", True, "int32", Variant("bfloat16", (50,), unaligned=True)),
        ("max", True, "int64", Variant("float32", (16,))),
        ("max", False, "int8", Variant("float64", (3,))),
    )
    def test_embedding_pool_matches_reference(
        self, trial: Trial, mode: str, weighted: bool, id_dtype: str
    ) -> None:
        table = trial.rows(_TABLE_ROWS)
        for weights in trial.batches(row=()):
            ids = trial.ids(weights, _TABLE_ROWS, id_dtype)
            trial.check("embedding_pool", table, ids, mode, weights if weighted else None)

    @cases(
        "id_dtype, table_rows, variant",
        ("int64", _TABLE_ROWS, Variant("float32", (16,))),
        ("int32", 70_000, Variant("float32", (), unaligned=True)),
        ("uint8", 1, Variant("float16", (16,))),
        ("int64", 3, Variant("float32", (0,))),
    )
    def test_gather_grad_matches_reference(
        self, trial: Trial, id_dtype: str, table_rows: int
    ) -> None:
        table = trial.rows(table_rows)
        for grad in trial.batches():
            trial.check("gather_grad", table, trial.ids(grad, table_rows, id_dtype), grad)

    @cases(
        "mode, weighted, variant",
        ("sum", False, Variant("float32", (16,), depth=2)),
        ("sum", True, Variant("float32", (300,))),
        ("mean", False, Variant("float32", (16,), unaligned=True)),
        ("sqrt", True, Variant("float64", (3,))),
        ("max", True, Variant("float32", (16,))),
        ("max", True, Variant("float32", (0,))),
    )
    def test_embedding_pool_grad_matches_reference(
        self, trial: Trial, mode: str, weighted: bool
    ) -> None:
        table = trial.rows(_TABLE_ROWS)
        for weights in trial.batches(row=()):
            ids, grad = trial.ids(weights, _TABLE_ROWS), trial.rows(len(weights.lod[-1]) - 1)
            trial.check(
                "embedding_pool_grad", table, ids, grad, mode, weights if weighted else None
            )

    @cases("variant", Variant("float32", (), depth=2), Variant("int32", (3,), unaligned=True))
    def test_scatter_matches_reference(self, trial: Trial) -> None:
        variant = trial.variant
        for updates in trial.batches():
            x = trial.dense((len(updates.lod[-1]) - 1, 7, *variant.row), variant.dtype)
            trial.check("sequence_scatter", x, trial.ids(updates, 7), updates)

    @cases("variant", Variant("float32", (16,)))
    def test_table_gradient_repeats_its_bits(self, trial: Trial) -> None:
        grad = noise(trial)
        batches = (trial.rows(_TABLE_ROWS), trial.ids(grad, _TABLE_ROWS), grad)
        tensors = [comparison.upload(trial.place, batch) for batch in batches]
        assert len({hal.ops.gather_grad(*tensors).numpy().tobytes() for _ in range(4)}) == 1

    @cases("variant", Variant("float32", (16,)))
    @cases("operator", "gather", "embedding_pool", "gather_grad", "sequence_scatter")
    def test_id_out_of_range_raises_and_leaves_the_place_usable(
        self, trial: Trial, operator: str
    ) -> None:
        table, rows = trial.rows(2), trial.batch([3, 2 * trial.tile], (16,), "float32")
        limit = 16 if operator == "sequence_scatter" else 2
        further: dict[str, list[object]] = {
            "gather": [],
            "embedding_pool": ["sum"],
            "gather_grad": [rows],
            "sequence_scatter": [Batch(rows.values[:, 0])],
        }
        rest = further[operator]
        # 2**32 is 0 to a kernel that cuts ids to 32 bits, and 2**58 rows are 0 bytes modulo 2**64.
        for position, bad in ((0, limit), (-1, -1), (trial.tile, 2**32), (5, 2**58), (1, -(2**63))):
            ids = trial.ids(rows, limit)
            ids.values[position] = bad
            args = [
                comparison.upload(trial.place, arg) if isinstance(arg, Batch) else arg
                for arg in (table, ids, *rest)
            ]
            with pytest.raises(IndexError):
                getattr(hal.ops, operator)(*args).numpy()
        trial.check(operator, table, trial.ids(rows, limit), *rest)

    def test_id_out_of_range_fails_what_is_computed_from_it(self, place: hal.Place) -> None:
        table = hal.tensor(np.ones(2, np.float32), place=place)
        with pytest.raises(IndexError):
            hal.ops.add(hal.ops.gather(table, hal.tensor([0, 2], place=place)), 1).numpy()
        assert hal.ops.add(table, 1).tolist() == [2, 2]
