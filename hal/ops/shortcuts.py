"""Private kernels, each of which does in one step what an operator can also compose of others.

They are no part of the plugin contract, and never fall back: an operator asks `offered` first.
What `hal.kernels.signatures` says of all kernels holds for them too. Counts are unsigned vectors.

`_sum_by_id(rows, ids, bags, mode, out)`
    `out[ids[r]] += rows[r]`, from zero. With the offsets `bags`, of `rows[i]` for each r in
    sequence i, divided as for `mode`: "sum", "mean" or "sqrt". There is at least one id.
`_scatter_cells(x, ids, updates, offsets, out)`
    `sequence_scatter` for a matrix `x`, and vectors that are not empty.
`_slice_offsets(cuts, offsets, starts, out)`
    `out` becomes the offsets of the lengths `cuts[0]`, and `starts` `offsets[:-1] + cuts[1]`.
`_expand_offsets(repeats, offsets, starts, out)`
    The offsets of `sequence_expand`, and in `starts` each copy's first row in its input.
    Without `offsets` and `starts`, `out` is the offsets of `repeats`.
`_mask_rows(lengths, one, out)`
    `sequence_mask` into a matrix; `one` is a NumPy scalar.
`_mark_kept(x, tokens, offsets, marks, before, lengths, out)`
    Bit `r % 32` of `marks[r // 32]` (uint32) says that row r is none of the sorted `tokens`;
    there is a 0 for the row after the last. `before` becomes the offsets of the words' counts of
    bits, and `out` those of the sequences without `tokens`, whose `lengths` are uint16 or int64.
`_keep_marked(x, marks, before, out)`
    The rows of `x` that `_mark_kept` marked.
`_convolve(x, offsets, start, filter, out)`
    `sequence_conv`, for an `x` that is not empty.

One runs at once, on the caller's thread, and takes contiguous arrays. Only the CPU has it.

`_survey_counts(counts, skips, offsets, narrow, kept)`
    Casts `counts` and any `skips` into the rows of `narrow`, and `counts` into any `kept`. Gives
    the greatest of them all as a uint64, the total of `counts`, and a measure against the lengths
    of any `offsets`: with `skips`, how many slices do not fit; without, the sum of each count
    times its length.
"""

from __future__ import annotations

from hal.ops.call import Call
from hal.runtime import table


def offered(call: Call, name: str) -> bool:
    return table.find(name, call.context.place.backend, None, None) is not None
