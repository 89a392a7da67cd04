"""The kernels that evaluate a formula: for each element, along rows, and inside pooling."""

from __future__ import annotations

from typing import Any

from hal.plugin import Tensor, ir
from hal.tiles.device import Device, Launch
from hal.tiles.elements import WORD, bits_of
from hal.tiles.formula_source import batch as batch_of
from hal.tiles.formula_source import lookups, render
from hal.tiles.plans import check_status, new_status
from hal.tiles.reductions import Pooling

_TURNS = 2  # of a fold that looks up rows, so that more work follows the wait for its ids


def map_formula(
    context: Any, out: Tensor, formula: ir.Formula, scalars: tuple[int, ...], *tensors: Tensor
) -> None:
    device: Device = context.device
    key = formula, _aligned(device, out, tensors)
    launch, share = device.variants.get(key) or device.variants.setdefault(
        key, (_folding if formula.fold else _mapping)(device, *key)
    )
    status, size = new_status(context) if formula.checks_ids else None, out.size
    launch(context, -(-size // share), (out, status, *tensors), (size, *scalars))
    if status is not None:
        check_status(context, status)


def _aligned(device: Device, out: Tensor, tensors: tuple[Tensor, ...]) -> bool:
    bits = device.position(out)
    for tensor in tensors:
        bits |= device.position(tensor)
    return not bits % WORD


def _lanes(formula: ir.Formula, divides: int) -> int:
    """How many elements make a word of the widest tensor that is read along its rows."""
    sizes = [
        step.dtype.itemsize
        for step in formula.steps
        if step.op == "load" and (formula.is_dense(step) or any(s for _, s in step.detail[2].axes))
    ]
    lanes = WORD // max(
        sizes if formula.fold and sizes else [*sizes, formula.steps[-1].dtype.itemsize]
    )
    return min(lanes, divides & -divides)


def _mapping(device: Device, formula: ir.Formula, aligned: bool) -> tuple[Launch, int]:
    """The kernel, and the elements of `out` for each of its groups."""
    lanes = _lanes(formula, WORD if formula.flat else formula.width) if aligned else 1
    group, batch = min(device.tuning.map_group, device.group_limit), batch_of(formula)
    launch = device.kernel(
        "map_formula",
        ["formula", render(formula, aligned, {"compute": lanes, "compute_one": 1}), "formula_map"],
        group,
        VALUES=lanes,
        VALUES_BYTES=lanes * formula.steps[-1].dtype.itemsize,
        BATCH=batch,
        WIDTH=0 if formula.flat else formula.width,
    )
    return launch, group * batch * lanes


def _folding(device: Device, formula: ir.Formula, aligned: bool) -> tuple[Launch, int]:
    lanes, dtype = _lanes(formula, formula.length), formula.steps[-1].dtype
    group, batch = min(device.tuning.reduce_group, device.group_limit), batch_of(formula)
    team = min(1 << (formula.length // lanes - 1).bit_length(), group)
    runs = group // team * batch
    found = lookups(formula, _TURNS * runs, team, device.local_bytes // 8)
    turns = _TURNS if found else 1
    launch = device.kernel(
        "fold_formula",
        ["formula", render(formula, aligned, {"compute": lanes}, found), "formula_fold"],
        group,
        VALUES=lanes,
        BATCH=batch,
        TEAM=team,
        TURNS=turns,
        LENGTH=formula.length,
        RUNS=formula.width // formula.length,
        START=bits_of(dtype.type(ir.identity(str(formula.fold), dtype))) % 2**64,
        JOIN={"add": "SUM_OF", "max": "MAX_OR_NAN", "min": "MIN_OR_NAN"}[str(formula.fold)],
    )
    return launch, runs * turns


def pool_formula(
    context: Any,
    out: Tensor,
    index: Tensor | None,
    offsets: Tensor,
    rows: int,
    mode: str,
    pad: Any,
    correction: Any,
    formula: ir.Formula,
    scalars: tuple[int, ...],
    *tensors: Tensor,
) -> None:
    device: Device = context.device
    aligned, indexed = _aligned(device, out, tensors), index is not None
    key = formula, aligned, mode, indexed
    prepared: Pooling | None = device.variants.get(key)
    if prepared is None:
        dtype = formula.dtype
        prepared = device.variants[key] = Pooling(
            device,
            *(dtype, formula.width, WORD if aligned else dtype.itemsize, mode, out.dtype),
            *(None, None, indexed, 1, False),
            formula,
        )
    status = new_status(context) if formula.checks_ids else None
    known, pad_bits = prepared.last_pad
    if known is not pad:
        prepared.last_pad = pad, (pad_bits := bits_of(pad))
    bits = 0 if correction is None else bits_of(correction)
    prepared.run(
        context,
        *(rows, None, None, None, offsets, status, pad_bits, index, out, bits),
        more=(tensors, scalars),
    )
    if status is not None:
        check_status(context, status)
