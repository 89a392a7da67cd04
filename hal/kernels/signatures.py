"""The kernels that the operators are made of. A backend must have the first three.

All are queued kernels (see `hal.kernels.register`). The core has checked their arguments:

- Tensors are contiguous and on the context's place (on the CPU: in any host memory). A view may
  start at any multiple of its item size. Their LoDs mean nothing here.
- A *row* is all of a tensor but its first axis, and a *column* one position in a row.
- `offsets` is an int64 vector that starts at 0, never decreases, and ends at the number of rows.
  Sequence i is rows `offsets[i]` to `offsets[i + 1]`, and may be empty.
- `out` is never empty, overlaps no input unless that is said, and must be wholly written.
  An input may be empty.
- The first tensor's dtype chooses the kernel. float16 and bfloat16 compute in float32.
- `ids` is a vector of any integer dtype. An id out of range must touch no memory. Raise
  IndexError for it, at once or through `check_later`.
- A kernel gets only the modes that are named here, unless it was registered with others. Those
  are the modes of `hal.ops.sequence_pool`, and `hal.plugin.ir` has their arithmetic. `correction`
  is passed only to a mode that takes one: a NumPy float of the type that `x` computes in.
- The same call must give the same bits.

One with `instead_of` is optional: without it, its operator runs the kernels named there.
The names in `WRITES` are reserved. Every other name here is reached only by `implement`, so a
kernel that `register` stores under it is the user's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from hal.data.tensor import Tensor
from hal.ir import Formula
from hal.kernels.catalog import BY_NAME as _BY_NAME
from hal.kernels.catalog import declare as _declare
from hal.runtime.context import Context

F = TypeVar("F", bound=Callable[..., None])

WRITES: dict[str, tuple[int, ...]] = {}
"""Each kernel of interface 1.0, and the positions (after the context) that it writes."""

ARITHMETIC: set[str] = set()
"""Those of them that compute. The others only move bytes, whatever the dtype."""

COPIES = ("memcpy_h2d", "memcpy_d2h", "memcpy_d2d")


def _kernel(*written: str, arithmetic: bool = False) -> Callable[[F], F]:
    """Declare a kernel of interface 1.0. That set is closed: later ones use `_declare`."""

    def note(function: F) -> F:
        _declare(*written, arithmetic=arithmetic, reserved=True)(function)
        WRITES[function.__name__] = _BY_NAME[function.__name__].writes
        if arithmetic:
            ARITHMETIC.add(function.__name__)
        return function

    return note


@_kernel("dst")
def memcpy_h2d(context: Context, dst: Tensor, src: Tensor) -> None:
    """Copy the bytes of `src`, in host memory that stays unchanged until the work is done."""


@_kernel("dst")
def memcpy_d2h(context: Context, dst: Tensor, src: Tensor) -> None:
    """Copy the bytes of `src` to host memory that stays valid until the work is done."""


@_kernel("dst")
def memcpy_d2d(context: Context, dst: Tensor, src: Tensor) -> None:
    """Copy the bytes of `src`. The two may be separate ranges of one allocation."""


@_kernel("out")
def fill(context: Context, out: Tensor, value: Any) -> None:
    """Set every element to `value`, a NumPy scalar of the dtype of `out`."""


@_kernel("out")
def copy_rows(
    context: Context, x: Tensor, offsets: Tensor, starts: Tensor | None, step: int, out: Tensor
) -> None:
    """Fill sequence i of `out` from `x`, beginning at `s = starts[i]` (int64; None: `s = i`).

    Its row j is `x[s + j]` for step 1, `x[s]` for step 0, and `x[s - 1 - j]` for step -1.
    """


@_kernel("out")
def pad_rows(
    context: Context, x: Tensor, offsets: Tensor, pad: Any, left: bool, out: Tensor
) -> None:
    """`out[i]`, of `out.shape[1]` rows, is sequence i of `x` followed by `pad`.

    With `left`, the padding comes first. A sequence that is too long keeps its head, or with
    `left` its tail. `pad` is a NumPy scalar, or a tensor of one row.
    """


@_kernel("out")
def window_rows(
    context: Context, x: Tensor, offsets: Tensor, start: int, pad: Any, out: Tensor
) -> None:
    """`out[r, k]` is `x[r + start + k]` if that is in the sequence of row r, else scalar `pad`."""


@_kernel("out")
def gather(context: Context, table: Tensor, ids: Tensor, out: Tensor) -> None:
    """Row r of `out` is `table[ids[r]]`. `table` has at least one row."""


@_kernel("index", "out", arithmetic=True)
def sequence_pool(
    context: Context,
    x: Tensor,
    offsets: Tensor,
    mode: str,
    pad: Any,
    index: Tensor | None,
    out: Tensor,
    correction: Any = None,
) -> None:
    """Row i of `out` is sequence i reduced, or the NumPy scalar `pad` if that is empty.

    `mode` is "sum", "max" or "min", and for floats also "mean", "sqrt" (the sum over the root of
    the length) or "logsumexp". Integer and bool sums wrap in the dtype of `out`. NaN wins in max
    and min, and `index` (int64, shaped as `out`) gets the first row that holds the result, or -1.
    `x` has at least one row.
    """


@_kernel("index", "out", arithmetic=True)
def embedding_pool(
    context: Context,
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    mode: str,
    index: Tensor | None,
    out: Tensor,
) -> None:
    """`sequence_pool` of the rows `table[ids[r]] * weights[r]`, with 0 for `pad`.

    `mode` is "sum", "mean", "sqrt" or "max". `weights` has the table's dtype, a float.
    `table` and `ids` have at least one row. `offsets` may come from `group_ids`.
    """


@_kernel("out", arithmetic=True)
def sequence_softmax(context: Context, x: Tensor, offsets: Tensor, log: bool, out: Tensor) -> None:
    """Softmax, or its logarithm, down each column of each sequence.

    A column of only -inf gives 0 (with `log`, -inf). One with a NaN or +inf gives only NaN.
    """


@_kernel("out", arithmetic=True)
def sequence_softmax_grad(
    context: Context, y: Tensor, grad: Tensor, offsets: Tensor, log: bool, out: Tensor
) -> None:
    """`y * (grad - sum(grad * y))`, or with `log` `grad - exp(y) * sum(grad)`.

    The sums run down each column of each sequence.
    """


@_kernel("out", arithmetic=True)
def sequence_pool_grad(
    context: Context,
    grad: Tensor,
    offsets: Tensor,
    mode: str,
    saved: Tensor | None,
    out: Tensor,
    correction: Any = None,
) -> None:
    """Spread row i of `grad`, a float, over sequence i of `out`, which has n rows.

    "mean" and "sqrt": every row gets it, divided by n or its root. "first" and "last": that row
    gets it, and the others 0. "index": in each column, the row that `saved` names (an `index` of
    `sequence_pool`) gets it. "scale": every row gets it times `saved`, which is shaped as `out`.
    For any other mode, `saved` is the `x` that was pooled.
    """


@_kernel("out", arithmetic=True)
def add(context: Context, x: Tensor, y: Any, alpha: Any, out: Tensor) -> None:
    """`x + alpha * y`; integers wrap. `out` may be the very memory of `x` or of `y`.

    `y` is a scalar, or a tensor of the dtype of `x` whose element k serves the k-th run of
    `x.size // y.size` elements. Scalars are NumPy's, of the type that `x` computes in.
    """


@_kernel("out", arithmetic=True)
def multiply(context: Context, x: Tensor, y: Any, out: Tensor) -> None:
    """`x * y`, with arguments as for `add`."""


@_kernel("out", arithmetic=True)
def matmul(
    context: Context, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, out: Tensor
) -> None:
    """The product of two float matrices of one dtype, neither of them empty."""


@_kernel("offsets", "order")
def group_ids(context: Context, ids: Tensor, offsets: Tensor, order: Tensor) -> None:
    """A stable sort: `order[offsets[v]:offsets[v + 1]]` are the positions where `ids` is v.

    Both are int64, and ids must be below `len(offsets) - 1`, which is at least 1. Count an id
    that is out of range as 0, so that kernels queued behind this one get valid offsets.
    """


@_kernel("out")
def find_tokens(context: Context, x: Tensor, tokens: Tensor, out: Tensor) -> None:
    """`out` (uint8) is 1 where integer `x` is in `tokens`, a sorted vector of its dtype, else 0."""


@_declare("out")
def sort_rows(
    context: Context,
    x: Tensor,
    offsets: Tensor,
    longest: int,
    descending: bool,
    numbers: bool,
    out: Tensor,
) -> None:
    """A stable sort of each column of each sequence. NaN is greatest, and -0 equals 0.

    `out` gets the values with their very bits, or with `numbers` their rows of `x`, as int64.
    `x` is real and not empty, and no sequence has more than `longest` rows.
    """


@_declare("index", "out")
def top_rows(
    context: Context,
    x: Tensor,
    offsets: Tensor,
    longest: int,
    descending: bool,
    pad: Any,
    index: Tensor,
    out: Tensor,
) -> None:
    """`out[i]` and `index[i]` begin sequence i of `sort_rows`, without and with `numbers`.

    After a shorter sequence stand the NumPy scalar `pad`, and -1.
    """


@_declare("out")
def find_runs(context: Context, x: Tensor, offsets: Tensor, out: Tensor) -> None:
    """`out[r]` (int64) is -1 if row r ties with the row before it in its sequence, and else r.

    `x` has one value a row, and they tie as in `sort_rows`.
    """


_BY_ID = ("group_ids", "embedding_pool", "gather", "copy_rows")


@_declare("out", arithmetic=True, instead_of=(*_BY_ID, "sequence_pool_grad"))
def sum_by_id(
    context: Context, rows: Tensor, ids: Tensor, bags: Tensor | None, mode: str, out: Tensor
) -> None:
    """`out[ids[r]] += rows[r]`, from zero. There is at least one id.

    With the offsets `bags`, each r in sequence i adds `rows[i]` instead, divided as for `mode`:
    "sum", "mean" or "sqrt".
    """


@_declare("out", arithmetic=True, instead_of=(*_BY_ID, "sum_by_id", "add"))
def scatter_cells(
    context: Context, x: Tensor, ids: Tensor, updates: Tensor, offsets: Tensor, out: Tensor
) -> None:
    """The matrix `x`, with `updates[r]` added at `[i, ids[r]]` for each r in sequence i.

    There is at least one id, and no sequence has a large part of very many.
    """


@_declare("out", arithmetic=True, instead_of=("window_rows", "matmul"))
def convolve(
    context: Context, x: Tensor, offsets: Tensor, start: int, filter: Tensor, out: Tensor
) -> None:
    """`window_rows` of the floats `x`, padded with 0, times the matrix `filter`. `x` has rows."""


@_declare("out", arithmetic=True, instead_of=("embedding_pool",))
def weighted_sum(
    context: Context, x: Tensor, weights: Tensor, offsets: Tensor, out: Tensor
) -> None:
    """Row i of `out` is the sum of `weights[r] * x[r]` over sequence i. `x` has rows, of floats."""


@_declare("d_weights", "d_x", arithmetic=True, instead_of=("copy_rows",))
def weighted_sum_grad(
    context: Context,
    x: Tensor,
    weights: Tensor,
    grad: Tensor,
    sequences: Tensor,
    d_weights: Tensor,
    d_x: Tensor,
) -> None:
    """`d_x[r] = weights[r] * g` and `d_weights[r] = x[r] . g`, for `g = grad[sequences[r]]`.

    `sequences` is int64, and in range.
    """


_WEIGHTED = ("embedding_pool", "sequence_pool", "gather", "multiply")
_SPREADING = (*_WEIGHTED, "copy_rows", "sequence_pool_grad")


@_declare("out", arithmetic=True, instead_of=_WEIGHTED)
def weighted_pool(
    context: Context,
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    offsets: Tensor,
    lengths: Tensor | None,
    mode: str,
    skip: int,
    pad: Any,
    out: Tensor,
) -> None:
    """`embedding_pool`, with a `pad`. Without `ids`, of every row of `x` in turn.

    `weights` has a row for each pooled row, and each of its numbers serves a *head*: an equal run
    of the columns. It has the dtype of `x`, or float32 if that has 16 bits.
    A row whose id is `skip` counts as zeros, whatever it holds; no id is -1. Then `pad` is 0,
    `mode` is not "max", and "mean" and "sqrt" divide by `lengths` (of `count_kept`), or by 1 for 0.
    """


@_declare("out", any_dtype=True, instead_of=("find_tokens", "sequence_pool"))
def count_kept(context: Context, ids: Tensor, offsets: Tensor, skip: int, out: Tensor) -> None:
    """`out` (int64) is how many ids of each sequence are not `skip`. There is at least one id."""


@_declare("checked", "d_weights", "d_rows", arithmetic=True, instead_of=_SPREADING)
def spread_rows(
    context: Context,
    grad: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    weights: Tensor | None,
    mode: str,
    x: Tensor | None,
    ids: Tensor | None,
    limit: int | None,
    skip: int,
    checked: Tensor | None,
    d_weights: Tensor | None,
    d_rows: Tensor | None,
) -> None:
    """The gradients of `weighted_pool`, but for "max", for each pooled row and for its weights.

    Either may be left out, and `x` comes only with `d_weights`. No tensor is empty.
    With a `limit`, `ids` are rows of `x`, and with `d_rows` they are copied to `checked` (int64).
    For `skip` and for an id out of range the gradients are 0; the latter is copied as 0.
    Without one, `ids` name each row's sequence, and `offsets` only give the lengths: a sum needs
    none. Without `ids` there are weights.
    """


@_declare("out", arithmetic=True, instead_of=_SPREADING)
def spread_groups(
    context: Context,
    grad: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    mode: str,
    skip: int,
    order: Tensor,
    groups: Tensor,
    out: Tensor,
) -> None:
    """Row v of `out` is the sum of the `d_rows` of `spread_rows` that belong to the id v.

    `order` and its offsets `groups` come from `group_ids`, of at least one id.
    """


@_declare("index", "out", arithmetic=True, instead_of=("sequence_pool", "embedding_pool", "gather"))
def pool_groups(
    context: Context,
    x: Tensor,
    order: Tensor,
    groups: Tensor,
    mode: str,
    pad: Any,
    correction: Any,
    index: Tensor | None,
    out: Tensor,
) -> None:
    """`sequence_pool` of the rows `x[order]`, in any mode of `ir`. `index` gets rows of `x`.

    `order` and its offsets `groups` come from `group_ids`. An integer sum wraps in `out`.
    """


@_declare("out", arithmetic=True, instead_of=("sequence_pool_grad", "gather"))
def route_rows(context: Context, grad: Tensor, index: Tensor, out: Tensor) -> None:
    """Zeros, but that each element of `grad` goes to the row `index` of its column, if that exists.

    `index` is int64, and shaped as `grad`, which is not empty.
    """


@_declare("out", instead_of=("copy_rows",))
def join_rows(
    context: Context, x: Tensor, x_offsets: Tensor, y: Tensor, offsets: Tensor, out: Tensor
) -> None:
    """Sequence i of `out`, by `offsets`, is that of `x` and then the next rows of `y`.

    Neither is empty.
    """


@_declare("out", instead_of=("copy_rows",))
def try_copy_rows(
    context: Context, x: Tensor, offsets: Tensor, starts: Tensor, out: Tensor
) -> None:
    """`copy_rows` with a step of 1, queued before the host knows where `offsets` end.

    If that is not at the rows of `out`, it reads no row of `x`, and need not write.
    """


@_declare("out", any_dtype=True, instead_of=("fill", "pad_rows"))
def mask_rows(context: Context, lengths: Tensor, one: Any, out: Tensor) -> None:
    """`out[i, j]` is the NumPy scalar `one` if `j < lengths[i]` (any integers), and else 0."""


@_declare("starts", "out", any_dtype=True, instead_of=())
def slice_offsets(
    context: Context, cuts: Tensor, offsets: Tensor, starts: Tensor, out: Tensor
) -> None:
    """`out` is the offsets of the lengths `cuts[0]`, and `starts` is `offsets[:-1] + cuts[1]`.

    `cuts` is unsigned, and the results are int64. Without this kernel, the host works them out.
    """


@_declare("starts", "out", any_dtype=True, instead_of=())
def expand_offsets(
    context: Context, repeats: Tensor, offsets: Tensor | None, starts: Tensor | None, out: Tensor
) -> None:
    """`out` is the offsets once sequence i stands `repeats[0, i]` times (unsigned).

    `starts` gets each copy's first row in the input. Without `offsets` and `starts`, `out` is the
    offsets of the lengths `repeats[0]`. Without this kernel, the host works them out.
    """


@_declare("report", "out", any_dtype=True, instead_of=())
def check_offsets(
    context: Context,
    source: Tensor,
    form: str,
    end: int,
    longest: int,
    unit: int,
    report: Tensor,
    out: Tensor,
) -> None:
    """`out` (int64) is the offsets of `source`, a vector of integers that nobody has checked.

    `form` says what those are: "offsets", "lengths" or sorted "row_ids". They must come to `end`
    rows. Offsets must also be multiples of `unit`, by which `out` is divided, and at most `longest`
    apart. If any of that fails, `out[i]` is `min(i * longest, end) // unit`, which is valid.

    `report` is three int64 in pinned host memory: -1, or else the first bad position, its value,
    and the value before it. An id out of range comes before one out of order. If only the end is
    wrong, the position is `len(source)`, and the value is that end, or negative if it overflows.
    A longer `report` is an `alarm`. For a flaw, unless it holds one already, it gets those three,
    `len(source)` and `end`. Without this kernel, the CPU checks a copy.
    """


@_declare("out")
def number_rows(context: Context, offsets: Tensor, within: bool, out: Tensor) -> None:
    """`out` (int64) is the sequence of each row, or with `within` its position in that."""


@_declare("index", "out", arithmetic=True)
def scan_rows(
    context: Context,
    x: Tensor,
    offsets: Tensor,
    mode: str,
    reverse: bool,
    exclusive: bool,
    factor: Any,
    initial: Tensor | None,
    index: Tensor | None,
    out: Tensor,
) -> None:
    """Run `ir.scanning(mode, x.dtype, index is not None)` down each column of each sequence.

    It gets every mode, also of later releases. With `exclusive`, a row's outputs are those of the
    state before it. Only "recur" has a `factor`, shaped as `x` or a NumPy scalar of the type that
    `x` computes in, and may have `initial`, with a row for each sequence, instead of zeros.
    """


MOST_COUNTED = 1 << 50
MOST_MEMBERS = 64


@_declare("firsts", "out")
def count_offsets(
    context: Context,
    ends: Tensor,
    starts: Tensor | None,
    other: Tensor | None,
    kind: str,
    n: int,
    firsts: Tensor | None,
    out: Tensor,
) -> None:
    """`out` is the offsets of a count for each of `ends`, cut off at `MOST_COUNTED`.

    A length is `ends - starts`, or `ends` alone, and a negative one counts as that most. Of others,
    "clipped" counts at most `n`, and any `firsts` gets `ends` less that. "combinations" counts the
    ways to choose `n` rows, and "product" the length times that in the offsets `other`.

    "slices" counts `ends` rows from row `starts` of a sequence of `other`, or the most if they are
    not all in it, and `firsts` gets that row's number. "picked" counts the rows of sequence `ends`
    of the `n` > 0 in `other`, or the most if there is none such, and `firsts` gets its first row.

    All tensors are int64, and may be empty.
    """


@_declare("out")
def number_tuples(
    context: Context,
    offsets: Tensor,
    other: Tensor | None,
    edges: Tensor,
    n: int,
    slot: int,
    out: Tensor,
) -> None:
    """`out` (int64) is member `slot` of each sequence's tuples of row numbers, in rising order.

    They are its combinations of `n` rows, at most `MOST_MEMBERS`; or with the offsets `other`,
    its pairs with the rows of that sequence. `edges` are their offsets, from `count_offsets`.
    """


_ERASING = ("find_tokens", "group_ids", "sequence_pool", "gather")


@_declare("marks", "before", "lengths", "out", instead_of=_ERASING)
def mark_kept(
    context: Context,
    x: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    marks: Tensor,
    before: Tensor,
    lengths: Tensor | None,
    out: Tensor,
) -> None:
    """Bit `r % 32` of `marks[r // 32]` (uint32) says that row r is none of the sorted `tokens`.

    The bits after the last row are 0, and there is at least one. `before` becomes the offsets of
    the words' counts of bits, and `out` those of the sequences without `tokens`, whose `lengths`
    are uint16 or int64, if wanted. It is used only together with `keep_marked`.
    """


@_declare("out", instead_of=_ERASING)
def keep_marked(context: Context, x: Tensor, marks: Tensor, before: Tensor, out: Tensor) -> None:
    """The marked rows of `x`, each of which is one element of any dtype of up to 8 bytes."""


@_declare(any_dtype=True, instead_of=())
def narrow_counts(
    context: Context,
    counts: NDArray[Any],
    skips: NDArray[Any] | None,
    offsets: NDArray[Any] | None,
    narrow: NDArray[Any],
    kept: NDArray[Any] | None,
) -> Any:
    """Cast `counts` and any `skips` into the rows of `narrow`, and `counts` into any `kept`.

    Only the CPU is asked for it, in place of NumPy. It runs at once, on contiguous arrays.
    It returns three ints: the greatest count or skip, seen as a uint64; the total of `counts`;
    and a measure against the lengths of any `offsets`. With `skips` that is how many slices do not
    fit, and without, the sum of each count times its length.
    """


@_declare(any_dtype=True, instead_of=())
def copy_offsets(
    context: Context, source: NDArray[Any], target: NDArray[Any], narrow: NDArray[Any] | None
) -> Any:
    """Copy int32 or int64 offsets from 0 into the int64 `target`, and cast their lengths into any
    unsigned `narrow`.

    Only the CPU is asked for it, in place of NumPy. It runs at once, on contiguous arrays.
    It returns the greatest length in the copy, at least 2**63 if an offset is below the one before
    it, or None to leave the work to NumPy.
    """


@_declare(any_dtype=True, instead_of=())
def streaming_copy(context: Context) -> Any:
    """Return `copy(target, source)` for contiguous arrays of bytes, which passes the caches.

    Only the CPU is asked for it, in place of NumPy. It runs at once, and `copy` on any thread.
    """


@_declare(any_dtype=True, instead_of=())
def compile_function(context: Context, function: Callable[..., object], name: str) -> Any:
    """Stand in for `Place.driver_compile` when a user's kernel is a Python function.

    It runs at once, on any thread, and queues nothing. Its `prepare` also gets Python's numbers,
    and its kernel calls `function(i, *arrays_and_scalars)` once for each i below n.
    """


@_declare("out", arithmetic=True)
def convert(context: Context, x: Tensor, out: Tensor) -> None:
    """The floats `x`, rounded to the other float dtype of `out`. It may round to float32 first."""


@_declare(
    "out", arithmetic=True, instead_of=("embedding_pool", "gather", "multiply", "sequence_pool")
)
def embedding_pool_mixed(
    context: Context,
    table: Tensor,
    ids: Tensor,
    weights: Tensor,
    offsets: Tensor,
    mode: str,
    out: Tensor,
) -> None:
    """`embedding_pool` of a table of 16-bit floats, with `weights` of float32."""


@_declare("out", any_dtype=True)
def map_formula(
    context: Context, out: Tensor, formula: Formula, scalars: tuple[int, ...], *tensors: Tensor
) -> None:
    """Fill `out` with the values of `formula`, row after row, or with their folds.

    `scalars` are bits, as signed integers. No tensor is empty, and their shapes mean nothing.
    """


_FUSED = (
    *("fill", "add", "multiply", "gather", "copy_rows", "number_rows", "embedding_pool"),
    *("sequence_pool", "sequence_pool_grad", "sequence_softmax", "sequence_softmax_grad"),
    *("sum_by_id", "pool_groups", "weighted_pool", "weighted_sum", "weighted_sum_grad"),
    *("embedding_pool_mixed", "spread_rows", "spread_groups", "route_rows"),
)


@_declare("out", "index", any_dtype=True, instead_of=_FUSED, falls_back=True)
def pool_formula(
    context: Context,
    out: Tensor,
    index: Tensor | None,
    offsets: Tensor,
    rows: int,
    mode: str,
    pad: Any,
    correction: Any,
    formula: Formula,
    scalars: tuple[int, ...],
    *tensors: Tensor,
) -> None:
    """`sequence_pool`, in any mode of `ir`, of so many rows of a formula's values. There are some.

    Without this kernel, `hal.fuse` runs the plain function, and `hal.math` has the CPU's run.
    """
