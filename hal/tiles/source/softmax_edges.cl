// Softmax of the sequences of more than `reach` rows that cross tiles, once
// join_tiles has prepared their totals.

#define EDGE_BATCH (CELL_BYTES < 8 ? 16 : 8)

// This work-item's share of the tile's rows [low, high).
INLINE void normalise_rows(GLOBAL const CellWord* x, GLOBAL CellWord* out, i64 width, int low,
                           int high, GLOBAL const States* total) {
    for (int base = low + ITEM / COLUMNS; base < high; base += EDGE_BATCH * TEAMS) {
        CellWord batch[EDGE_BATCH];
        UNROLL for (int k = 0; k < EDGE_BATCH; k++) {
            if (base + k * TEAMS < high) batch[k] = x[(base + k * TEAMS) * width];
        }
        States states = *total;
        UNROLL for (int k = 0; k < EDGE_BATCH; k++) {
            if (base + k * TEAMS < high) out[(base + k * TEAMS) * width] = normalise(batch[k], states);
        }
    }
}

// A group takes `span` tiles, as most may have nothing to do. It goes from the end, which
// softmax_tiles read last and the cache may still hold.
KERNEL softmax_edges(IN(x), IN(plan), IN(partial), OUT(out), i64 rows, i64 width, i64 tiles,
                     i64 slices, i64 reach, i64 span) {
    READS(CellWord, x);
    READS(Cut, plan);
    READS(States, partial);
    WRITES(CellWord, out);
    i64 last = tiles - 1 - (u32)GROUP / (u32)slices * span;
    bool any = false;  // these loads overlap
    UNROLL for (int k = 0; k <= MOST_SPAN; k++) {
        i64 edge = MAX(last + 1 - MIN(k, span), 0);
        any |= plan[edge].end - plan[edge].begin > reach;
    }
    for (i64 tile = last; any && tile > MAX(last - span, -1); tile--) {
        Window w = window_of(tile, (u32)GROUP % (u32)slices, rows, width);
        if (ITEM >= TEAMS * COLUMNS || ITEM % COLUMNS >= w.columns) return;
        Cut above = plan[tile], below = plan[tile + 1];
        Range inside = inside_of(above, below, w);
        i64 column = w.column + ITEM % COLUMNS, at = w.row * width + column;
        i64 stride = FLAT ? COLUMNS : width;
        if (above.end - above.begin > reach) {
            normalise_rows(x + at, out + at, stride, 0, (int)inside.begin,
                           &PARTIAL(above.begin / ROWS, TAIL, column));
        }
        if (below.end - below.begin > reach) {
            normalise_rows(x + at, out + at, stride, (int)inside.end, w.rows,
                           &PARTIAL(tile, TAIL, column));
        }
    }
}
