// A matrix product for devices without a BLAS. SIDE by SIDE work-items compute 4 by 4 results each.

#define EDGE (4 * SIDE)
#define DEPTH 16

// panel[d * (EDGE + 1) + e] = x[first + e, from + d], or 0 outside the matrix.
INLINE void load_panel(LOCAL ACC* panel, GLOBAL const T* x, i64 first, i64 size, i64 from, i64 inner,
                       bool inner_is_fast) {
    for (int i = ITEM; i < EDGE * DEPTH; i += WG) {
        int e = inner_is_fast ? i / DEPTH : i % EDGE, d = inner_is_fast ? i % DEPTH : i / EDGE;
        i64 at = inner_is_fast ? (first + e) * inner + from + d : (from + d) * size + first + e;
        panel[d * (EDGE + 1) + e] = first + e < size && from + d < inner ? widen(x[at]) : 0;
    }
}

KERNEL matmul(IN(a), IN(b), OUT(out), i64 rows, i64 columns, i64 inner, i64 transpose_a,
              i64 transpose_b) {
    READS(T, a);
    READS(T, b);
    WRITES(T, out);
    SHARED ACC left[DEPTH * (EDGE + 1)], right[DEPTH * (EDGE + 1)];
    i64 across = (columns + EDGE - 1) / EDGE;
    i64 row = GROUP / across * EDGE, column = GROUP % across * EDGE;
    int y = ITEM / SIDE, x = ITEM % SIDE;
    ACC totals[16];
    UNROLL for (int k = 0; k < 16; k++) totals[k] = 0;
    for (i64 from = 0; from < inner; from += DEPTH) {
        load_panel(left, a, row, rows, from, inner, !transpose_a);
        load_panel(right, b, column, columns, from, inner, transpose_b);
        BARRIER;
        ACC sums[16];  // a panel's products are added first, which keeps long sums accurate
        UNROLL for (int k = 0; k < 16; k++) sums[k] = 0;
        for (int d = 0; d < DEPTH * (EDGE + 1); d += EDGE + 1) {
            UNROLL for (int k = 0; k < 16; k++) {
                sums[k] += left[d + y + k / 4 * SIDE] * right[d + x + k % 4 * SIDE];
            }
        }
        UNROLL for (int k = 0; k < 16; k++) totals[k] += sums[k];
        BARRIER;
    }
    UNROLL for (int k = 0; k < 16; k++) {
        i64 i = row + y + k / 4 * SIDE, j = column + x + k % 4 * SIDE;
        if (i < rows && j < columns) out[i * columns + j] = narrow(totals[k]);
    }
}
