"""fill, add, multiply and matmul."""

from __future__ import annotations

import numpy as np

import hal
from hal.testing import comparison, reference
from hal.testing.suite.base import Base, Trial, Variant, cases


class Arithmetic(Base):
    @cases("dtype", "bool", "int8", "bfloat16", "float32", "uint64", "complex128")
    def test_fill_sets_every_element(self, trial: Trial, dtype: str) -> None:
        for count in (0, 1, 17, 4096, 100_003):
            for value in (np.ones((), dtype), trial.values((), dtype)):
                filled = hal.full((count,), value, dtype, trial.place)
                assert filled.numpy().tobytes() == value.tobytes() * count

    @cases(
        "name, variant",
        ("add", Variant("float32", (16,), depth=2)),
        ("add", Variant("float32", (3,), unaligned=True)),
        ("add", Variant("bfloat16", (4, 4))),
        ("add", Variant("int8", (50,))),
        ("add", Variant("uint64", ())),
        ("add", Variant("float32", (0,))),
        ("multiply", Variant("float32", (300,))),
        ("multiply", Variant("float16", (3,))),
        ("multiply", Variant("float64", (2, 3))),
        ("multiply", Variant("int32", (16,))),
    )
    def test_elementwise_matches_reference(self, trial: Trial, name: str) -> None:
        variant = trial.variant
        alpha = {"alpha": 3} if name == "add" else {}
        for lengths in ([], [1], [3, 0, 2 * trial.tile]):
            x = trial.batch(lengths, variant.row, variant.dtype, variant.depth)
            shape = x.values.shape
            trial.check(name, x, 5, **alpha)
            for y_shape in dict.fromkeys([shape, shape[:2], shape[:1], (shape[0], 1), ()]):
                trial.check(name, x, trial.dense(y_shape, variant.dtype), **alpha)

    @cases("variant", Variant("float32", (16,)), Variant("float32", (3,), unaligned=True))
    def test_add_may_overwrite_either_operand(self, trial: Trial) -> None:
        x, y = trial.rows(3 * trial.tile + 1), trial.rows(3 * trial.tile + 1)
        for target in (0, 1):
            a, b = both = [
                comparison.upload(trial.place, t, trial.variant.unaligned) for t in (x, y)
            ]
            assert hal.ops.add(a, b, -2, out=both[target]) is both[target]
            comparison.assert_same(both[target], reference.add(x, y, -2), "add")

    @cases(
        "variant",
        Variant("float32", ()),
        Variant("float32", (), unaligned=True),
        Variant("float16", ()),
        Variant("bfloat16", ()),
        Variant("float64", ()),
    )
    def test_matmul_matches_reference(self, trial: Trial) -> None:
        dtype = trial.variant.dtype
        sizes = ((1, 1, 1), (0, 3, 2), (2, 0, 3), (64, 32, 128), (67, 131, 35), (3, 5000, 1))
        for rows, inner, columns in sizes:
            for flip_a, flip_b in ((False, False), (False, True), (True, False), (True, True)):
                a = trial.dense((inner, rows) if flip_a else (rows, inner), dtype)
                b = trial.dense((columns, inner) if flip_b else (inner, columns), dtype)
                trial.check("matmul", reference.multiply(a, 1 / 4), b, flip_a, flip_b)

    def test_matmul_keeps_every_bit_of_float32(self, trial: Trial) -> None:
        a = trial.random.standard_normal((128, 128)).astype(np.float32)
        identity = hal.tensor(np.eye(128, dtype=np.float32), place=trial.place)
        product = hal.ops.matmul(hal.tensor(a, place=trial.place), identity)
        np.testing.assert_array_equal(product.numpy(), a)
