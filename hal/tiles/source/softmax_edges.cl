// Softmax of the sequences of more than `reach` rows that cross tiles, once
// join_tiles has prepared their totals.

#define EDGE_BATCH (CELL_BYTES < 8 ? 16 : 4)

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
            int row = base + k * TEAMS;
            if (row < high) out[row * width] = normalise(batch[k], states);
        }
    }
}

#if FLAT && COLUMNS == 1
// The same for a whole tile, a word at a time.
INLINE void normalise_words(GLOBAL const Word16* x, GLOBAL Word16* out,
                            GLOBAL const States* total) {
    for (int base = ITEM; base < TILE_WORDS; base += WORD_BATCH * WG) {
        union {
            Word16 word;
            CellWord cells[16 / CELL_BYTES];
        } batch[WORD_BATCH];
        UNROLL for (int k = 0; k < WORD_BATCH; k++) {
            batch[k].word = x[MIN(base + k * WG, TILE_WORDS - 1)];
        }
        States states = *total;
        UNROLL for (int k = 0; k < WORD_BATCH; k++) {
            UNROLL for (int j = 0; j < 16 / CELL_BYTES; j++) {
                batch[k].cells[j] = normalise(batch[k].cells[j], states);
            }
            if (base + k * WG < TILE_WORDS) out[base + k * WG] = batch[k].word;
        }
    }
}
#endif

// A group takes `span` tiles, as most may have nothing to do. They lie `apart`, so that all groups
// share a long sequence.
KERNEL softmax_edges(IN(x), IN(plan), IN(partial), OUT(out), i64 rows, i64 width, i64 tiles,
                     i64 slices, i64 reach, i64 span, i64 apart) {
    READS(CellWord, x);
    READS(Cut, plan);
    READS(States, partial);
    WRITES(CellWord, out);
    SHARED Cut cuts[2 * MOST_SPAN];
    i64 last = tiles - 1 - (u32)GROUP / (u32)slices;
    for (int i = ITEM; i < 2 * span; i += WG) cuts[i] = plan[MAX(last - i / 2 * apart + i % 2, 0)];
    BARRIER;
    for (int k = 0; k < span && last >= k * apart; k++) {
        Cut above = cuts[2 * k], below = cuts[2 * k + 1];
        if (MAX(above.end - above.begin, below.end - below.begin) <= reach) continue;
        i64 tile = last - k * apart;
        Window w = window_of(tile, (u32)GROUP % (u32)slices, rows, width);
        if (ITEM >= TEAMS * COLUMNS || ITEM % COLUMNS >= w.columns) return;
        Range inside = inside_of(above, below, w);
        i64 column = w.column + ITEM % COLUMNS, at = w.row * width + column;
        i64 stride = FLAT ? COLUMNS : width;
        if (above.end - above.begin > reach) {
            GLOBAL const States* total = &PARTIAL(above.begin / ROWS, TAIL, column);
#if FLAT && COLUMNS == 1
            if (inside.begin == ROWS) {
                normalise_words((GLOBAL const Word16*)(x + at), (GLOBAL Word16*)(out + at), total);
                continue;
            }
#endif
            normalise_rows(x + at, out + at, stride, 0, (int)inside.begin, total);
        }
        if (below.end - below.begin > reach) {
            normalise_rows(x + at, out + at, stride, (int)inside.end, w.rows,
                           &PARTIAL(tile, TAIL, column));
        }
    }
}
